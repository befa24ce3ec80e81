"""Progress on standard error, which leaves standard output to the results."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.job import Turn
from benchmarks.text import counter, mebibytes


@dataclass(frozen=True, kw_only=True)
class Progress:
    verbose: bool = False

    def begin(self, subject: str, labels: Sequence[str]) -> None:
        print(f"{subject}: {' and '.join(labels)}", file=sys.stderr)

    def step(self, number: int, labels: Sequence[str], turns: Sequence[Turn]) -> None:
        if not self.verbose:
            return
        parts = [
            f"{label} {turn.seconds:.3f} s, peak {mebibytes(turn.report['peak_bytes'])}"
            for label, turn in zip(labels, turns, strict=True)
        ]
        if len(turns) == 2:
            parts.append(f"{turns[1].seconds / turns[0].seconds:.3f}x")
        print(f"  step {number}: {' | '.join(parts)}", file=sys.stderr)
        if stats := turns[-1].report["stats"]:
            values = (f"{name} {counter(name, value)}" for name, value in stats.items())
            print(f"    {', '.join(values)}", file=sys.stderr)
