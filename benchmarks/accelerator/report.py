"""Results as Markdown. As a command, sets those of `make gpu-check` beside the emulator's."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.accelerator.jobs import Way
from benchmarks.accelerator.results import Run, Timing, load
from benchmarks.text import section

GiB = 1 << 30
MAX_HIDDEN_RATIO = 1.02
MIN_SPEEDUP = 1.15


def reference(runs: Sequence[Run]) -> Run | None:
    """The run of a job that the others are compared with: stock's, unless that did not fit."""
    ways = (Way.STOCK, Way.CHECKPOINTING)
    return next((run for run in runs if run.way in ways and run.no_room is None), None)


def broken_promises(runs: Sequence[Run]) -> Iterator[str]:
    for job in _by_job(runs):
        expected = reference(job)
        for run in job:
            if run.budget is None or run.no_room is not None:
                continue
            where = f"{run.card}: {run.job}: {run.way}"
            if run.peak > run.budget:
                yield f"{where}: reserved {run.peak} bytes in a budget of {run.budget}"
            if expected is not None and run.losses != expected.losses:
                yield f"{where}: the losses differ from those of {expected.way}"


def jobs_report(runs: Sequence[Run], emulated: Sequence[Run] = ()) -> str:
    """A table for each job. `emulated` adds the same runs' emulated figures."""
    return "\n\n".join(_job_report(job, emulated) for job in _by_job(runs))


def speeds_report(timings: Sequence[Timing], emulated: Sequence[Timing]) -> str:
    twins = {timing.name: timing.seconds for timing in emulated}
    rows = []
    for timing in timings:
        real, twin = timing.seconds, twins.get(timing.name)
        ratio = f"{twin / real:.2f}" if real and twin else ""
        rows.append([timing.name, timing.error or _duration(real), _duration(twin), ratio])
    header = ["what", "here", "emulated", "emulated over here"]
    return section(f"{timings[0].card}: speeds", header, rows) if timings else ""


def _by_job(runs: Sequence[Run]) -> list[list[Run]]:
    return [list(job) for _, job in itertools.groupby(runs, lambda run: (run.card, run.job))]


def _job_report(runs: Sequence[Run], emulated: Sequence[Run]) -> str:
    base = reference(runs)
    name = base.way if base else Way.STOCK
    header = ["way", "peak, GiB", "step, ms", f"over {name}", f"{name}'s losses", "first step, ms"]
    header += ["swapped, GiB", "recomputed, GiB", "rescues"]
    rows = [_row(run, base) for run in runs]
    if emulated:
        twins = {run.way: _row(run, None)[1:3] for run in emulated if run.job == runs[0].job}
        header[3:3] = ["emulated peak", "emulated step"]
        for row in rows:
            row[3:3] = twins.get(row[0], ["", ""])
    table = section(f"{runs[0].card}: {runs[0].job}", header, rows)
    return "\n\n".join([table, *_remarks(runs)])


def _row(run: Run, base: Run | None) -> list[str]:
    if run.no_room is not None:
        if run.budget is None:
            return [run.way, "out of memory", ""]
        needed = f", needs {run.needed / GiB:.1f}" if run.needed else ""
        return [run.way, f"{run.budget / GiB:.1f} refused{needed}", ""]
    first = [*run.warmup_seconds, *run.timed_seconds][0]
    row = [run.way, f"{run.peak / GiB:.1f}", f"{run.seconds * 1e3:.0f}"]
    row.append(f"{run.seconds / base.seconds:.3f}" if base else "")
    row.append("" if base is None or base is run else "yes" if run.losses == base.losses else "no")
    row.append(f"{first * 1e3:.0f}")
    if run.budget is not None:
        row += [f"{run.swapped / GiB:.1f}", f"{run.recomputed / GiB:.1f}", f"{run.rescues:.1f}"]
    return row


def _remarks(runs: Sequence[Run]) -> Iterator[str]:
    def verdict(target: float, met: bool) -> str:
        return f"The target of {target} is {'met' if met else 'missed'}."

    fitted = {run.way: run for run in runs if run.no_room is None}
    stock, checkpointing = fitted.get(Way.STOCK), fitted.get(Way.CHECKPOINTING)
    if checkpointing and (run := fitted.get(Way.AT_CHECKPOINTING)):
        ratio = checkpointing.seconds / run.seconds
        met = verdict(MIN_SPEEDUP, ratio >= MIN_SPEEDUP)
        yield f"At checkpointing's peak, ebbtide has {ratio:.2f} times its speed. {met}"
    if stock and (run := fitted.get(Way.HIDDEN_SWAPS)):
        ratio = run.seconds / stock.seconds
        met = verdict(MAX_HIDDEN_RATIO, ratio <= MAX_HIDDEN_RATIO)
        yield f"Swaps that the link can hide take {ratio:.3f} times stock's time. {met}"
    if stock and checkpointing and stock.losses != checkpointing.losses:
        yield "Checkpointing's losses differ from stock's too: these kernels may not be repeatable."


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where `make gpu-check` left its results")
    folder = parser.parse_args().folder
    timings = [load(folder / f"{prefix}speeds.jsonl", Timing) for prefix in ("", "emulated-")]
    runs = [load(folder / f"{prefix}jobs.jsonl", Run) for prefix in ("", "emulated-")]
    print(speeds_report(*timings), jobs_report(*runs), sep="\n\n")


if __name__ == "__main__":
    main()
