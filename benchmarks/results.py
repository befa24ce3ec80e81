"""What a worker is asked to do, what it measured, and the verdicts on that."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.text import mebibytes


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that defines one run."""

    workload: str
    on_device: bool = False
    warmup: int
    steps: int  # The timed ones, which follow the warm-up.
    batch: int | None = None  # In place of the workload's own.
    length: int | None = None  # Likewise, in tokens.
    half_batch: bool = False
    technique: str | None = None
    budget: int | str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    trace: str | None = None  # A file for the last step.

    # How its process is started.
    python: str | None = None  # In place of this interpreter.
    tuned_malloc: bool = False
    profile: str | None = None  # The card to emulate.
    capacity: int | None = None  # In place of that card's own.
    link_bandwidth: float | None = None  # Likewise.

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True, kw_only=True)
class Run:
    """What one process did. After an error, nothing below `needed_bytes` is set."""

    spec: Spec
    machine: str = ""
    error: str | None = None
    out_of_memory: bool = False  # The error is a full card, or a budget that ebbtide refused.
    needed_bytes: int = 0  # The budget that the refusal named.

    base_bytes: int = 0  # Resident after imports. On a device it is 0.
    model_bytes: int = 0  # On a device, before the first step.
    peak_bytes: int = 0
    seconds: Sequence[float] = ()
    digests: Mapping[str, str] = field(default_factory=dict)
    # In a session: its budget, its counters before the first step and after each, and the folder
    # from which ebbtide was imported.
    budget_bytes: int | None = None
    totals: Sequence[Mapping[str, float]] = ()
    package: str | None = None

    @property
    def timed_seconds(self) -> Sequence[float]:
        return self.seconds[self.spec.warmup :]

    @property
    def mean_seconds(self) -> float:
        return statistics.fmean(self.timed_seconds)

    def ratios_to(self, other: "Run") -> list[float]:
        """Divide step by step: neighbours in time share their noise, and their batch."""
        return [a / b for a, b in zip(self.timed_seconds, other.timed_seconds, strict=True)]

    def a_step(self, counter: str) -> float:
        """The mean over the timed steps."""
        first, last = self.totals[self.spec.warmup], self.totals[-1]
        # Another version of ebbtide may lack it.
        return (last.get(counter, 0) - first.get(counter, 0)) / self.spec.steps

    def budget_for(self, share: float) -> int:
        return self.base_bytes + int(share * (self.peak_bytes - self.base_bytes))

    def share_of(self, peak_bytes: int) -> float:
        return (peak_bytes - self.base_bytes) / (self.peak_bytes - self.base_bytes)

    def differences_from(self, other: "Run") -> list[str]:
        return [part for part, digest in other.digests.items() if self.digests[part] != digest]

    def failures(self, reference: "Run | None") -> Iterator[str]:
        """Running out of memory on a device is a result, and no failure."""
        if self.error is not None:
            if not (self.out_of_memory and self.spec.on_device):
                yield self.error
            return
        if self.budget_bytes is not None and self.peak_bytes > self.budget_bytes:
            excess = mebibytes(self.peak_bytes - self.budget_bytes)
            yield f"went {excess} over its budget of {mebibytes(self.budget_bytes)}"
        if reference is not None and (parts := self.differences_from(reference)):
            yield f"changed the bits of: {', '.join(parts)}"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One case of one workload, with the runs that it was timed against."""

    case: str
    run: Run
    versus: Mapping[str, Run] = field(default_factory=dict)
    took_turns: bool = False
    peak_bytes: int  # Under plain malloc.
    share: float | None = None
    identical: bool | None = None  # To stock, or to checkpointing where stock does not fit.
    failures: Sequence[str] = ()


def append_row(path: Path, row: Row) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(row)) + "\n")


def load_rows(path: Path) -> Iterator[Row]:
    def run_from(fields: Mapping[str, Any]) -> Run:
        return Run(**{**fields, "spec": Spec(**fields["spec"])})

    for fields in map(json.loads, path.read_text().splitlines()):
        versus = {name: run_from(each) for name, each in fields["versus"].items()}
        yield Row(**{**fields, "run": run_from(fields["run"]), "versus": versus})
