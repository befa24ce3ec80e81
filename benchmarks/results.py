"""Measured figures, and the arithmetic that makes them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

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

    @property
    def memory(self) -> StockMemory:
        return StockMemory(
            base_bytes=self.base_bytes, growth_bytes=self.peak_bytes - self.base_bytes
        )

    def ratio_to(self, baseline: "Run") -> Spread:
        """Divide step by step: neighbours in time share their noise, and their batch."""
        pairs = zip(self.step_seconds, baseline.step_seconds, strict=True)
        return Spread.after_warmup([own / other for own, other in pairs])

    def differences_from(self, baseline: "Run") -> list[str]:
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


@dataclass(frozen=True, kw_only=True)
class HookCost:
    """Microseconds an operator."""

    stock: Spread
    session: Spread
    added: Spread


@dataclass(frozen=True, kw_only=True)
class Failure:
    workload: str
    case: str
    error: str
