"""What really happened in a recorded step. Times are seconds from the step's start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from ebbtide import planning

# In the order of the engine's enumerations.
Phase = Literal["other", "forward", "backward", "optimizer"]
Activity = Literal["swap_out", "swap_in", "drop", "rebuild", "stall", "replay"]
Reason = Literal["plan", "ahead", "rescue", "demand", "order"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Site:
    """A place in the program."""

    module: str | None = None  # The innermost, as in named_modules, after its model's class.
    file: str | None = None  # The innermost line outside torch and ebbtide.
    line: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class OperatorRun:
    """A backward operator has the site, micro-batch and chunk of its forward one."""

    start: float
    end: float  # The stalls and replays that it waits for lie between the two.
    allocated_bytes: int  # After it: resident storages, and the rest of the process or device.
    reserved_bytes: int  # With the idle memory that the allocator holds.
    phase: Phase = "other"
    chunk: int | None = None  # Counts the step's models: the outermost modules that are called.
    micro_batch: int | None = None  # Counts the step's calls of that model.
    site: int | None = None  # An index into the run's sites.


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """A storage moves, or the program waits. A drop and a rebuild are moments."""

    activity: Activity
    reason: Reason
    storage: int | None = None  # None if there is none, or it is not in the trace.
    size: int = 0
    asked: float  # A transfer waits for its turn from here. It may be from the step before.
    start: float
    end: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    step: int  # Counted from 1.
    seconds: float
    peak_bytes: int
    written_bytes: int  # To disk.
    overhead_bytes: int  # What is not a large storage, at the step's end.
    released_code_bytes: int = 0  # What the overhead has lost to the release of unused code.
    headroom_bytes: int
    smallest_budget_bytes: int  # For the largest operator of any step so far.
    unmanaged_bytes: Mapping[str, int]
    sites: Sequence[Site]
    operators: Sequence[OperatorRun]  # One for each of the trace's.
    away: tuple[int, ...] = ()  # The storages that are not resident at the start.
    events: Sequence[Event] = ()
    events_complete: bool = True  # False if there were too many to keep.
    partial: bool = False  # It is only the end of a step that was too long for one trace.
    prediction: "planning.Prediction | None" = None  # Made before the step, for its plan.
    error: str | None = None  # The message of the BudgetError that ended it.
    needed_bytes: int | None = None  # The budget that this error asks for.
