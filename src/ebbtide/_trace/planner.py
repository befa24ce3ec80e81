"""Calling the engine's planner, or the program's own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ebbtide import _adapter
from ebbtide._base.errors import PlanError
from ebbtide._trace.schema import Drop, Limits, Plan, Prediction, Swap, Trace

if TYPE_CHECKING:
    from ebbtide import _engine

_T = TypeVar("_T")
_SEE_THE_RULES = (
    "See ebbtide.planning for the rules; its make_plan() gives a valid plan to start from."
)

Planner = Callable[[Trace, Limits], Plan]


def make_plan(trace: Trace, limits: Limits) -> Plan:
    """The built-in planner: the fastest plan that it finds within the limits, else the smallest.

    Raises:
        PlanError: The trace or the limits are invalid.
    """
    with as_plan_error("cannot plan"):
        swaps, drops = _adapter.load().make_plan(trace, limits)
    return Plan(swaps=_each(Swap, swaps), drops=_each(Drop, drops))


def simulate(trace: Trace, limits: Limits, plan: Plan) -> Prediction:
    """Predict a step under ``plan``. The peak is that of resident storages.

    Raises:
        PlanError: An argument is invalid. A plan that does not fit is not invalid.
    """
    with as_plan_error("cannot simulate"):
        return Prediction(**_adapter.load().simulate(trace, limits, plan))


def consult(
    planner: Planner,
    session: "_engine.Session",
    device: int,
    trace_of: Callable[[dict[str, Any]], Trace],
) -> None:
    """Give the last step on that device of the session a plan, if it needs one."""
    if (step := session.unplanned_step(device)) is None:
        return
    structure, limits = step
    record = session.last_record(device)
    assert record is not None
    plan = planner(trace_of(record), Limits(**limits))
    with as_plan_error("the planner's plan is invalid"):
        session.set_plan(device, structure, plan)


def _each(kind: Callable[..., _T], items: list[dict[str, Any]]) -> tuple[_T, ...]:
    return tuple(kind(**fields) for fields in items)


@contextlib.contextmanager
def as_plan_error(what: str, next_step: str = _SEE_THE_RULES) -> Iterator[None]:
    try:
        yield
    except _adapter.load_planner().Invalid as reason:
        raise PlanError(f"ebbtide: {what}: {reason}. {next_step}") from None
