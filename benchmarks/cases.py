"""The ways of training a workload, and of comparing them with each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str

    # A case with a share, or with a case whose peak under plain malloc is its budget, trains
    # inside an `ebbtide.Session`, which also gets `session_options`.
    share: float | None = None
    peak_of: "Case | None" = None
    session_options: Mapping[str, Any] = field(default_factory=dict)

    # One of ebbtide's, by name, which goes around every layer.
    wrapper: str | None = None
    checkpointing: bool = False
    activation_memory_budget: float | None = None

    # Tuned malloc is faster and plain malloc is smaller, so a peer is measured under each and
    # shown at its best: the time from a tuned run, the peak from a plain one.
    is_peer: bool = False

    max_ratio: float | None = None
    max_ratio_if_steps_vary: float | None = None
    max_ratio_for: Mapping[str, float] = field(default_factory=dict)  # By workload.
    max_first_step: float | None = None  # Its time over a later one's.
    must_move_nothing: bool = False

    # Only there to be beaten, so it need not finish a race in which it is far behind.
    may_be_left_out: bool = False

    @property
    def has_session(self) -> bool:
        return self.share is not None or self.peak_of is not None

    @property
    def is_ours(self) -> bool:
        return self.has_session or self.wrapper is not None

    def applies_to(self, workload: Workload) -> bool:
        if self.peak_of is not None:
            return self.peak_of.applies_to(workload)
        return workload.has_checkpointing or not (self.checkpointing or self.wrapper)

    def ratio_target(self, workload: Workload) -> float | None:
        if workload.steps_vary and self.max_ratio_if_steps_vary is not None:
            return self.max_ratio_if_steps_vary
        return self.max_ratio_for.get(workload.name, self.max_ratio)


@dataclass(frozen=True, kw_only=True)
class Race:
    """`subject` takes turns with `rivals`, and has a target against the fastest of them."""

    name: str
    subject: Case
    rivals: tuple[Case, ...]
    max_ratio: float

    @property
    def cases(self) -> tuple[Case, ...]:
        return (self.subject, *self.rivals)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """`subject` takes turns with `roomy`, and both are held against the simulator's prediction."""

    name: str
    subject: Case
    roomy: Case
    max_peak_error: float = 0.03
    max_ratio_error: float = 0.10

    @property
    def cases(self) -> tuple[Case, ...]:
        return (self.subject, self.roomy)


Entry = Case | Race | Forecast


def cases_of(entry: Entry) -> tuple[Case, ...]:
    """Those that have to take turns in one run."""
    return (entry,) if isinstance(entry, Case) else entry.cases
