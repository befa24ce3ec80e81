"""Measure ebbtide's memory and step time beside stock PyTorch and its peers.

Exits with 1 if ebbtide fails, exceeds a budget, moves bytes needlessly or changes a result,
or if a plan beats its lower bound. A missed target for a time or a prediction is only reported.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.cases import Case, Entry, Forecast, Race, cases_of
from benchmarks.copies import GROUP_SWAP, count_copies
from benchmarks.hook import HOOK, measure_hook
from benchmarks.job import ROOT
from benchmarks.machine import describe_machine
from benchmarks.measure import Bench
from benchmarks.planner import PLAN_QUALITY, PLANNING_TIME, measure_planner
from benchmarks.progress import Progress
from benchmarks.report import Summary
from benchmarks.results import WARMUP_STEPS, Result
from benchmarks.run_cache import RunCache
from benchmarks.suite import ENTRIES, GROUPS, QUARTER, defaults_for, entries_named, is_default
from benchmarks.targets import judge
from benchmarks.workloads import WORKLOADS

_WITHOUT_MODEL = (HOOK, GROUP_SWAP, PLANNING_TIME, PLAN_QUALITY)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    progress = Progress(verbose=arguments.verbose)

    results: list[Result] = []
    known: dict[str, Entry] = {}
    for name, entries in select(arguments.workload, arguments.case).items():
        entries = [_adjust(entry, arguments) for entry in entries]
        known |= {part.name: part for entry in entries for part in (entry, *cases_of(entry))}
        bench = Bench(
            workload=WORKLOADS[name],
            steps=arguments.steps,
            memory_limit_bytes=int(arguments.memory_limit * 2**30),
            progress=progress,
            cache=RunCache(ROOT / "build" / "benchmarks"),
            reuse_stock=arguments.reuse_stock,
            share_baseline=not arguments.apart,
        )
        results += bench.measure(entries)
    for name in dict.fromkeys(arguments.case or (() if arguments.workload else _WITHOUT_MODEL)):
        if name == HOOK:
            results.append(measure_hook(progress))
        elif name == GROUP_SWAP:
            results.append(count_copies(progress))
        elif name in _WITHOUT_MODEL:
            results += measure_planner(name, progress)

    verdicts = judge(results, known)
    summary = Summary(
        machine=describe_machine(), steps=arguments.steps, results=results, verdicts=verdicts
    )
    print(summary)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(summary.to_json())
    return 0 if all(verdict.met or verdict.is_advisory for verdict in verdicts) else 1


def select(workloads: Sequence[str] | None, cases: Sequence[str] | None) -> dict[str, list[Entry]]:
    """Given both, every pair. Given one, the pairs of the default set that it has a part in."""
    named = entries_named([name for name in cases or () if name not in _WITHOUT_MODEL])
    selection = {}
    for name in workloads or [name for name in WORKLOADS if WORKLOADS[name].by_default]:
        workload = WORKLOADS[name]
        entries = [entry for entry in named if workloads or is_default(entry, workload)]
        if entries := entries if cases else defaults_for(workload):
            selection[name] = entries
    return selection


def _adjust(entry: Entry, arguments: argparse.Namespace) -> Entry:
    def adjust(case: Case) -> Case:
        if case == QUARTER and arguments.share not in (None, case.share):
            # The time targets were set for a quarter, and say nothing about another share.
            case = Case(name=f"share {arguments.share:g}", share=arguments.share)
        if not case.has_session:
            return case
        return replace(case, session_options={**case.session_options, **dict(arguments.option)})

    if isinstance(entry, Race):
        return replace(
            entry, subject=adjust(entry.subject), rivals=tuple(map(adjust, entry.rivals))
        )
    if isinstance(entry, Forecast):
        return replace(entry, subject=adjust(entry.subject), roomy=adjust(entry.roomy))
    return adjust(entry)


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
    add(
        "--case",
        action="extend",
        nargs="+",
        choices=[*ENTRIES, *GROUPS, *_WITHOUT_MODEL],
        metavar="CASE",
        help="only these cases: %(choices)s. After disk, swap-only and sweep comes a cap in GB/s",
    )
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
        help="jobs take turns only if they fit in this together (default: 16)",
    )
    add("--apart", action="store_true", help="give each case a tuned stock run of its own")
    add("--reuse-stock", action="store_true", help="take stock's and peers' peaks from before")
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
