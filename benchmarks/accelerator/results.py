"""What the measuring processes hand over: a line of JSON for each result, as it comes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TypeVar


@dataclass(frozen=True, kw_only=True)
class Run:
    """One job, trained one way."""

    card: str
    job: str
    way: str
    budget: int | None = None
    no_room: str | None = None  # The error, if it ran out of memory. Nothing below is then set.
    needed: int = 0  # The budget that ebbtide's refusal named.
    peak: int = 0  # Reserved by the allocator, from before the model is built.
    allocated: int = 0
    warmup_seconds: list[float] = field(default_factory=list)
    timed_seconds: list[float] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)  # Their bits.
    # Means over the timed steps.
    swapped: float = 0
    recomputed: float = 0
    rescues: float = 0

    @property
    def seconds(self) -> float:
        return fmean(self.timed_seconds)


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One of the card's speeds."""

    card: str
    name: str
    seconds: float | None
    error: str | None = None


Result = TypeVar("Result", Run, Timing)


def append(path: Path, result: Run | Timing) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(result)) + "\n")


def load(path: Path, kind: type[Result]) -> list[Result]:
    """Empty if the process ended before its first result."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [kind(**json.loads(line)) for line in lines]
