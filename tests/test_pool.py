"""PinnedMemoryPool. How it treats pinned slabs is tested in core/pinned_pool_test.cpp."""

import gc
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MiB, run_python, squeeze, status_bytes, tight_session

from ebbtide import BudgetError, PinnedMemoryPool

has_accelerator = torch.accelerator.is_available()
without_accelerator = pytest.mark.skipif(has_accelerator, reason="an accelerator pins memory")
pytestmark = pytest.mark.filterwarnings("ignore:.*pinned host tier")


class Event:
    def __init__(self, on_query=lambda: None, on_wait=lambda: None):
        self.passed = False
        self.queries = self.waits = 0
        self.on_query, self.on_wait = on_query, on_wait

    def query(self):
        self.queries += 1
        self.on_query()
        return self.passed

    def synchronize(self):
        self.waits += 1
        self.on_wait()
        self.passed = True


def run_step(pool, sizes):
    for block in [pool.acquire(size) for size in sizes]:
        pool.release(block)


@pytest.mark.parametrize("size", [1, 63, 4097, MiB + 1])
def test_a_block_is_a_uint8_tensor_of_exactly_the_size_asked(size):
    block = PinnedMemoryPool(64 * MiB).acquire(size)
    assert (block.dtype, block.shape, block.device.type) == (torch.uint8, (size,), "cpu")
    assert block.untyped_storage().nbytes() == size
    assert block.data_ptr() % 64 == 0
    assert block.is_pinned() == has_accelerator
    assert block.fill_(3).sum() == 3 * size
    with pytest.raises(RuntimeError, match="not resizable"):
        block.resize_(size + 1)


def test_sizes_may_be_text():
    pool = PinnedMemoryPool("1.5 GiB", align_limit="4MiB")
    assert (pool.max_host_bytes, pool.align_limit) == (1536 * MiB, 4 * MiB)
    assert len(pool.acquire("2 KB")) == 2000
    assert PinnedMemoryPool(1).align_limit == 2048 * MiB


@pytest.mark.parametrize(
    ("size", "error"),
    [(0, ValueError), (-1, ValueError), (2**64, ValueError), (1.5, TypeError), (True, TypeError)],
)
def test_a_bad_size_is_refused(size, error):
    pool = PinnedMemoryPool(MiB)
    for call in (PinnedMemoryPool, lambda size: PinnedMemoryPool(MiB, size), pool.acquire):
        with pytest.raises(error, match="size"):
            call(size)
    assert pool.total_allocated == 0


def test_the_default_device_does_not_matter():
    with torch.device("meta"):
        assert PinnedMemoryPool(MiB).acquire(8).device.type == "cpu"


def test_align_limit_bounds_the_slabs():
    shared, bounded = PinnedMemoryPool(MiB), PinnedMemoryPool(MiB, align_limit=8192)
    for pool in (shared, bounded):
        pool.acquire(4097)
    assert bounded.total_allocated == 8192 < shared.total_allocated


@pytest.mark.parametrize("power", [16, 18, 20])
def test_at_most_five_percent_is_wasted_just_over_a_power_of_two(power):
    pool = PinnedMemoryPool("1GiB")
    blocks = [pool.acquire(2**power + 1) for _ in range(62)]
    assert pool.total_allocated <= 1.05 * sum(map(len, blocks))


def test_held_bytes_level_off_over_steps_of_random_lengths():
    pool, lengths, held = PinnedMemoryPool("4GiB"), random.Random(0), []
    widths = [1024, 3072, 1024, 4096] * 8
    for _ in range(200):
        length = lengths.randint(64, 1025)
        run_step(pool, [length * width for width in widths])
        held.append(pool.total_allocated)
    assert held[-1] <= 1.15 * held[99]
    assert max(held) <= 2 * 1025 * sum(widths)


def test_later_steps_reuse_the_same_memory():
    pool, sizes = PinnedMemoryPool("1GiB"), [MiB + 1, 100, 3 * MiB, MiB + 1]
    run_step(pool, sizes)
    first = [pool.acquire(size).fill_(7) for size in sizes]
    for block in first:
        pool.release(block)
    again = [pool.acquire(size) for size in sizes]
    assert [block.data_ptr() for block in again] == [block.data_ptr() for block in first]
    assert all(block.eq(7).all() for block in again)


@pytest.mark.parametrize("cap", [1, 1000, 4097, 4 * MiB, 3 * MiB + 5])
def test_an_idle_pool_serves_any_request_up_to_its_cap(cap):
    pool = PinnedMemoryPool(cap)
    for size in (1, cap // 3 + 1, cap, cap // 2 + 1, cap):
        pool.release(pool.acquire(size).fill_(1))
        assert size <= pool.total_allocated <= cap


def test_blocks_split_and_merge():
    pool = PinnedMemoryPool(4 * MiB)
    pool.release(whole := pool.acquire(4 * MiB))
    parts = [pool.acquire(MiB) for _ in range(4)]
    assert [part.data_ptr() - whole.data_ptr() for part in parts] == [0, MiB, 2 * MiB, 3 * MiB]
    for index in (1, 3, 0, 2):
        pool.release(parts[index])
    assert pool.acquire(4 * MiB).data_ptr() == whole.data_ptr()


def test_a_block_is_reused_only_after_its_event():
    pool, event = PinnedMemoryPool(4 * MiB), Event()
    pool.release(pending := pool.acquire(MiB), event)
    other = pool.acquire(MiB)
    assert other.data_ptr() != pending.data_ptr()
    event.passed = True
    assert pool.acquire(MiB).data_ptr() == pending.data_ptr()
    assert event.waits == 0


def test_a_shared_event_is_polled_once_a_scan_and_then_let_go():
    pool, event = PinnedMemoryPool(16 * MiB), Event()
    for block in [pool.acquire(MiB) for _ in range(8)]:
        pool.release(block, event)
    pool.release(pool.acquire(MiB))
    assert event.queries == 1
    event.passed = True
    event = weakref.ref(event)
    pool.trim()
    assert event() is None
    assert pool.total_allocated == 0


def test_a_full_pool_waits_for_a_pending_block_while_other_threads_use_it():
    pool, waiting, finish = PinnedMemoryPool(2 * MiB), threading.Event(), threading.Event()
    pending, other = pool.acquire(MiB), pool.acquire(MiB)
    pool.release(pending, Event(on_wait=lambda: (waiting.set(), finish.wait(60))))
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(pool.acquire, MiB)
        assert waiting.wait(60)
        pool.release(other)
        other = pool.acquire(MiB)
        assert not waiter.done()
        finish.set()
        assert waiter.result().data_ptr() == pending.data_ptr()


def test_a_full_pool_raises_with_the_requested_held_and_maximum_bytes():
    pool = PinnedMemoryPool(3 * MiB)
    block = pool.acquire(2 * MiB)
    with pytest.raises(BudgetError, match=f"{MiB + 1}.*{2 * MiB}.*{3 * MiB}") as error:
        pool.acquire(MiB + 1)
    assert isinstance(error.value, RuntimeError)
    assert pool.total_allocated == len(block)
    roomier = PinnedMemoryPool(error.value.needed_bytes)
    run_step(roomier, [2 * MiB, MiB + 1])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(torch.float32).view(16, 16).t(),
        lambda x: x[:64].view(torch.bfloat16),
        lambda x: torch.nn.Parameter(x.view(torch.float64)),
    ],
)
def test_a_retyped_view_releases_its_block(view):
    pool = PinnedMemoryPool(1024)
    pool.release(view(block := pool.acquire(1024)))
    assert pool.acquire(1024).data_ptr() == block.data_ptr()


def test_a_slice_from_within_a_block_does_not_release_it():
    pool = PinnedMemoryPool(1024)
    block = pool.acquire(1024)
    with pytest.raises(ValueError, match="starts 64 bytes into"):
        pool.release(block.view(torch.int32)[16:])
    pool.release(block)


@pytest.mark.parametrize("event", [None, Event()])
def test_a_second_release_is_refused_even_once_the_address_is_reused(event):
    pool = PinnedMemoryPool(1024)
    pool.release(stale := pool.acquire(1024), event)
    with pytest.raises(ValueError, match="already been released"):
        pool.release(stale)
    current = pool.acquire(1024)
    assert current.data_ptr() == stale.data_ptr()
    with pytest.raises(ValueError, match="already been released"):
        pool.release(stale)
    del stale
    with pytest.raises(BudgetError):
        pool.acquire(1)


def test_a_foreign_release_is_refused():
    pool, other = PinnedMemoryPool(MiB), PinnedMemoryPool(MiB)
    block = pool.acquire(8)
    strangers = [other.acquire(8), block.clone(), torch.empty(0), torch.eye(2).to_sparse(), None]
    for stranger in [*strangers, torch.empty(8, device="meta")]:
        with pytest.raises(ValueError, match="does not belong"):
            pool.release(stranger)
    with pytest.raises(TypeError, match="query"):
        pool.release(block, event="soon")
    pool.release(block)


@pytest.mark.parametrize("method", ["on_query", "on_wait"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_event_that_raises_keeps_its_block_and_the_accounts(method, error):
    def fail():
        raise error("from the event")

    pool, event = PinnedMemoryPool(MiB), Event(**{method: fail})
    pool.release(block := pool.acquire(MiB), event)
    with pytest.raises(error, match="from the event"):
        pool.acquire(MiB)
    assert pool.total_allocated == MiB
    event.on_wait = lambda: None
    assert pool.acquire(MiB).data_ptr() == block.data_ptr()
    assert event.passed


def test_an_event_may_call_the_pool():
    pool = PinnedMemoryPool(2 * MiB)
    first, second = pool.acquire(MiB), pool.acquire(MiB)
    pool.release(first, Event(on_wait=lambda: (pool.release(second), pool.trim())))
    assert len(pool.acquire(MiB)) == pool.total_allocated


def test_a_dropped_block_returns_once_its_last_view_dies():
    pool = PinnedMemoryPool(MiB)
    view = pool.acquire(MiB)[100:]
    with pytest.raises(BudgetError):
        pool.acquire(1)
    del view
    assert len(pool.acquire(MiB)) == MiB


def test_trim_gives_only_idle_memory_back():
    pool, event = PinnedMemoryPool("1GiB"), Event()
    live, pending, idle = (pool.acquire(size * MiB).fill_(size) for size in (1, 2, 64))
    pool.release(pending, event)
    pool.release(idle)
    del idle
    before = status_bytes("VmRSS")
    pool.trim()
    assert status_bytes("VmRSS") < before - 56 * MiB
    assert (pool.total_allocated, event.waits) == (3 * MiB, 0)
    assert live.eq(1).all()


def test_tensors_outlive_a_trim_and_the_pool_which_waits_for_its_events():
    pool, event = PinnedMemoryPool("1GiB"), Event()
    live, released, pending = (pool.acquire(MiB).fill_(5) for _ in range(3))
    pool.release(released)
    pool.release(pending, event)
    pool.trim()
    del pool
    gc.collect()
    assert event.waits == 1
    assert all(block.add_(1).eq(6).all() for block in (live, released, pending))


def test_threads_never_share_a_block_or_pass_the_cap():
    pool = PinnedMemoryPool(2 * MiB + 100)

    def work(seed):
        choices, served = random.Random(seed), 0
        for turn in range(300):
            try:
                block = pool.acquire(choices.randint(1, MiB // 2)).fill_(seed)
            except BudgetError:
                continue
            if turn % 20 == 0:
                pool.trim()
            assert pool.total_allocated <= pool.max_host_bytes
            assert block.min() == block.max() == seed
            pool.release(block, choices.choice([None, Event()]))
            served += 1
        return served

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(work, range(4))) > 300
    assert len(pool.acquire(pool.max_host_bytes)) == pool.total_allocated


@without_accelerator
def test_memory_that_cannot_be_pinned_is_pageable_with_one_warning(monkeypatch):
    monkeypatch.setattr("ebbtide._manual.pool._accelerator", lambda: "cuda")
    pool = PinnedMemoryPool(8 * MiB)
    with pytest.warns(RuntimeWarning, match="1.00 MiB of the pinned host tier") as caught:
        blocks = [pool.acquire(MiB).fill_(1) for _ in range(3)]
    assert len(caught) == 1
    assert pool.total_allocated == sum(block.sum() for block in blocks)


@without_accelerator
def test_with_no_accelerator_pageable_memory_is_no_cause_for_a_warning():
    with warnings.catch_warnings(action="error"):
        assert not PinnedMemoryPool(3 * MiB).acquire(3 * MiB).is_pinned()


def test_a_session_leaves_blocks_where_they_are():
    pool = PinnedMemoryPool(8 * MiB)
    with tight_session():
        block = pool.acquire(4 * MiB).fill_(9)
        squeeze()
        assert block.min() == block.max() == 9
        pool.release(block)
        assert pool.acquire(4 * MiB).data_ptr() == block.data_ptr()


def test_the_interpreter_exits_cleanly_with_blocks_in_use_and_pending():
    source = """
        import ebbtide
        class Event:
            query = synchronize = lambda self: False
        pool = ebbtide.PinnedMemoryPool("1MiB")
        live = pool.acquire(100)
        pool.release(pool.acquire(100), Event())
    """
    assert "Error" not in run_python(source).stderr
