"""Training in far less memory than it needs."""

import contextlib
import functools
import os

import pytest
import rig
import torch
from networks import convolutional, mlp, rows, trainer, transformer
from rig import DEVICE, UNIT, check_against_stock, sim, simulated, tight_session
from support import assert_bit_identical

import ebbtide
from ebbtide import _adapter

MODELS = [transformer, convolutional]
CAPACITY = 4 * UNIT
SMALL_HOST = 2 * UNIT
SEEDS = int(os.environ.get("EBBTIDE_TEST_SEEDS", "2"))
# The disk needs real bytes, which take several times as long as tags.
HOSTS = [pytest.param("auto", marks=rig.hollow), SMALL_HOST]


@functools.cache
def stock(build, hollow):
    """The results, and the most that was allocated."""
    rig.reserved_at_rest()
    before = torch.accelerator.memory_allocated()
    expected = rig.run(trainer(build, 3 if hollow else 2))
    return expected, torch.accelerator.max_memory_allocated() - before


@simulated
@pytest.mark.parametrize("host_budget", HOSTS)
@pytest.mark.parametrize("build", MODELS)
def test_eight_times_the_capacity_trains_identically_under_seeded_schedules(build, host_budget):
    expected, need = stock(build, sim.hollow)
    assert need >= 8 * CAPACITY
    for seed in range(SEEDS if sim.hollow else SEEDS // 3):
        capacity = rig.reserved_at_rest() + CAPACITY
        rig.configure(capacity=capacity, schedule="random", seed=seed)
        pinned = sim.counters().pinned_bytes + 4096  # torch pins a little to read scalars
        session = ebbtide.Session(capacity, host_budget=host_budget)
        with contextlib.closing(session), session:
            actual = rig.run(trainer(build, 3 if sim.hollow else 2))
        assert sim.races() == [], f"seed {seed}"
        assert_bit_identical(actual, expected)
        assert (session.stats().written_bytes > 0) == (host_budget != "auto")
        assert host_budget == "auto" or sim.counters().peak_pinned_bytes <= pinned + host_budget


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize(
    ("schedule", "host_budget"),
    [
        pytest.param("eager", "auto", marks=[rig.hollow, simulated]),
        pytest.param("timed", "auto", marks=[rig.hollow, simulated]),
        pytest.param("latest", "auto", marks=rig.hollow),
        ("latest", SMALL_HOST),
    ],
)
def test_a_budget_far_below_the_capacity_holds(build, host_budget, schedule):
    hollow = host_budget == "auto"
    expected, need = stock(build, hollow)
    rig.configure(schedule=schedule)
    # cuDNN's workspaces are beyond the emulator's.
    with tight_session(need // (3 if rig.HARDWARE else 7), host_budget=host_budget) as session:
        assert_bit_identical(rig.run(trainer(build, 3 if hollow else 2)), expected)
        assert host_budget == "auto" or 0 < session.stats().host_bytes <= host_budget


@rig.hollow
def test_with_no_disk_and_little_host_memory_it_recomputes():
    def program():
        weight = rows().requires_grad_()
        x = rows()
        for _ in range(32):
            x = torch.nn.functional.dropout(x @ weight, 0.1).tanh()
        x.sum().backward()
        return weight.grad

    stats = check_against_stock(program, 5 * UNIT, host_budget="1MiB", disk_budget=0)
    assert stats.recomputed_bytes > 4 * UNIT
    assert stats.written_bytes == 0


@rig.hollow
def test_autocast_with_the_backward_pass_outside_it():
    def program():
        model = mlp()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(rows()).float().square().mean()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    check_against_stock(program)


@rig.hollow
def test_gradient_checkpointing_works_inside():
    def build():
        model, batch = transformer()
        model.llama.gradient_checkpointing_enable()
        return model, batch

    check_against_stock(trainer(build))


def steady_training(session, model, steps):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    batch = rows()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        yield session.stats().last_step


def check_planned_steps(schedule):
    """A step may evict once or twice for a free block, so blocks must lie alike in each run.

    That takes a fresh process, and steps that wait for their plans.
    """
    _adapter.load().stress.plan_at_once(True)
    rig.warm_up()
    rig.configure(hollow=True, schedule=schedule)
    with tight_session(14 * UNIT) as session:
        steps, plans = [], []
        for last in steady_training(session, mlp(24), 100):
            plans.append(session.stats().plans_built)
            # Nothing else makes the device run. A host that is many steps ahead of it fills the
            # ring of digests, and must then wait.
            if plans.count(plans[-1]) == 7:
                torch.cuda.synchronize()
            steps.append((sim.counters(), last))
            if plans.count(plans[-1]) == 10:
                break
        assert session.mode == "replay"
    (before, _), (after, last) = steps[-4], steps[-1]
    assert after.host_waits == before.host_waits
    assert (after.pinned_mallocs, after.device_mallocs) == (
        before.pinned_mallocs,
        before.device_mallocs,
    )
    assert last.rescues == 0
    assert last.swapped_out_bytes > 0
    assert sim.races() == []


@simulated
@pytest.mark.parametrize("schedule", ["latest", "timed"])
def test_in_a_planned_step_the_host_never_waits_and_nothing_is_rescued(schedule):
    source = f"import {__name__} as tests; tests.check_planned_steps({schedule!r})"
    rig.run_python(source, cwd=os.path.dirname(__file__))


@rig.hollow
def test_a_frozen_weight_is_written_once():
    with tight_session(3 * UNIT, recompute=False) as session:
        model = mlp(32).requires_grad_(False).eval()
        batch = rows(1)
        for _ in range(4):
            model(batch)
            session.step()
    stats = session.stats()
    assert stats.swapped_in_bytes > 2 * 8 * UNIT
    assert stats.host_written_bytes <= 8 * UNIT + UNIT // 8
    assert stats.last_step.host_written_bytes == 0


@rig.hollow
def test_small_storages_share_copies():
    def program():
        x = torch.rand(16384, device=DEVICE, requires_grad=True)  # 64 KiB
        optimizer = torch.optim.SGD([x])
        for _ in range(4):
            y = x
            for _ in range(1024):
                y = y.sin()
            y.sum().backward()
            optimizer.step()
        if session := ebbtide.Session.get_active():
            steps.append(session.stats().last_step)
        return x

    steps = []
    check_against_stock(program, 2 * UNIT, recompute=False)
    (last,) = steps
    moved = (last.swapped_out_bytes + last.swapped_in_bytes) // 65536
    assert 0 < last.copies < moved / 3


@rig.hollow
def test_over_eight_budgets_each_run_fits_or_is_refused():
    expected = rig.run(trainer(lambda: transformer(3)))
    outcomes = []
    for units in [0.5, 1, 1.5, 2, 3, 5, 8, 12]:
        try:
            with tight_session(int(units * UNIT), must_evict=False):
                assert_bit_identical(rig.run(trainer(lambda: transformer(3))), expected)
            outcomes.append(True)
        except ebbtide.BudgetError as error:
            assert "device budget" in str(error)
            assert error.needed_bytes > units * UNIT
            outcomes.append(False)
    assert (outcomes[0], outcomes[-2], outcomes[-1]) == (False, True, True)
