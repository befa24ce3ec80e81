"""The heap runs out at each operator in turn: a right result or an error, and never an abort."""

import contextlib
import ctypes
import itertools
import json
import mmap
import resource
import time

import pytest
from models import digest
from support import (
    MiB,
    assert_bit_identical,
    budget_with_room,
    pattern,
    run_python,
    seeded_share,
    soon,
    status_bytes,
)
from test_faults_in_turn import ROOM, WAYS, Interrupt, Training
from torch.utils._python_dispatch import TorchDispatchMode

import ebbtide

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = libc.malloc_usable_size.argtypes = [ctypes.c_void_p]
CRUMB = 1 << 14
NO_HEAP = "no memory left for the heap"


class Heap:
    """While it is full, the process gets no more addresses, and malloc has nothing left."""

    blocks = (ctypes.c_void_p * 1_000_000)()

    def __init__(self):
        self.count = 0
        self.limits = resource.getrlimit(resource.RLIMIT_AS)

    def fill(self):
        resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize"), self.limits[1]))
        for size in (1 << 20, CRUMB, *range(1024, 0, -16)):
            while block := libc.malloc(size):
                self.blocks[self.count] = block
                self.count += 1

    def leave_crumbs(self):
        """Small requests succeed again, and large ones fail whatever is unmapped."""
        resource.setrlimit(resource.RLIMIT_AS, (0, self.limits[1]))
        for place in range(0, self.count, 2):
            if libc.malloc_usable_size(self.blocks[place]) < 2 * CRUMB:
                libc.free(self.blocks[place])
                self.blocks[place] = None

    def free(self):
        resource.setrlimit(resource.RLIMIT_AS, self.limits)
        for place in range(self.count):
            libc.free(self.blocks[place])
        libc.malloc_trim(0)


class Exhaust(TorchDispatchMode):
    """From one operator on, the heap is full."""

    def __init__(self, at):
        super().__init__()
        self.at, self.seen, self.heap = at, 0, Heap()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += 1
        if self.seen == self.at:
            self.heap.fill()
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error):
        self.heap.free()
        return super().__exit__(*error)


def outcome(training):
    return digest([*training.state(), *training.results()])


def sweep(way):
    """Prints each attempt's error. It needs a process of its own, in case that dies."""
    stock = Training()
    with Interrupt(at=0) as whole:
        stock.step()
    expected, errors = outcome(stock), []
    del stock
    ctypes.memset(Heap.blocks, 0, ctypes.sizeof(Heap.blocks))  # So it takes no room later.
    session = ebbtide.Session(budget_with_room(ROOM), **WAYS[way])
    with contextlib.closing(session), session:
        training = Training()
        training.step()
        operators = range(1, whole.seen + 1)
        # A swap that ends frees addresses, so chance decides whether the heap or a tensor runs out.
        until_no_heap = itertools.takewhile(lambda _: NO_HEAP not in str(errors), operators)
        for at in itertools.chain(seeded_share(operators, 0.1, least=3), until_no_heap):
            try:
                with Exhaust(at):
                    training.step()
            except (RuntimeError, MemoryError, OSError) as error:
                errors.append(str(error))
            else:
                assert outcome(training) == expected
            training.step()
            assert outcome(training) == expected
            session.step()
        stats = session.stats()
    assert stats.swapped_out_bytes + stats.dropped_bytes > 0
    print(json.dumps(errors))


@pytest.mark.parametrize("way", ["swapping", "replaying"])
def test_a_full_heap_fails_a_step_and_the_next_is_right(way):
    errors = json.loads(run_python(f"import test_heap_exhaustion as t; t.sweep({way!r})").stdout)
    assert any(NO_HEAP in error for error in errors)


def grow_between_operators():
    """The watchdog makes its first eviction when the heap is already full."""
    heap, growth = Heap(), mmap.mmap(-1, 32 * MiB, mmap.MAP_PRIVATE)
    ctypes.memset(Heap.blocks, 0, ctypes.sizeof(Heap.blocks))
    session = ebbtide.Session(budget_with_room(96 * MiB), recompute=False)
    with contextlib.closing(session), session:
        tensors = [pattern(4, seed) for seed in range(32)]
        time.sleep(0.5)
        swapped = session.stats().swapped_out_bytes
        heap.fill()
        heap.leave_crumbs()
        for place in range(0, len(growth), mmap.PAGESIZE):
            growth[place] = 1
        time.sleep(1)
        heap.free()
        soon(lambda: session.stats().swapped_out_bytes > swapped)
        for seed, tensor in enumerate(tensors):
            assert_bit_identical(tensor, pattern(4, seed))


def test_the_engines_threads_survive_a_full_heap():
    source = "import test_heap_exhaustion as t; t.grow_between_operators()"
    run_python(source, MALLOC_ARENA_MAX="1")  # Or a thread may have a heap of its own.
