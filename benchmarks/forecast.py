"""Hold the predictions of `ebbtide plan` against real runs at other budgets.

Exits with 1 if a run fails, exceeds its budget or changes a bit.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.measure import Bench
from benchmarks.results import Run, Spec
from benchmarks.text import mebibytes, section
from benchmarks.workloads import workloads

_RECORDED_SHARE = 0.4
_PREDICTED_SHARES = (0.25, 0.55, 0.8)
_ROOMY_SHARE = 1.5
_COLUMNS = ["budget", "peak's error", "predicted", "measured", "time's error"]


def forecast(template: Spec, trace: Path) -> Iterator[list[str]]:
    """A row for the smallest budget that `ebbtide plan` names, and for each larger share."""
    bench = Bench(template=template)
    stock = _checked(bench.alone({"stock": template}), None)["stock"]
    recorded = replace(template, budget=stock.budget_for(_RECORDED_SHARE), trace=str(trace))
    _checked(bench.alone({"recorded": recorded}), stock)

    roomy = stock.budget_for(_ROOMY_SHARE)
    smallest = _plan(trace, roomy)["smallest_budget_bytes"]
    larger = [budget for budget in map(stock.budget_for, _PREDICTED_SHARES) if budget > smallest]
    budgets = [smallest, *larger]
    specs = {f"{budget:,} bytes": replace(template, budget=budget) for budget in budgets}
    specs["roomy"] = replace(template, budget=roomy)
    *runs, baseline = _checked(bench.run(specs, in_turns=True), stock).values()

    for prediction, run in zip(_plan(trace, *budgets)["predictions"], runs, strict=True):
        ratios = run.ratios_to(baseline)
        median = statistics.median(ratios)
        yield [
            mebibytes(prediction["budget_bytes"]),
            f"{prediction['peak_bytes'] / run.peak_bytes - 1:+.1%}",
            f"{prediction['slowdown']:.2f}",
            f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{prediction['slowdown'] / median - 1:+.1%}",
        ]


def _plan(trace: Path, *budgets: int) -> Any:
    command = [sys.executable, "-m", "ebbtide", "plan", str(trace), "--json"]
    return json.loads(subprocess.check_output(command + [f"--budget={each}" for each in budgets]))


def _checked(runs: Mapping[str, Run], stock: Run | None) -> Mapping[str, Run]:
    for name, run in runs.items():
        for failure in run.failures(stock):
            sys.exit(f"FAILED: {run.spec.workload}, {name}: {failure}")
    return runs


def main() -> None:
    table = workloads(on_device=False)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forecast", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=table, default=["llama", "vit"])
    for name in parser.parse_args().workload:
        template = Spec(workload=name, warmup=table[name].warmup, steps=table[name].steps)
        with tempfile.TemporaryDirectory() as folder:
            rows = list(forecast(template, Path(folder, "trace.json")))
        print(section(f"{name}: step times are over a roomy run's.", _COLUMNS, rows), flush=True)


if __name__ == "__main__":
    main()
