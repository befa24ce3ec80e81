"""A failure at each system call or operator in turn: a right result or a clear error, and no loss.

EBBTIDE_TEST_SHARE=1 tries every place. The default is a seeded share.
"""

import errno

import pytest
import torch
from support import (
    MiB,
    assert_bit_identical,
    pattern,
    seeded_share,
    tight_session,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ebbtide
from ebbtide import _adapter

stress = _adapter.load().stress
ROOM = 28 * MiB
SHORT_TRANSFER, UNTIL_STOPPED = -1, 1 << 30
MEMORY_FAULTS = [("map", errno.ENOMEM), ("move", errno.ENOMEM), ("protect", errno.ENOMEM)]
DISK_FAULTS = [
    ("map_file", errno.ENOMEM),
    ("allocate", errno.ENOSPC),
    ("read", errno.EIO),
    ("read", SHORT_TRANSFER),
    ("write", errno.EIO),
    ("write", errno.ENOSPC),
    ("write", SHORT_TRANSFER),
]
WAYS = {"swapping": {"recompute": False}, "replaying": {"disk_budget": 0}}
CASES = [
    *(("swapping", *fault) for fault in MEMORY_FAULTS + DISK_FAULTS),
    *(("replaying", *fault) for fault in MEMORY_FAULTS),
]


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(self.layer() for _ in range(6)))
        self.batch = torch.randn(2200, 256)
        self.bystander = pattern(3)

    @staticmethod
    def layer():
        return nn.Sequential(nn.Linear(256, 256), nn.ReLU(inplace=True), nn.Dropout(0.1))

    def step(self):
        self.model.zero_grad()
        torch.manual_seed(1)
        self.model(self.batch).square().mean().backward()

    def state(self):
        return [self.batch, self.bystander, *self.model.parameters()]

    def results(self):
        return [*(each.grad for each in self.model.parameters()), torch.get_rng_state()]


def as_arrays(tensors):
    return [tensor.detach().numpy().copy() for tensor in tensors]


@pytest.fixture
def check():
    """Compares with a stock run, whose values are kept where no session moves them."""
    stock = Training()
    stock.step()
    expected = {part: as_arrays(getattr(stock, part)()) for part in ("state", "results")}
    del stock

    def compare(training, part):
        assert_bit_identical(getattr(training, part)(), list(map(torch.from_numpy, expected[part])))

    return compare


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize(("way", "call", "code"), CASES)
def test_a_system_call_fails(way, call, code, lasting, check):
    # A move that is half done, and a store to a guarded page, can only wait for the fault to pass.
    count = (40 if call in ("move", "protect") else UNTIL_STOPPED) if lasting else 1

    def attempt(training, skip):
        stress.fail_calls(getattr(stress.Call, call), code, skip=skip, count=count)
        try:
            training.step()
            error = None
        except (ebbtide.SpillError, ebbtide.BudgetError) as caught:
            error = str(caught)
        finally:
            calls = stress.stop_failing()
        if error is None:
            check(training, "results")
        else:
            assert error.startswith("ebbtide: ") and code != SHORT_TRANSFER
        check(training, "state")
        return calls

    def sweep(skips):
        """Returns the number of calls in each attempt."""
        calls = []
        with tight_session(ROOM, **WAYS[way]) as session:
            training = Training()
            for skip in skips:
                calls.append(attempt(training, skip))
                session.step()
                training.step()
                check(training, "results")
                session.step()
        return calls

    skips = seeded_share(range(sweep([UNTIL_STOPPED])[0]), 0.005, least=3)
    # A spill file grows only in a session's first step.
    calls = [sweep([skip])[0] for skip in skips] if call == "allocate" else sweep(skips)
    assert any(count > skip for count, skip in zip(calls, skips, strict=True))


class Interrupt(TorchDispatchMode):
    def __init__(self, at):
        super().__init__()
        self.at, self.seen = at, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += 1
        if self.seen == self.at:
            raise KeyboardInterrupt
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("way", ["swapping", "replaying"])
def test_ctrl_c_at_an_operator_leaves_the_next_step_right(way, check):
    with Interrupt(at=0):
        torch.zeros(1)  # The first dispatch mode imports much.
    with tight_session(ROOM, **WAYS[way]) as session:
        training = Training()
        with Interrupt(at=0) as whole:
            training.step()
        for at in seeded_share(range(1, whole.seen + 1), 0.1, least=3):
            with pytest.raises(KeyboardInterrupt), Interrupt(at):
                training.step()
            training.step()
            check(training, "results")
            check(training, "state")
            session.step()
