"""The heap runs out at each operator in turn: a right result or an error, and never an abort."""

import contextlib
import ctypes
import json
import resource

import pytest
from models import digest
from support import budget_with_room, needs_address_watching, run_python, seeded_share, status_bytes
from test_faults_in_turn import ROOM, WAYS, Interrupt, Training
from torch.utils._python_dispatch import TorchDispatchMode

import ebbtide

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free.argtypes = [ctypes.c_void_p]


class Exhaust(TorchDispatchMode):
    """From one operator on, the process gets no more addresses, and malloc has nothing left."""

    blocks = (ctypes.c_void_p * 1_000_000)()

    def __init__(self, at):
        super().__init__()
        self.at, self.seen, self.count = at, 0, 0
        self.limits = resource.getrlimit(resource.RLIMIT_AS)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += 1
        if self.seen == self.at:
            resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize"), self.limits[1]))
            for size in (1 << 20, 1 << 14, *range(1024, 0, -16)):
                while block := libc.malloc(size):
                    self.blocks[self.count] = block
                    self.count += 1
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error):
        resource.setrlimit(resource.RLIMIT_AS, self.limits)
        for place in range(self.count):
            libc.free(self.blocks[place])
        libc.malloc_trim(0)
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
    ctypes.memset(Exhaust.blocks, 0, ctypes.sizeof(Exhaust.blocks))  # So it takes no room later.
    session = ebbtide.Session(budget_with_room(ROOM), **WAYS[way])
    with contextlib.closing(session), session:
        training = Training()
        training.step()
        for at in seeded_share(range(1, whole.seen + 1), 0.1, least=3):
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


@pytest.mark.parametrize(
    "way", ["swapping", pytest.param("replaying", marks=needs_address_watching)]
)
def test_a_full_heap_fails_a_step_and_the_next_is_right(way):
    errors = json.loads(run_python(f"import test_heap_exhaustion as t; t.sweep({way!r})").stdout)
    assert any("no memory left for the heap" in error for error in errors)
