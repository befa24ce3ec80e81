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
        print(f"{subject}: {', '.join(labels)}", file=sys.stderr)

    def note(self, text: str) -> None:
        print(f"  {text}", file=sys.stderr)

    def step(self, number: int, labels: Sequence[str], turns: Sequence[Turn]) -> None:
        if not self.verbose:
            return
        print(f"  step {number}:", file=sys.stderr)
        for label, turn in zip(labels, turns, strict=True):
            ratio = "" if turn is turns[0] else f" ({turn.seconds / turns[0].seconds:.3f}x)"
            peak = mebibytes(turn.report["peak_bytes"])
            print(f"    {label} {turn.seconds:.3f} s{ratio}, peak {peak}", file=sys.stderr)
            if stats := turn.report["stats"]:
                values = (f"{name} {counter(name, value)}" for name, value in stats.items())
                print(f"      {', '.join(values)}", file=sys.stderr)
