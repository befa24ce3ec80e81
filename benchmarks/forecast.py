"""Hold `ebbtide plan` against real runs, find the smallest budget, and time `ebbtide report`.

Exits with 1 if a run fails or exceeds its budget. A missed prediction or time is only reported.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.heat import run_heat
from benchmarks.job import ROOT, Command, JobError
from benchmarks.long_trace import repeated
from benchmarks.progress import Progress
from benchmarks.results import Run
from benchmarks.text import mebibytes, section
from benchmarks.workloads import WORKLOADS
from ebbtide import planning
from ebbtide._trace.file import write_trace
from ebbtide._trace.forecast import Forecaster

_RECORDED_SHARE = 0.4
_PREDICTED_SHARES = (0.25, 0.55, 0.8)
_ROOMY = 1 << 40
_LENGTHS = (100_000, 1_000_000)
_SMALLEST_COLUMNS = ["workload", "largest operator", "unmovable", "named", "found", "excess"]
_EBBTIDE = (sys.executable, "-m", "ebbtide")


def _command(workload: str, budget: int, steps: int, *options: str) -> Command:
    arguments = (workload, f"--steps={steps}", f"--budget={budget}", "--no-digests", *options)
    return Command(label=mebibytes(budget), arguments=("-m", "benchmarks.worker", *arguments))


def _run(commands: list[Command], steps: int) -> list[Run]:
    outcomes = run_heat(commands, steps=steps, progress=Progress(verbose=False))
    runs = []
    for command in commands:
        if isinstance(outcome := outcomes[command], JobError):
            raise outcome
        runs.append(outcome)
    return runs


def _predictions(workload: str, steps: int, trace: Path) -> Iterator[list[str]]:
    memory = _run([_command(workload, _ROOMY, 2)], 2)[0].memory
    _run([_command(workload, memory.budget_for(_RECORDED_SHARE), 4, f"--trace={trace}")], 4)

    def plan(*budgets: int) -> Any:
        options = [f"--budget={budget}" for budget in budgets]
        return json.loads(subprocess.check_output([*_EBBTIDE, "plan", trace, "--json", *options]))

    smallest = plan(_ROOMY)["smallest_budget_bytes"]
    budgets = [budget for budget in map(memory.budget_for, _PREDICTED_SHARES) if budget > smallest]
    rows = plan(smallest, *budgets)["predictions"]
    commands = [_command(workload, budget, steps) for budget in (smallest, *budgets, _ROOMY)]
    *runs, roomy = _run(commands, steps)
    for row, run in zip(rows, runs, strict=True):
        if run.peak_bytes > row["budget_bytes"]:
            raise JobError(f"{workload} went over its budget of {mebibytes(row['budget_bytes'])}")
        ratio = run.ratio_to(roomy)
        yield [
            workload,
            mebibytes(row["budget_bytes"]) + " (smallest)" * (row["budget_bytes"] == smallest),
            f"{row['peak_bytes'] / run.peak_bytes - 1:+.1%}",
            f"{row['slowdown']:.2f}",
            f"{ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f})",
            f"{row['slowdown'] / ratio.median - 1:+.1%}",
        ]


def _trains_in(workload: str, budget: int) -> bool:
    """False if the budget is refused, or is less than the imports take before the session."""
    try:
        run = _run([_command(workload, budget, 2)], 2)[0]
    except JobError as error:
        if "BudgetError" in str(error):
            return False
        raise
    if run.base_bytes <= budget < run.peak_bytes:
        raise JobError(f"{workload} went over its budget of {mebibytes(budget)}")
    return run.peak_bytes <= budget


def _smallest_budget(workload: str, trace: Path) -> list[str]:
    """Bisects between what no budget can go under and the one that `ebbtide plan` names."""
    saved = planning.load_trace(trace)
    assert saved.run is not None
    forecaster = Forecaster(saved)
    parts = forecaster.largest_operator(), saved.run.overhead_bytes
    refused = floor = sum(parts)
    named = enough = forecaster.smallest_budget(saved.limits)
    while enough - refused > floor // 50:
        middle = (refused + enough) // 2
        refused, enough = (refused, middle) if _trains_in(workload, middle) else (middle, enough)
    return [workload, *map(mebibytes, (*parts, named, enough)), f"{enough / floor - 1:+.1%}"]


def _report_times(trace: Path) -> Iterator[list[str]]:
    saved, long = planning.load_trace(trace), trace.with_name("long.json")
    for length in _LENGTHS:
        write_trace(long, repeated(saved, length))
        start = time.perf_counter()
        subprocess.run([*_EBBTIDE, "report", long], check=True, capture_output=True)
        seconds = time.perf_counter() - start
        sizes = (mebibytes(file.stat().st_size) for file in (long, long.with_suffix(".html")))
        yield [f"{length:,}", *sizes, f"{seconds:.1f} s"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forecast", description=__doc__)
    parser.add_argument("--workload", nargs="*", choices=WORKLOADS, default=["llama", "vit"])
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--report", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    (traces := ROOT / "build" / "benchmarks").mkdir(parents=True, exist_ok=True)
    status = 0
    columns = ["workload", "budget", "peak's error", "predicted", "measured", "time's error"]
    for name in arguments.workload:
        try:
            trace = traces / f"{name}.trace.json"
            rows = list(_predictions(name, arguments.steps, trace))
            title = "Step times are over a roomy run's. The targets are 3% and 10%."
            print(section(title, columns, rows), flush=True)
            title = "The smallest budget, over the sum of the first two sizes. The target is 10%."
            print(section(title, _SMALLEST_COLUMNS, [_smallest_budget(name, trace)]), flush=True)
        except JobError as error:
            print(f"{name}: {error}")
            status = 1
    if arguments.report:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "llama.json")
            _run([_command("llama", 1500 << 20, 3, f"--trace={trace}")], 3)
            title = "The whole of `ebbtide report`. The target is 5 s for 100,000 operators."
            print(
                section(title, ["operators", "trace", "page", "time"], list(_report_times(trace)))
            )
    return status


if __name__ == "__main__":
    sys.exit(main())
