"""A kernel is recomputed, or run in blocks, only once that has given the same bits here."""

import pytest
import rig
import torch
from rig import DEVICE, check_against_stock, sim, simulated, tight_session
from support import MiB, assert_bit_identical, evict_all

pytestmark = simulated


@pytest.mark.parametrize("in_place", [False, True])
def test_a_kernel_that_does_not_repeat_is_swapped_and_named(in_place):
    name = "aten::sinh_" if in_place else "aten::sinh"
    source = rig.pattern(0.1).to(DEVICE)
    with tight_session() as session:
        sim.set_quirk(name, "every other call")
        for _ in range(3):
            start = source.cos()
            odd = start.sinh_() if in_place else start.sinh()
            sound = odd.tanh()
            expected = odd.cpu(), sound.cpu()
            evict_all(drop=True)
            assert_bit_identical((odd.cpu(), sound.cpu()), expected)
    stats = session.stats()
    assert stats.unproved == (name,)
    assert stats.recomputed_bytes >= 3 * source.nbytes
    assert name in str(stats)


def test_each_kind_of_call_is_proved_once():
    with tight_session(must_evict=False):
        x = torch.rand(MiB // 4, device=DEVICE)
        kernels = []
        for part in (x, x, x[:-1000], x.double()):
            before = sim.counters().kernels
            part.sinh()
            kernels.append(sim.counters().kernels - before)
    assert kernels[0] > kernels[1]
    assert kernels[3] > kernels[1]


def largest_of_rows():
    """It fits whole, but runs in blocks if it may."""
    rows = rig.pattern(2).view(1024, -1).to(DEVICE).requires_grad_()
    return rows.log_softmax(-1).amax(-1).detach()


@pytest.mark.parametrize(
    ("when", "size"), [("larger than", 6 * MiB), ("not aligned to", 1024 * MiB)]
)
def test_a_kernel_that_depends_on_its_blocks_size_or_address_runs_whole_and_is_named(when, size):
    def program():
        sim.set_quirk("aten::_log_softmax", when, size)
        return largest_of_rows()

    stats = check_against_stock(program, 110 * MiB, must_evict=False)
    assert (stats.unproved, stats.sliced_bytes) == (("aten::_log_softmax",), 0)


def test_a_sound_kernel_passes_the_same_proof():
    stats = check_against_stock(largest_of_rows, 110 * MiB, must_evict=False)
    assert (stats.unproved, stats.sliced_bytes) == ((), 32 * MiB)


def test_a_kernel_that_changes_after_its_proof_is_an_error_at_the_next_sample():
    expected = pytest.raises(RuntimeError, match=r"aten::amax gave other bits in other blocks")
    with tight_session(110 * MiB, must_evict=False) as session, expected:
        rows = rig.pattern(2).view(1024, -1).to(DEVICE).requires_grad_()
        rows.log_softmax(-1).amax(-1).cpu()
        sim.set_quirk("aten::_log_softmax", "every other call")
        for _ in range(16):
            rows.log_softmax(-1).amax(-1).cpu()
    assert session.stats().unproved == ("aten::amax",)
