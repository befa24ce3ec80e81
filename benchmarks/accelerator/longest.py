"""Find the longest single sequence that each way can train on the emulated 24 GB card.

Prints Markdown. The rivals get the whole card. ebbtide gets 22.5 GiB of it, and 96 GiB of the host.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks.cases import CASES, Case
from benchmarks.measure import Bench
from benchmarks.results import Spec
from benchmarks.text import section
from benchmarks.workloads import workloads

_WAYS = {
    "stock": "stock",
    "checkpoint": "gradient checkpointing",
    "chunked-loss": "that, and a chunked loss (other bits)",
    "22.5GiB": "ebbtide",
}
_STEP = 1024
_FIRST_TRY = 16 * _STEP
_PRECISION = 0.03

Lengths = Mapping[str, Mapping[str, int]]  # By job, and then by way.


def longest(fits: Callable[[int], bool]) -> int:
    """A multiple of 1,024 that fits, and is within 3% or 1,024 of one that does not."""
    enough, too_long = 0, _FIRST_TRY
    while fits(too_long):
        enough, too_long = too_long, 2 * too_long
    while too_long - enough > max(_STEP, _PRECISION * enough):
        middle = (enough + too_long) // 2 // _STEP * _STEP
        enough, too_long = (middle, too_long) if fits(middle) else (enough, middle)
    return enough


def trains(job: str, case: Case, length: int) -> bool:
    """For three steps: the optimizer's state is made in the first, and a plan used in the third."""
    assert not case.budget or isinstance(case.budget, str)
    spec = Spec(
        workload=job,
        on_device=True,
        warmup=0,
        steps=3,
        batch=1,
        length=length,
        technique=case.technique,
        budget=case.budget,
        options=case.options,
        profile="pcie4",
    )
    name = f"{case.name} at {length}"
    run = Bench(template=spec).alone({name: spec})[name]
    if failures := list(run.failures(None)):
        raise SystemExit(f"FAILED: {job}, {name}: {failures[0]}")
    return not run.out_of_memory


def draw(lengths: Lengths, output: Path) -> None:
    from benchmarks import plot  # matplotlib is needed only here.

    with plot.figure_in(output, height=1.9 * len(lengths)) as figure:
        rows = figure.subplots(len(lengths), sharex=True, squeeze=False)[:, 0]
        for axes, (job, by_way) in zip(rows, lengths.items(), strict=True):
            colours = [plot.BLUE if CASES[way].is_ours else plot.GREY for way in by_way]
            bars = axes.barh([_WAYS[way] for way in by_way], list(by_way.values()), color=colours)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.invert_yaxis()
            axes.margins(x=0.15)
            axes.set_title(job, loc="left")
        rows[-1].xaxis.set_major_formatter(lambda tokens, _: f"{tokens / 1000:.0f}k")
        rows[-1].set_xlabel("longest context on an EMULATED 24 GB card, tokens")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerator.longest", description=__doc__
    )
    jobs = workloads(on_device=True)
    parser.add_argument("--job", choices=jobs, nargs="+", default=["qwen3-0.6b", "llama-8b-lora"])
    parser.add_argument("--output", "-o", type=Path, metavar="FILE.svg", help="also plot them")
    arguments = parser.parse_args()
    lengths = {
        job: {way: longest(partial(trains, job, CASES[way])) for way in _WAYS}
        for job in arguments.job
    }
    rows = [[job, *(f"{each:,}" for each in by_way.values())] for job, by_way in lengths.items()]
    print(
        section("EMULATED pcie4: the longest context, in tokens.", ["job", *_WAYS.values()], rows)
    )
    if arguments.output:
        draw(lengths, arguments.output)


if __name__ == "__main__":
    main()
