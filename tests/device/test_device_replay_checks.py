"""A replay that gives another result is an error, though the host does not wait to learn that."""

import contextlib
import io

import pytest
import rig
import torch
from rig import DEVICE, check_against_stock, sim, simulated, tight_session
from support import MiB

import ebbtide

ROOM = 256 * MiB
ANOTHER_RESULT = r"aten::sinh gave another result.*in step {} of the session.*recompute=False"


@contextlib.contextmanager
def sinh_goes_wrong(call):
    """One bit of that call's result is wrong. A session's second call is its proof."""
    key = torch._C._dispatch_key_for_device(DEVICE.type)
    original, calls = torch.library.get_kernel("aten::sinh", key), []

    def sinh(keys, tensor):
        result = original.call_boxed(keys, tensor)
        calls.append(None)
        if len(calls) == call:
            result.view(torch.int32)[-3:-2].bitwise_xor_(1)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", sinh, key, with_keyset=True, allow_override=True)
        yield


def gradient(size=MiB // 4):
    """In a session, it needs a replay of `sinh` to give the first one's result."""
    leaf = torch.rand(size // 4, device=DEVICE, requires_grad=True)
    loss = leaf.detach().sinh().mul(leaf).sum()
    if ebbtide.Session.get_active():
        ebbtide._engine.stress.push_out(drop=True)
    loss.backward()
    return leaf.grad


@pytest.mark.parametrize("size", [64 << 10, MiB + 4, 5 * MiB])
def test_a_right_replay_passes_whole_and_then_sampled(size):
    stats = check_against_stock(lambda: [gradient(size) for _ in range(3)], ROOM)
    assert stats.recomputed_bytes >= 3 * size


READS = {
    "item": lambda x: x[0].item(),
    "cpu": lambda x: x.cpu(),
    "copy_": lambda x: torch.empty(8).copy_(x[:8]),
    "equal": lambda x: torch.equal(x[:8], x[8:16]),
    "save": lambda x: torch.save(x, io.BytesIO()),
}


@pytest.mark.parametrize("read", READS)
def test_a_wrong_replay_is_an_error_before_the_program_sees_a_value(read):
    with sinh_goes_wrong(call=3), tight_session(ROOM):
        with pytest.raises(RuntimeError, match=ANOTHER_RESULT.format(1)):
            READS[read](gradient())
        READS[read](gradient())


@simulated
@pytest.mark.parametrize("replay", [1, 3])
def test_a_replay_that_rounds_differently_is_an_error_whether_whole_or_sampled(replay):
    expected = pytest.raises(RuntimeError, match=ANOTHER_RESULT.format(replay))
    with tight_session(ROOM) as session, expected:
        sim.corrupt("aten::sinh", nth=2 * replay + 1)
        for _ in range(replay):
            gradient(3 * MiB)[0].item()
            session.step()


def test_one_wrong_bit_shows_in_an_operators_first_replay_of_a_large_tensor():
    expected = pytest.raises(RuntimeError, match=ANOTHER_RESULT.format(1))
    with sinh_goes_wrong(call=3), tight_session(ROOM), expected:
        gradient(16 * MiB).cpu()


def test_a_loop_that_reads_nothing_is_stopped_within_two_steps_of_the_device():
    expected = pytest.raises(RuntimeError, match=ANOTHER_RESULT.format(3))
    with sinh_goes_wrong(call=7), tight_session(ROOM) as session, expected:
        for _ in range(5):
            gradient()
            session.step()
            torch.accelerator.synchronize()


def test_a_wrong_replay_is_an_error_when_the_session_is_closed_at_the_latest():
    session = ebbtide.Session(rig.reserved_at_rest() + ROOM)
    with sinh_goes_wrong(call=3), session:
        gradient()
    with pytest.raises(RuntimeError, match=ANOTHER_RESULT.format(1)):
        session.close()
    session.close()
    assert session.stats().recomputed_bytes > 0


@simulated
def test_checking_never_makes_the_host_wait_in_a_steady_step():
    with tight_session(ROOM) as session:
        for step in range(8):
            if step == 5:
                before = sim.counters().host_waits
            gradient()
            session.step()
        assert sim.counters().host_waits == before
        assert session.stats().last_step.recomputed_bytes > 0


def test_nothing_is_dropped_where_the_check_would_run_python():
    key = torch._C._dispatch_key_for_device(DEVICE.type)
    original = torch.library.get_kernel("aten::sum.IntList_out", key)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sum.IntList_out", original.call_boxed, key, with_keyset=True)
        with pytest.warns(RuntimeWarning, match="only swaps"):
            assert check_against_stock(gradient, ROOM).dropped_bytes == 0
