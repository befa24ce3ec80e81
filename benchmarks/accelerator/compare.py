"""Print the figures that `make gpu-check` measured, each beside the emulator's."""

import argparse
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.report import describe
from benchmarks.results import Row, load_rows
from benchmarks.text import duration, mebibytes, section

_HEADER = ["what", "here", "emulated", "emulated over here"]


def compare_speeds(real: Mapping[str, float | str], emulated: Mapping[str, float | str]) -> str:
    """A text in place of a time is the name of an error."""
    rows = []
    for name, seconds in real.items():
        pair = seconds, emulated.get(name, "")
        rows.append([name, *(each if isinstance(each, str) else duration(each) for each in pair)])
        if seconds and not any(isinstance(each, str) for each in pair):
            rows[-1].append(f"{float(pair[1]) / float(seconds):.2f}")
    return section("Speeds.", _HEADER, rows)


def compare_jobs(real: Sequence[Row], emulated: Sequence[Row]) -> str:
    twins = {(row.run.spec.workload, row.case): row for row in emulated}
    rows = []
    for row in real:
        twin = twins.get((row.run.spec.workload, row.case))
        if twin is None or twin.run.error or row.run.error:
            continue
        for what, show, here, there in [
            ("peak", mebibytes, row.peak_bytes, twin.peak_bytes),
            ("step", duration, row.run.mean_seconds, twin.run.mean_seconds),
        ]:
            name = f"{row.run.spec.workload}, {row.case}: {what}"
            rows.append([name, show(here), show(there), f"{there / here:.2f}"])
    return section("Jobs that ran on both.", _HEADER, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where `make gpu-check` left its results")
    folder = parser.parse_args().folder
    speeds, jobs = [], []
    for prefix in ("", "emulated-"):  # A part that failed may have left no file.
        times, rows = folder / f"{prefix}speeds.json", folder / f"{prefix}jobs.jsonl"
        speeds.append(json.loads(times.read_text()) if times.exists() else {})
        jobs.append(list(load_rows(rows)) if rows.exists() else [])
    by_workload = itertools.groupby(jobs[0], lambda row: row.run.spec.workload)
    tables = [describe(list(rows)) for _, rows in by_workload]
    print(compare_speeds(*speeds), *tables, compare_jobs(*jobs), sep="\n\n")


if __name__ == "__main__":
    main()
