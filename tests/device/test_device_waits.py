"""One short test for each wait in the adapter. `make test-mutants` takes them out in turn."""

import contextlib

import pytest
import rig
import torch
from rig import DEVICE, ROOM, UNIT, pattern, sim, simulated, squeeze, tight_session
from support import MiB, assert_bit_identical

import ebbtide


@pytest.mark.parametrize("host_budget", ["auto", 2 * UNIT])
def test_copies_wait_for_kernels_and_the_disk_waits_for_copies(host_budget):
    with tight_session(host_budget=host_budget, recompute=False):
        tensor = pattern().to(DEVICE).mul_(2)
        squeeze()
        assert_bit_identical(tensor.cpu(), pattern() * 2)


def test_a_block_of_rows_is_read_between_the_kernels_that_use_its_memory():
    def program():
        x, y = (pattern(2.5, seed).view(1024, -1).to(DEVICE) for seed in range(2))
        return (x * y).amax(-1)

    assert rig.check_against_stock(program, 84 * MiB).sliced_bytes > 0


def test_a_proof_waits_for_its_checksums():
    source = pattern().to(DEVICE)
    with tight_session() as session:
        squeeze()
        result = source.mul(2)
        ebbtide._engine.stress.push_out(drop=True)
        assert_bit_identical(result.cpu(), pattern() * 2)
    assert session.stats().recomputed_bytes > 0


def test_pinned_memory_that_kernels_use_in_place_is_reused_only_after_them():
    side = torch.Stream(DEVICE)
    with tight_session():
        tensor = pattern().to(DEVICE)
        table = ebbtide.empty_with_swapped_memory(2 * ROOM // 4).fill_(1)
        with side:
            table.mul_(2)
        del table
        squeeze()
        assert_bit_identical(tensor.cpu(), pattern())


def test_a_block_that_another_stream_used_last_is_not_reused_early():
    side = torch.Stream(DEVICE)
    with tight_session(must_evict=False):
        tensor = pattern().to(DEVICE)
        with side:
            doubled = tensor * 2
        del tensor
        torch.zeros_like(doubled)
        side.synchronize()
        assert_bit_identical(doubled.cpu(), pattern() * 2)


def test_entering_waits_for_work_on_the_programs_other_streams():
    side = torch.Stream(DEVICE)
    budget = rig.reserved_at_rest() + ROOM
    with side:
        tensors = [torch.full([UNIT // 4], float(i), device=DEVICE) for i in range(12)]
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        assert [tensor.min().item() for tensor in tensors] == list(range(12))
    assert session.stats().swapped_out_bytes > 0


@pytest.mark.parametrize("released", [True, False])
def test_a_pools_block_is_reused_only_after_its_copy(released):
    pool = ebbtide.PinnedMemoryPool(UNIT)
    block = pool.acquire(UNIT).fill_(1)
    copy = block.to(DEVICE, non_blocking=True)
    if released:
        pool.release(block, torch.accelerator.current_stream().record_event())
    del block
    pool.acquire(UNIT).fill_(2)
    assert copy.eq(1).all()


@simulated
@pytest.mark.parametrize("device", rig.DEVICES[:2], ids=str)
def test_a_slab_is_unpinned_though_torch_saw_a_copy_from_it(device):
    ebbtide.Session(device=device).close()  # From now on the device has an engine.
    before = sim.counters().pinned_bytes
    pool = ebbtide.PinnedMemoryPool(UNIT)
    block = pool.acquire(UNIT)
    block.to(device, non_blocking=True)
    pool.release(block, torch.accelerator.current_stream(device).record_event())
    del block
    torch.accelerator.synchronize(device)
    torch.ones(1, device=device)  # torch's own event for the slab now waits behind this
    pool.trim()
    assert sim.counters().pinned_bytes == before
