"""PinnedMemoryPool with real pinning and events."""

import rig
import torch
from rig import DEVICE, UNIT, sim, simulated

from ebbtide import PinnedMemoryPool


def test_copies_queued_on_a_device_finish_before_their_blocks_are_reused():
    pool = PinnedMemoryPool(4 * UNIT)
    copies = []
    for value in range(8):
        block = pool.acquire(4 * UNIT).fill_(value)
        assert block.is_pinned()
        copies.append(block.to(DEVICE, non_blocking=True))
        if value % 2:
            pool.release(block, torch.accelerator.current_stream().record_event())
        del block
    assert all(copy.eq(value).all() for value, copy in enumerate(copies))


@simulated
def test_a_warm_pool_pins_nothing_more_and_a_trim_unpins_it():
    rig.reserved_at_rest()
    before = sim.counters().pinned_bytes
    pool = PinnedMemoryPool(64 * UNIT)
    mallocs = []
    for _ in range(4):
        for block in [pool.acquire(UNIT + 1) for _ in range(15)]:
            block.to(DEVICE, non_blocking=True)
            pool.release(block, torch.accelerator.current_stream().record_event())
        torch.accelerator.synchronize()
        mallocs.append(sim.counters().pinned_mallocs)
    assert mallocs[0] == mallocs[-1] > 0
    assert sim.counters().pinned_bytes - before == pool.total_allocated
    del block
    pool.trim()
    assert sim.counters().pinned_bytes == before
