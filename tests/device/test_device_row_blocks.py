"""Row-wise chains that do not fit on the device run in blocks."""

import functools

import pytest
import rig
import torch
from losses import LOSSES, cross_entropy, train_head
from rig import DEVICE, check_against_stock, hollow, sim, simulated, tight_session
from support import MiB, assert_bit_identical

import ebbtide

TOKENS, WORDS = 2 * 1021, 8209  # 32 MiB of logits, and 64 MiB in float32.
ROOM = 140 * MiB
IN_CI = ("cross_entropy", "preference", "distillation")


def head(loss, tokens=TOKENS, words=WORDS, steps=1):
    return functools.partial(
        train_head, loss, tokens, words, dtype=torch.bfloat16, device=DEVICE, steps=steps
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.long) for name in LOSSES]
)
def test_a_loss_trains_in_less_than_its_backward_pass_takes_whole(name):
    # The first one's sums need each sequence aligned, and the second makes no float32 copy.
    words = {"preference": 8192, "preference_by_sequence": 3 * 8192}.get(name, WORDS)
    program = head(LOSSES[name], words=words)
    stats = check_against_stock(program, ROOM, must_evict=False)
    assert stats.sliced_bytes > 0
    assert stats.unproved == ()


@hollow
def test_the_logits_gradient_takes_their_place():
    program = head(cross_entropy, 4096, 32768, steps=3)  # 256 MiB of logits.
    stats = check_against_stock(
        program, 360 * MiB, must_evict=False, host_budget=32 * MiB, disk_budget=0
    )
    assert stats.sliced_bytes >= 3 * 4 * 512 * MiB  # Four float32 tensors in each step.


@hollow
def test_logits_that_the_program_holds_are_read_in_blocks_from_the_host():
    kept = []

    def loss(logits, labels, teacher):
        kept[:] = [logits.detach()]
        return cross_entropy(logits, labels, teacher)

    def program():
        return head(loss, 4096, 32768, steps=2)(), kept.pop().amax(-1)

    stats = check_against_stock(program, 360 * MiB)
    assert stats.swapped_in_bytes >= 2 * 256 * MiB


@pytest.mark.parametrize("tiers", [{}, {"host_budget": 4 * MiB}], ids=["host", "disk"])
def test_arguments_that_do_not_fit_together_are_streamed(tiers):
    def program():
        x, y = (rig.pattern(2.5, seed).view(1024, -1).to(DEVICE) for seed in range(2))
        return (x * y).add(x).amax(-1)

    assert check_against_stock(program, 84 * MiB, **tiers).sliced_bytes > 0


@simulated
@hollow
def test_a_settled_step_does_not_make_the_host_wait():
    hidden = torch.ones(4096, 32, device=DEVICE, requires_grad=True)
    weight = torch.ones(16384, 32, device=DEVICE, requires_grad=True)
    labels = torch.zeros(4096, dtype=torch.long, device=DEVICE)
    with tight_session(360 * MiB, must_evict=False) as session:
        for step in range(24):  # Long enough for a sample to be checked again.
            if step == 5:
                before = sim.counters().host_waits
            torch.nn.functional.cross_entropy(hidden @ weight.t(), labels).backward()
            session.step()
        assert sim.counters().host_waits == before
        assert session.stats().last_step.sliced_bytes > 0


def test_an_access_that_needs_too_large_a_tensor_whole_is_refused_and_loses_nothing():
    column, row = torch.rand(4096, 1, device=DEVICE), torch.rand(8192, device=DEVICE)
    expected = (column * row).amax(-1).cpu()
    with tight_session(must_evict=False):
        product = column.expand(-1, 8192) * row
        for access in (torch.Tensor.sum, torch.Tensor.cpu, torch.Tensor.data_ptr):
            with pytest.raises(ebbtide.BudgetError, match=r"128\.00 MiB"):
                access(product)
        assert_bit_identical(product.amax(-1).cpu(), expected)
    assert_bit_identical(product.amax(-1).cpu(), expected)


@hollow
def test_a_residual_stream_that_is_not_saved_is_recomputed_one_layer_at_a_time():
    def program():
        weight = torch.randn(512, 512, device=DEVICE).bfloat16().requires_grad_()
        x = torch.randn(4096, 512, device=DEVICE).bfloat16()
        for _ in range(96):
            x = x + x.float().square().bfloat16() @ weight
        x.float().square().mean().backward()
        return weight.grad

    expected = rig.run(program)
    rig.warm_up()
    before = sim and sim.counters().kernels
    with tight_session(160 * MiB, host_budget=256 * MiB, disk_budget=0):
        assert_bit_identical(rig.run(program), expected)
    # Without checkpoints, each layer would replay all those before it.
    assert rig.HARDWARE or sim.counters().kernels - before < 100 * 96
