"""The dataclasses of traces, plans and recorded runs, which are also the trace file's format.

Storages and operators are named by their index in the trace. A *position* p is the moment before
operator p. A run's times are seconds from the step's start.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# In the order of the engine's enumerations.
Phase = Literal["other", "forward", "backward", "optimizer"]
Activity = Literal["swap_out", "swap_in", "drop", "rebuild", "stall", "replay"]
Reason = Literal["plan", "ahead", "rescue", "demand", "order"]
# Inferred from the phases that use a storage. "optimizer" is an optimizer's state.
Kind = Literal["weight", "optimizer", "gradient", "activation", "other"]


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
    kind: Kind | None = None
    # Of a tensor that fills it, such as "bfloat16". None if no operator had such a tensor.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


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
    row_wise: bool = False  # It ran whole, and could run in blocks of rows.
    in_blocks: bool = False  # It ends a chain that did, and reads what that chain starts from.
    overwrites: tuple[int, ...] = ()  # Those of `writes` that it fills without reading, as `out`.
    # Where it comes from: see Site and OperatorRun.
    phase: Phase | None = None
    module: str | None = None
    micro_batch: int | None = None
    chunk: int | None = None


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
    sliced_bytes: int = 0  # Only a forecast sets it.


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
    sliced_bytes: int = 0  # Results that were computed in blocks, and never whole.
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
    prediction: Prediction | None = None  # Made before the step, for its plan.
    error: str | None = None  # The message of the BudgetError that ended it.
    needed_bytes: int | None = None  # The budget that this error asks for.


@dataclass(frozen=True, kw_only=True, slots=True)
class SavedTrace:
    """A recorded step, what it was planned for, and what happened in it."""

    device: str
    budget_bytes: int
    limits: Limits
    trace: Trace
    plan: Plan | None = None  # The evictions that came due; None if it had no plan.
    run: Run | None = None
