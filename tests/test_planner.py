"""A user's own planner, and the planner and simulator on their own."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from models import Scored, mlp, noise, train
from programs import drop_everything
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    tight_session,
)

import ebbtide
from ebbtide.planning import (
    Drop,
    Limits,
    Operator,
    Plan,
    Storage,
    Swap,
    Trace,
    make_plan,
    simulate,
)

# Operator 0 makes storage 1 from a weight, and operator 3 reads it again.
TRACE = Trace(
    storages=[
        Storage(size=MiB),
        Storage(size=8 * MiB, born=0, freed=4, droppable=True),
        Storage(size=8 * MiB, born=1, freed=3),
    ],
    operators=[
        Operator(name="make", seconds=0.01, reads=(0,), creates=(1,), replay_seconds=0.01),
        Operator(name="other", seconds=0.01, creates=(2,)),
        Operator(name="other", seconds=0.01, writes=(2,)),
        Operator(name="use", seconds=0.01, reads=(1,)),
    ],
)


def program(steps=4):
    torch.manual_seed(0)
    return train(Scored(mlp(256, 1024, 8)), noise(1024, 256), steps)


def test_a_slow_disk_makes_it_drop_and_a_slow_operator_makes_it_swap():
    limits = Limits(memory_bytes=10 * MiB, bandwidth=10e6)
    plan = make_plan(TRACE, limits)
    assert plan == Plan(drops=(Drop(storage=1, at=1),))
    assert simulate(TRACE, limits, plan).peak_bytes == 9 * MiB

    slow = dataclasses.replace(TRACE.operators[0], replay_seconds=60)
    plan = make_plan(dataclasses.replace(TRACE, operators=[slow, *TRACE.operators[1:]]), limits)
    assert not plan.drops and 1 in [swap.storage for swap in plan.swaps]


def test_a_gap_goes_far_only_if_the_host_cannot_hold_it():
    limits = Limits(memory_bytes=9 * MiB, host_bytes=16 * MiB, recompute=False)
    near = make_plan(TRACE, limits)
    assert near.swaps and not any(swap.far for swap in near.swaps)
    assert simulate(TRACE, limits, near).far_written_bytes == 0

    limits = dataclasses.replace(limits, host_bytes=4 * MiB)
    far = make_plan(TRACE, limits)
    assert [swap.storage for swap in far.swaps if swap.far] == [1]
    prediction = simulate(TRACE, limits, far)
    assert prediction.far_written_bytes == prediction.far_read_bytes == 8 * MiB
    slower = dataclasses.replace(limits, far_read_speed=8 * MiB)
    assert simulate(TRACE, slower, far).stall_seconds > 1 > prediction.stall_seconds
    with pytest.raises(ebbtide.PlanError, match="no tier beyond the host"):
        simulate(TRACE, dataclasses.replace(limits, host_bytes=None), far)


def test_objects_without_the_fields_for_three_tiers_get_the_defaults():
    limits = Limits(memory_bytes=9 * MiB, recompute=False)
    lacking = ("host_bytes", "far_", "margin", "trust")
    fields = dataclasses.asdict(limits).items()
    plain = SimpleNamespace(**{k: v for k, v in fields if not k.startswith(lacking)})
    plan = make_plan(TRACE, limits)
    assert plan.swaps and make_plan(TRACE, plain) == plan
    swaps = [SimpleNamespace(storage=s.storage, out_at=s.out_at, in_at=s.in_at) for s in plan.swaps]
    assert simulate(TRACE, plain, Plan(swaps=swaps)) == simulate(TRACE, limits, plan)


@pytest.mark.parametrize(
    "change",
    [{"host_bytes": -1}, {"far_read_speed": 0}, {"margin": -1}, {"trust": 0}, {"trust": 1.5}],
    ids=str,
)
def test_invalid_limits_are_refused(change):
    with pytest.raises(ebbtide.PlanError, match="must be"):
        make_plan(TRACE, Limits(memory_bytes=0, **change))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"operators": [Operator(name="x", seconds=1, reads=(7,))] * 4}, "does not exist"),
        ({"operators": [Operator(name="x", seconds=float("nan"))] * 4}, "time or size"),
        ({"operators": TRACE.operators[:2]}, "not born and then freed"),
        ({"storages": [Storage(size=1 << 70)]}, "Storage.size"),
        ({"storages": None}, "Trace.storages"),
    ],
)
def test_an_invalid_trace_is_refused(change, reason):
    with pytest.raises(ebbtide.PlanError, match=reason):
        make_plan(dataclasses.replace(TRACE, **change), Limits(memory_bytes=0))


@pytest.mark.parametrize(
    ("planner", "reason"),
    [
        (lambda trace, limits: None, "a NoneType has no `swaps`"),
        (lambda trace, limits: Plan(drops=[(1, 2)]), "a tuple has no `storage`"),
        (lambda trace, limits: Plan(drops=[Drop(storage="x", at=2)]), "Drop.storage has the wrong"),
        (lambda trace, limits: Plan(swaps=[Swap(storage=10**6, out_at=1)]), "trace has only"),
        (lambda trace, limits: Plan(swaps=[Swap(storage=0, out_at=-1)]), "has positions 0 to"),
        (lambda trace, limits: Plan(swaps=make_plan(trace, limits).swaps * 2), "already swapped"),
        (lambda trace, limits: Plan(drops=[Drop(storage=0, at=1)]), "recompute is off"),
    ],
)
def test_an_invalid_plan_is_refused_with_the_reason_and_training_can_go_on(planner, reason):
    expected = program(1)[0]
    with tight_session(planner=planner, recompute=False) as session:
        for _ in range(2):
            torch.manual_seed(0)
            loss = Scored(mlp(256, 1024, 8))(torch.randn(1024, 256))
            loss.backward()
            with pytest.raises(ebbtide.PlanError, match=reason):
                session.step()
        session.close()
    assert_bit_identical(loss.detach(), expected)


def test_a_planner_is_asked_only_until_steps_repeat():
    traces = []

    def planner(trace, limits):
        traces.append(trace)
        return make_plan(trace, limits)

    stats = check_against_stock(lambda: program(10), planner=planner)
    assert 2 <= len(traces) == stats.plans_built < 10
    assert "aten::gelu" in {operator.name for operator in traces[-1].operators}


def test_a_plan_is_followed_even_where_memory_is_ample():
    stats = check_against_stock(program, 1024 * MiB, planner=drop_everything)
    assert stats.rescues == 0
    assert stats.last_step.recomputed_bytes == stats.prediction.recomputed_bytes > 32 * MiB


@pytest.mark.parametrize("options", [{"planner": "fast"}, {"recompute": "no"}], ids=str)
def test_an_option_of_the_wrong_type_is_refused(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        ebbtide.Session("8GiB", **options)
