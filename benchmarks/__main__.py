"""Measure ebbtide's memory and step time beside stock PyTorch and its peers.

Exits with 1 if ebbtide fails, exceeds a budget, moves bytes needlessly or changes a result.
A missed timing target is only reported.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES, QUARTER, Case
from benchmarks.hook import HOOK, measure_hook
from benchmarks.job import ROOT
from benchmarks.machine import describe_machine
from benchmarks.measure import Bench
from benchmarks.progress import Progress
from benchmarks.report import Summary
from benchmarks.results import WARMUP_STEPS, Failure, HookCost, Row
from benchmarks.stock_cache import StockCache
from benchmarks.targets import judge
from benchmarks.workloads import WORKLOADS


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    workloads = arguments.workload or [name for name in WORKLOADS if WORKLOADS[name].by_default]
    case_names = arguments.case or ([*CASES] if arguments.workload else [*CASES, HOOK])
    selected = (_adjust(CASES[name], arguments) for name in case_names if name != HOOK)
    cases = {case.name: case for case in selected}
    progress = Progress(verbose=arguments.verbose)

    results: list[Row | HookCost | Failure] = []
    for name in workloads:
        bench = Bench(
            workload=WORKLOADS[name],
            steps=arguments.steps,
            memory_limit_bytes=int(arguments.memory_limit * 2**30),
            progress=progress,
            cache=StockCache(ROOT / "build" / "benchmarks"),
            reuse_stock=arguments.reuse_stock,
        )
        results += bench.measure(list(cases.values()))
    if HOOK in case_names:
        results.append(measure_hook(progress))

    verdicts = judge(results, cases)
    summary = Summary(
        machine=describe_machine(), steps=arguments.steps, results=results, verdicts=verdicts
    )
    print(summary)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(summary.to_json())
    return 0 if all(verdict.met or verdict.is_timing for verdict in verdicts) else 1


def _adjust(case: Case, arguments: argparse.Namespace) -> Case:
    if case == QUARTER and arguments.share not in (None, case.share):
        # The time targets were set for a quarter, and say nothing about another share.
        case = Case(name=f"share {arguments.share:g}", share=arguments.share)
    if case.share is None:
        return case
    return replace(case, session_options={**case.session_options, **dict(arguments.option)})


def _session_option(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--workload", action="extend", nargs="+", choices=WORKLOADS, help="only these workloads")
    add("--case", action="extend", nargs="+", choices=[*CASES, HOOK], help="only these cases")
    add("--steps", type=int, default=7, help=f"with {WARMUP_STEPS} of warm-up (default: 7)")
    add("--share", type=float, help="run the quarter case at this share instead")
    add(
        "--option",
        action="append",
        type=_session_option,
        default=[],
        metavar="NAME=VALUE",
        help="an option for the workloads' sessions; the value is JSON or text",
    )
    add(
        "--memory-limit",
        type=float,
        default=16,
        metavar="GIB",
        help="two jobs take turns only if they fit in this together (default: 16)",
    )
    add("--reuse-stock", action="store_true", help="take stock's memory from an earlier run")
    add("--verbose", "-v", action="store_true", help="print each step's time and statistics")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    arguments = parser.parse_args(argv)
    if arguments.steps <= WARMUP_STEPS:
        parser.error(f"--steps must be more than the {WARMUP_STEPS} warm-up steps")
    if arguments.share is not None and not 0 < arguments.share < math.inf:
        parser.error("--share must be a positive number")
    return arguments


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
