"""Traces, limits and plans, for a session's ``planner`` and for trying plans out.

Storages and operators are named by their index in the trace. A *position* p is the moment before
operator p, and ``len(trace.operators)`` is the end of the step.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ebbtide import _adapter
from ebbtide._plan_error import PlanError
from ebbtide._run_record import Event as Event
from ebbtide._run_record import OperatorRun as OperatorRun
from ebbtide._run_record import Run as Run
from ebbtide._run_record import Site as Site
from ebbtide._trace_file import SavedTrace as SavedTrace
from ebbtide._trace_file import load_trace as load_trace

if TYPE_CHECKING:
    from ebbtide import _engine

_T = TypeVar("_T")
_SEE_THE_RULES = (
    "See ebbtide.planning for the rules; its make_plan() gives a valid plan to start from."
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Storage:
    """The bytes behind a tensor and its views. It takes memory from ``born`` until ``freed``."""

    size: int
    born: int | None = None  # The operator that makes it; None if it is older than the step.
    freed: int | None = None  # A position; None if it outlives the step.
    movable: bool = True  # False if it is also used where the trace cannot see.
    droppable: bool = False  # Whether it is an activation whose address nobody has.
    # Set by hand: "MUST_SAVE", "PREFER_SAVE" or "MUST_SWAP". A device's data_ptr() sets the first.
    policy: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Operator:
    name: str
    seconds: float  # Since the operator before, without stalls and replays.
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()  # Changed in place.
    creates: tuple[int, ...] = ()
    scratch_bytes: int = 0
    fixed_bytes: int = 0  # Resident storages that cannot be moved, and so have no index.
    replay_seconds: float | None = None  # None if it cannot be run again.


@dataclass(frozen=True, kw_only=True, slots=True)
class Trace:
    """One step's operators that touch a large storage, in order."""

    operators: Sequence[Operator]
    storages: Sequence[Storage]


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """What a plan must fit in, and the machine as measured. Speeds are in bytes a second."""

    memory_bytes: int  # On resident storages: the budget less the rest of the process.
    disk_bytes: int | None = None  # All the space below the top tier, the host's included.
    host_bytes: int | None = None  # The middle tier. None if there is only one lower tier.
    recompute: bool = True
    # The top link: from RAM to the disk, or from a device to the host.
    write_speed: float = 1e9
    read_speed: float = 1e9
    bandwidth: float | None = None  # A cap on reads and writes together.
    latency: float = 100e-6
    # Seconds that are taken from computing, even by a transfer that nothing waits for.
    cost_per_transfer: float = 300e-6
    cost_per_byte: float = 50e-12
    cost_per_drop: float = 150e-6
    # The far link, from the host to the disk, where there are three tiers.
    far_write_speed: float = 1e9
    far_read_speed: float = 1e9
    far_bandwidth: float | None = None
    # A load is timed to end `margin` seconds early, at the share `trust` of the top link's speed.
    margin: float = 0.01
    trust: float = 0.6


@dataclass(frozen=True, kw_only=True, slots=True)
class Swap:
    """Write the storage at ``out_at``. Load it from ``in_at`` on, or else when it is next used."""

    storage: int
    out_at: int
    in_at: int | None = None
    far: bool = False  # Whether it goes on from the host to the disk.


@dataclass(frozen=True, kw_only=True, slots=True)
class Drop:
    """Free the storage at ``at``. It is rebuilt when an operator or a replay next needs it."""

    storage: int
    at: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """A storage stays resident wherever the plan does not name it."""

    swaps: Sequence[Swap] = ()
    drops: Sequence[Drop] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Prediction:
    """A simulated step in a steady state."""

    peak_bytes: int
    seconds: float
    roomy_seconds: float  # With nothing swapped or dropped.
    stall_seconds: float
    replay_seconds: float
    swapped_out_bytes: int
    swapped_in_bytes: int
    recomputed_bytes: int
    far_written_bytes: int = 0  # From the host to the disk, where there are three tiers.
    far_read_bytes: int = 0


Planner = Callable[[Trace, Limits], Plan]


def make_plan(trace: Trace, limits: Limits) -> Plan:
    """The built-in planner: the fastest plan that it finds within the limits, else the smallest.

    Raises:
        PlanError: The trace or the limits are invalid.
    """
    with _refusing("cannot plan"):
        swaps, drops = _adapter.load().make_plan(trace, limits)
    return Plan(swaps=_each(Swap, swaps), drops=_each(Drop, drops))


def simulate(trace: Trace, limits: Limits, plan: Plan) -> Prediction:
    """Predict a step under ``plan``. The peak is that of resident storages.

    Raises:
        PlanError: An argument is invalid. A plan that does not fit is not invalid.
    """
    with _refusing("cannot simulate"):
        return Prediction(**_adapter.load().simulate(trace, limits, plan))


def _consult(planner: Planner, session: "_engine.Session") -> None:
    """Give the session's last step a plan, if it needs one."""
    if (step := session.unplanned_step()) is None:
        return
    structure, trace, limits = step
    plan = planner(_trace_from(trace), Limits(**limits))
    with _refusing("the planner's plan is invalid"):
        session.set_plan(structure, plan)


def _trace_from(fields: tuple[list[dict[str, Any]], list[dict[str, Any]]]) -> Trace:
    return Trace(operators=_each(Operator, fields[0]), storages=_each(Storage, fields[1]))


def _each(kind: Callable[..., _T], items: list[dict[str, Any]]) -> tuple[_T, ...]:
    return tuple(kind(**fields) for fields in items)


@contextlib.contextmanager
def _refusing(what: str, next_step: str = _SEE_THE_RULES) -> Iterator[None]:
    try:
        yield
    except _adapter.load_planner().Invalid as reason:
        raise PlanError(f"ebbtide: {what}: {reason}. {next_step}") from None
