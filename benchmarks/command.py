"""Measure ebbtide's memory and step time beside stock PyTorch and its rivals.

Prints Markdown. Exits with 1 if a run fails, or if ebbtide exceeds a budget, changes a bit, or
moves bytes in a roomy budget. On an accelerator, running out of memory is only reported.
"""

import argparse
import json
import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.cases import CASES, GROUPS, Case, Share
from benchmarks.measure import Bench
from benchmarks.report import describe
from benchmarks.results import Spec, append_row
from benchmarks.workloads import Workload, workloads

_PROFILES = ("h100", "pcie4")
_FURTHER_WAYS = ("auto", "save-on-cpu")


def main(*, on_device: bool) -> NoReturn:
    try:
        failures = run(parse(sys.argv[1:], on_device=on_device))
    except KeyboardInterrupt:
        sys.exit(130)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    sys.exit(1 if failures else 0)


def run(arguments: argparse.Namespace) -> list[str]:
    """Print each workload's tables as it ends, and return the failures."""
    if not (selection := select(arguments)):
        return ["nothing to run: name a workload, and with --against a case that uses ebbtide"]
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text("")
    if arguments.traces:
        arguments.traces.mkdir(parents=True, exist_ok=True)
    failures = []
    for profile in (arguments.profile or _PROFILES) if arguments.emulated else [None]:
        for workload, cases in selection:
            rows = []
            for row in _bench(workload, profile, arguments).measure(cases):
                rows.append(row)
                if arguments.json:
                    append_row(arguments.json, row)
            where = " on ".join(filter(None, [workload.name, profile]))
            print(
                describe(rows) if rows else f"{where}: no case has a budget", end="\n\n", flush=True
            )
            failures += [f"{where}, {failure}" for row in rows for failure in row.failures]
    return list(dict.fromkeys(failures))


def select(arguments: argparse.Namespace) -> list[tuple[Workload, list[Case]]]:
    """Given workloads and cases, every pair. Given only cases, the workloads that have them."""
    table = workloads(on_device=arguments.on_device)
    named = [name for each in arguments.case for name in GROUPS.get(each, [each])]
    shares = [Case(name=f"share-{share:g}", budget=Share(share)) for share in arguments.share]
    selection = []
    for name in dict.fromkeys(arguments.workload or [n for n in table if table[n].by_default]):
        workload = table[name]
        names = [each for each in named if arguments.workload or each in workload.cases]
        if not (named or shares):
            names = list(workload.cases)
        names += _FURTHER_WAYS if arguments.all_ways else ()
        cases = [CASES[each] for each in dict.fromkeys(names)]
        cases += shares if workload.compares_bits else []  # A share needs a stock run.
        if cases := [case for case in cases if case.is_ours or not arguments.against]:
            selection.append((workload, cases))
    return selection


def parse(argv: Sequence[str], *, on_device: bool) -> argparse.Namespace:
    program = "python -m benchmarks" + ".accelerator" * on_device
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.set_defaults(on_device=on_device, emulated=False, profile=[], all_ways=False)
    add = parser.add_argument
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add("--workload", "--job", choices=workloads(on_device=on_device), **several)
    add("--case", choices=[*CASES, *GROUPS], metavar="CASE", help="%(choices)s", **several)
    add("--share", type=float, help="a case with this share of stock's growth", **several)
    add(
        "--option",
        type=_session_option,
        metavar="NAME=VALUE",
        help="for every session; the value is JSON or text",
        **several,
    )
    add(
        "--against",
        type=_interpreter,
        metavar="PYTHON",
        help="time ebbtide's cases in turns with the version that this interpreter imports",
    )
    add("--warmup", type=int, help="how many steps come before the timed ones")
    add("--steps", type=int, help="how many to time")
    add("--batch", type=int, help="in place of the workload's own")
    add("--half-batch", action="store_true", help="halve the workload's own, to save time")
    if on_device:
        add("--emulated", action="store_true", help="on the emulator, with no GPU")
        add("--profile", choices=_PROFILES, help="the emulated card; default: both", **several)
        add("--all-ways", action="store_true", help=f"add the cases {' and '.join(_FURTHER_WAYS)}")
    add(
        "--memory-limit",
        type=float,
        default=16,
        metavar="GIB",
        help="runs on the CPU take turns only if they fit in this together (default: 16)",
    )
    add("--json", type=Path, metavar="FILE", help="also write each row here, as a line of JSON")
    add("--traces", type=Path, metavar="FOLDER", help="save each session's last step here")
    add("--verbose", "-v", action="store_true", help="print each run's steps and command")
    arguments = parser.parse_args(argv)
    if arguments.profile and not arguments.emulated:
        parser.error("--profile needs --emulated")
    sizes = [arguments.steps, arguments.batch, arguments.memory_limit, *arguments.share]
    if not all(size is None or 0 < size < math.inf for size in sizes):
        parser.error("--steps, --batch, --memory-limit and --share must be positive numbers")
    if arguments.warmup is not None and arguments.warmup < 0:
        parser.error("--warmup must be at least 0")
    return arguments


def _bench(workload: Workload, profile: str | None, arguments: argparse.Namespace) -> Bench:
    template = Spec(
        workload=workload.name,
        on_device=workload.on_device,
        warmup=workload.warmup if arguments.warmup is None else arguments.warmup,
        steps=arguments.steps or workload.steps,
        batch=arguments.batch,
        half_batch=arguments.half_batch,
        profile=profile,
    )
    return Bench(
        template=template,
        options=dict(arguments.option),
        against=arguments.against,
        traces=arguments.traces,
        memory_limit_bytes=int(arguments.memory_limit * 2**30),
        verbose=arguments.verbose,
    )


def _session_option(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _interpreter(text: str) -> str:
    if (path := shutil.which(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return os.path.abspath(path)  # Following its link would leave its virtual environment.
