"""A workload's rows as Markdown tables."""

import statistics
from collections.abc import Sequence

from benchmarks.results import Row, Run
from benchmarks.text import duration, mebibytes, section

_COUNTERS = {
    "swapped out": ("swapped_out_bytes", mebibytes),
    "written to disk": ("written_bytes", mebibytes),
    "recomputed": ("recomputed_bytes", mebibytes),
    "sliced": ("sliced_bytes", mebibytes),
    "replays": ("replay_seconds", duration),
    "stalls": ("stall_seconds", duration),
    "demand loads": ("demand_loads", "{:.1f}".format),
    "rescues": ("rescues", "{:.1f}".format),
    "plans built": ("plans_built", "{:.1f}".format),
}


def describe(rows: Sequence[Row]) -> str:
    spec = rows[0].run.spec
    machine = next((row.run.machine for row in rows if row.run.machine), "no result")
    sections = [
        section(
            f"{machine}: {spec.workload}, {spec.steps} timed steps after {spec.warmup}",
            ["case", "budget", "peak", "share", "first step", "mean step", "identical"],
            [_memory_and_bits(row) for row in rows],
        ),
        section(
            "Each step's time over that of the same step in another run.",
            ["case", "over", "median", "quartiles", "range", "of means", "added", "in turns"],
            [_ratios(row, name, other) for row in rows for name, other in row.versus.items()],
        ),
        section(
            "What ebbtide did in a mean step.",
            ["case", *_COUNTERS, *["most on the host"] * spec.on_device],
            [_activity(row) for row in rows if row.run.totals],
        ),
        *dict.fromkeys(
            f"This version is {row.run.package}, and {name} is {other.package}."
            for row in rows
            for name, other in row.versus.items()
            if other.spec.python and other.package
        ),
    ]
    return "\n\n".join(filter(None, sections))


def _memory_and_bits(row: Row) -> list[str]:
    run = row.run
    budget = run.budget_bytes or run.spec.budget or ""
    cells = [row.case, budget if isinstance(budget, str) else mebibytes(budget)]
    if run.needed_bytes:
        return [*cells, f"refused; needs {mebibytes(run.needed_bytes)}"]
    if run.error:
        return [*cells, "out of memory" if run.out_of_memory else "failed"]
    return [
        *cells,
        mebibytes(row.peak_bytes),
        "" if row.share is None else f"{row.share:.2f}",
        duration(run.seconds[0]),
        duration(run.mean_seconds),
        {True: "yes", False: "no", None: ""}[row.identical],
    ]


def _activity(row: Row) -> list[str]:
    run = row.run
    cells = [row.case, *(show(run.a_step(name)) for name, show in _COUNTERS.values())]
    if run.spec.on_device:
        cells.append(mebibytes(max(totals["host_bytes"] for totals in run.totals)))
    return cells


def _ratios(row: Row, name: str, other: Run) -> list[str]:
    ratios = row.run.ratios_to(other)
    # One sample has no quartiles, and two copies of it have the right ones.
    low, _, high = statistics.quantiles(
        ratios * 2 if len(ratios) == 1 else ratios, method="inclusive"
    )
    added = [own - its for own, its in zip(row.run.timed_seconds, other.timed_seconds, strict=True)]
    return [
        row.case,
        name.removeprefix("tuned-") if other.spec.on_device else name,
        f"{statistics.median(ratios):.3f}",
        f"{low:.3f} to {high:.3f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        f"{row.run.mean_seconds / other.mean_seconds:.3f}",
        duration(statistics.median(added)),
        "yes" if row.took_turns else "no",
    ]
