"""The interface of Session, keep and skip_offload."""

import contextlib
import dataclasses
import inspect
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import Scored, mlp, noise, train
from support import (
    ROOM,
    MiB,
    assert_bit_identical,
    budget_with_room,
    check_against_stock,
    is_swapped,
    pattern,
    run_python,
    squeeze,
    swapped_out,
    tight_session,
)

import ebbtide


@pytest.fixture
def session():
    with contextlib.closing(ebbtide.Session()) as made:
        yield made


def test_only_one_session_is_entered_at_a_time(session):
    assert ebbtide.Session.get_active() is None
    with session:
        for second in [session, ebbtide.Session()]:
            with pytest.raises(RuntimeError, match="already entered"):
                second.__enter__()
        assert ebbtide.Session.get_active() is session
    assert ebbtide.Session.get_active() is None


def test_a_closed_session_keeps_its_statistics_and_cannot_be_entered(session):
    with session:
        session.step()
        session.close()
    session.close()
    assert session.stats().steps == 1
    with pytest.raises(RuntimeError, match="closed"):
        session.__enter__()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is one")
@pytest.mark.parametrize("device", ["cuda", torch.device("meta"), "nonsense", 0])
def test_with_no_accelerator_other_devices_are_refused(device):
    with pytest.raises(ValueError, match="only the CPU"):
        ebbtide.Session(device=device)


def test_a_malformed_budget_is_refused():
    with pytest.raises(ValueError, match="1,500MB"):
        ebbtide.Session("1,500MB", device="cpu")


def test_steps_end_at_an_optimizer_at_step_and_on_leaving(session):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    with session:
        optimizer.step()
        session.step()
        assert session.stats().steps == 2
        pattern()
    optimizer.step()
    assert session.stats().steps == 2
    with session:
        pattern()
    assert session.stats().steps == 3
    assert session.stats().last_step.steps == 1


def test_statistics_work_before_any_step_and_print_as_a_table(session):
    stats = session.stats()
    assert dataclasses.asdict(stats.last_step).keys() < dataclasses.asdict(stats).keys()
    assert stats.steps == stats.recomputed_bytes == stats.swapped_out_bytes == 0
    assert str(stats).splitlines()[1].split() == ["steps", "0", "0"]


def test_outside_the_block_tensors_load_on_demand_with_no_budget():
    with contextlib.closing(ebbtide.Session(budget_with_room(ROOM))) as session:
        with session:
            tensors = [pattern(8, seed) for seed in range(20)]
        assert is_swapped(tensors[0])
        assert_bit_identical(tensors, [pattern(8, seed) for seed in range(20)])
        assert not any(map(is_swapped, tensors))
    assert session.stats().over_budget_bytes == 0


def test_a_later_session_takes_over_an_earlier_ones_swapped_tensors():
    budget = budget_with_room(ROOM)
    first, second = ebbtide.Session(budget), ebbtide.Session(budget)
    with first:
        tensor = pattern()
        swapped_out(tensor)
    with contextlib.closing(second), second:
        first.close()
        assert is_swapped(tensor)
        tensor.add_(1)
        swapped_out(tensor)
    assert_bit_identical(tensor, pattern() + 1)


def test_an_exception_in_mid_step_leaves_the_next_step_right():
    def program():
        model = Scored(mlp(256, 1024, 8))
        train(model, noise(1024, 256), steps=2)
        hook = model.body[20].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(torch.randn(1024, 256)).backward()
        hook.remove()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.randn(1024, 255))
        return train(model, noise(1024, 256), steps=1)

    check_against_stock(program)


def test_an_operator_may_outlast_the_session_that_it_began_in():
    began, proceed = threading.Event(), threading.Event()

    @torch.library.custom_op("ebbtide_test::linger", mutates_args=())
    def linger(x: torch.Tensor) -> torch.Tensor:
        began.set()
        proceed.wait()
        return x * 2

    def work():
        first.step()  # This thread is now the one that is traced.
        return linger(pattern())

    with ThreadPoolExecutor() as pool:
        with contextlib.closing(ebbtide.Session()) as first, first:
            result = pool.submit(work)
            began.wait()
        with contextlib.closing(ebbtide.Session()) as second, second:
            proceed.set()
            assert_bit_identical(result.result(), pattern() * 2)


def test_a_forked_child_can_drop_its_parents_sessions_and_open_its_own():
    script = """
        import os, sys, torch, ebbtide, support
        torch.set_num_threads(1)
        with ebbtide.Session(support.budget_with_room(support.ROOM)) as earlier:
            support.swapped_out(tensor := support.pattern())
        with ebbtide.Session():
            if os.fork() != 0:
                sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
            del earlier
            assert ebbtide.Session.get_active() is None
            with support.tight_session():
                support.swapped_out(tensor.add_(1))
            support.assert_bit_identical(tensor, support.pattern() + 1)
            print("child done")
    """
    assert run_python(script).stdout == "child done\n"


def test_an_interrupted_entry_leaves_no_budget_behind(monkeypatch):
    def interrupt(hook):
        raise KeyboardInterrupt

    with contextlib.closing(ebbtide.Session(budget_with_room(ROOM))) as session:
        monkeypatch.setattr("ebbtide._session.session.register_optimizer_step_post_hook", interrupt)
        with pytest.raises(KeyboardInterrupt):
            session.__enter__()
        assert ebbtide.Session.get_active() is None
        assert not is_swapped(torch.ones(ROOM))


def test_debug_logging_gives_each_move_a_reason():
    script = """
        import support
        with support.tight_session():
            support.swapped_out(tensor := support.pattern())
            tensor.sum()
    """
    log = run_python(script, EBBTIDE_LOG="debug").stderr
    assert "ebbtide: swap out storage 1 (4.00 MiB): rescue" in log
    assert "ebbtide: swap in storage 1 (4.00 MiB): on demand" in log


def test_keep_holds_a_module_and_brings_a_swapped_tensor_back():
    early = ebbtide.keep(torch.nn.Linear(512, 512))
    with tight_session():
        tensor, other = pattern(), pattern()
        swapped_out(tensor)
        assert ebbtide.keep(tensor[:10]).shape == (10,)
        swapped_out(other)
        assert not is_swapped(tensor) and not is_swapped(early.weight)


def test_keeping_more_than_fits_is_refused_and_keeps_nothing():
    with tight_session() as session:
        model = mlp(512, 2048, 10)
        with pytest.raises(ebbtide.BudgetError, match=r"ebbtide\.keep needs"):
            ebbtide.keep(model)
        assert session.stats().unmanaged_bytes.get("kept", 0) < 4 * MiB
        squeeze()


@pytest.mark.parametrize("control", [ebbtide.keep, ebbtide.skip_offload])
def test_controls_refuse_other_types(control):
    with pytest.raises(TypeError, match="not int"):
        control(3)


def test_skip_offload_is_a_plain_call_outside_a_session():
    @ebbtide.skip_offload
    def scaled(x, *, factor=2):
        """Scales."""
        return x * factor

    assert scaled(3, factor=5) == 15
    assert scaled.__doc__ == "Scales." and "factor" in inspect.signature(scaled).parameters


@pytest.mark.parametrize("opaque", [False, True])
def test_skip_offload_hides_varying_work_from_the_trace(opaque):
    wrap = ebbtide.skip_offload if opaque else lambda function: function
    modes = []

    def program():
        model, chance = mlp(256, 1024, 6), random.Random(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        squash = wrap(torch.tanh)

        @wrap
        def vary(x, repeats):
            for _ in range(repeats):
                x = squash(x) * 2
            return x

        for repeats in chance.sample(range(1, 9), 6):
            model[12:](vary(model[:12](torch.randn(1024, 256)), repeats)).sum().backward()
            modes.append(getattr(ebbtide.Session.get_active(), "mode", None))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    check_against_stock(program)
    assert modes[-3:] == ["replay" if opaque else "warmup"] * 3
