"""Measured figures, and the arithmetic that makes them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

WARMUP_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class StockMemory:
    """A plain stock run's resident memory after imports, and how far its peak rose above that."""

    base_bytes: int
    growth_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.base_bytes + self.growth_bytes

    def budget_for(self, share: float) -> int:
        return self.base_bytes + int(share * self.growth_bytes)

    def share_of(self, peak_bytes: int) -> float:
        return (peak_bytes - self.base_bytes) / self.growth_bytes


@dataclass(frozen=True, kw_only=True)
class Spread:
    median: float
    low: float
    high: float

    @staticmethod
    def after_warmup(samples: Sequence[float]) -> "Spread":
        steady = samples[WARMUP_STEPS:]
        return Spread(median=statistics.median(steady), low=min(steady), high=max(steady))


@dataclass(frozen=True, kw_only=True)
class Run:
    """What one process did. Only a run in a session has statistics."""

    base_bytes: int
    peak_bytes: int
    step_seconds: list[float]
    losses: list[float]
    digests: dict[str, str]
    total_stats: dict[str, float] | None = None
    last_step_stats: dict[str, float] | None = None
    prediction: dict[str, float] | None = None  # The simulator's, for the last step's plan.
    left_out: bool = False  # Ended early for being far behind, and so without digests or totals.

    @property
    def memory(self) -> StockMemory:
        return StockMemory(
            base_bytes=self.base_bytes, growth_bytes=self.peak_bytes - self.base_bytes
        )

    @property
    def first_over_later(self) -> float:
        return self.step_seconds[0] / Spread.after_warmup(self.step_seconds).median

    def ratio_to(self, baseline: "Run") -> Spread:
        """Divide step by step: neighbours in time share their noise, and their batch."""
        is_whole = not (self.left_out or baseline.left_out)
        pairs = zip(self.step_seconds, baseline.step_seconds, strict=is_whole)
        return Spread.after_warmup([own / other for own, other in pairs])

    def differences_from(self, baseline: "Run") -> list[str]:
        if self.left_out:
            return [] if self.losses == baseline.losses[: len(self.losses)] else ["losses"]
        parts = [part for part, digest in baseline.digests.items() if self.digests[part] != digest]
        return parts if self.losses == baseline.losses else ["losses", *parts]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One case of one workload, beside the tuned stock run that it was timed against."""

    workload: str
    case: str
    stock: StockMemory
    budget_bytes: int | None
    peak_bytes: int
    share: float
    first_step_seconds: float
    ratio: Spread
    took_turns: bool  # False if the two did not fit in memory together, and ran one by one.
    differences: list[str]
    run: Run
    baseline: Run
    session_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RaceResult:
    """A case's step time over each of its rivals'."""

    workload: str
    case: str  # The race's name.
    ratios: dict[str, Spread]
    left_out: list[str]
    took_turns: bool

    @property
    def best_rival(self) -> str:
        return max(self.ratios, key=lambda rival: self.ratios[rival].median)


@dataclass(frozen=True, kw_only=True)
class ForecastResult:
    """What the simulator predicted, and what happened. Ratios are to a roomy run."""

    workload: str
    case: str  # The forecast's name.
    predicted_peak_bytes: int
    peak_bytes: int
    predicted_ratio: float
    ratio: Spread
    took_turns: bool

    @property
    def peak_error(self) -> float:
        return self.predicted_peak_bytes / self.peak_bytes - 1

    @property
    def ratio_error(self) -> float:
        return self.predicted_ratio / self.ratio.median - 1


@dataclass(frozen=True, kw_only=True)
class PlanningTime:
    """How long planning a synthetic trace took, and how its plan does in the simulator."""

    disk: str
    nominal_operators: int
    operators: int
    seconds: float
    fits: bool
    simulated_ratio: float


@dataclass(frozen=True, kw_only=True)
class PlanQuality:
    """A plan's simulated step beside a lower bound on any plan's."""

    seed: int
    operators: int
    disk: str
    memory_bytes: int
    roomy_seconds: float
    planned_seconds: float | None  # None if the plan does not fit.
    bound_seconds: float | None  # None if no plan can.
    is_proved: bool  # False if the solver ran out of time, so that the optimum may be higher.

    @property
    def beats_bound(self) -> bool:
        """If so, the simulator or the bound is wrong."""
        if self.planned_seconds is None:
            return False
        return self.bound_seconds is None or self.planned_seconds < self.bound_seconds * (1 - 1e-5)

    @property
    def gap(self) -> float | None:
        if self.planned_seconds is None or self.bound_seconds is None:
            return None
        return self.planned_seconds / self.bound_seconds - 1


@dataclass(frozen=True, kw_only=True)
class HookCost:
    """Microseconds an operator."""

    stock: Spread
    session: Spread
    added: Spread


@dataclass(frozen=True, kw_only=True)
class CopyCounts:
    """A step's copies between the emulated device and the host, without and with `group_swap`."""

    single: int
    grouped: int
    single_bytes: int
    grouped_bytes: int
    identical: bool

    @property
    def reduction(self) -> float:
        return self.single / self.grouped


@dataclass(frozen=True, kw_only=True)
class Failure:
    workload: str
    case: str
    error: str


Result = (
    Row | RaceResult | ForecastResult | PlanningTime | PlanQuality | HookCost | CopyCounts | Failure
)

_Kind = TypeVar("_Kind")


def only(kind: type[_Kind], results: Sequence[Result]) -> list[_Kind]:
    return [result for result in results if isinstance(result, kind)]
