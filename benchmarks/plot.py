"""Plot a workload's step time against its peak memory, from the files that --json writes.

Where several files have a case, the last one counts.
"""

import argparse
import contextlib
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from benchmarks.cases import NO_DISK
from benchmarks.results import Row, load_rows

_BASELINE = "tuned-stock"
GREY, BLUE = "#555555", "#0072b2"
# The label, colour and marker of each curve, and of each rival by its case.
_SERIES = {
    "with a disk": ("ebbtide with a disk", BLUE, "o"),
    "with no disk": ("ebbtide with no disk", "#d55e00", "s"),
    "stock": ("plain stock", GREY, "X"),
    "checkpoint": ("gradient checkpointing", GREY, "^"),
    "compile": ("torch.compile, memory budget 0.25", GREY, "D"),
}

# Text stays text, and ids do not change from run to run.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ebbtide",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def gather(rows: Iterable[Row], workload: str) -> dict[str, list[Row]]:
    """The rows of each curve and each rival, from left to right."""
    latest = {
        (row.case, _series_of(row)): row
        for row in rows
        if row.run.spec.workload == workload and not row.run.spec.on_device
        if _BASELINE in row.versus
    }
    ordered = sorted(latest.values(), key=lambda row: row.peak_bytes)
    series = {name: [row for row in ordered if _series_of(row) == name] for name in _SERIES}
    return {name: rows for name, rows in series.items() if rows}


@contextlib.contextmanager
def figure_in(output: Path, *, height: float) -> Iterator[Figure]:
    """A figure that is saved at the block's end."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(7.2, height), layout="constrained", facecolor="white")
        yield figure
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


def draw(series: Mapping[str, Sequence[Row]], output: Path) -> None:
    with figure_in(output, height=4.4) as figure:
        axes = figure.subplots()
        axes.axhline(1, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
        for name, rows in series.items():
            label, colour, marker = _SERIES[name]
            if not all(row.identical for row in rows):
                label += " (not bit-identical)"
            x = [row.peak_bytes / 2**30 for row in rows]
            ratios = [row.run.ratios_to(row.versus[_BASELINE]) for row in rows]
            lows, medians, highs = (list(map(f, ratios)) for f in (min, statistics.median, max))
            axes.vlines(x, lows, highs, color=colour, linewidth=1, alpha=0.35)
            line = "-" if len(rows) > 1 else "none"
            axes.plot(x, medians, color=colour, marker=marker, linestyle=line, label=label)
        axes.set_xlabel("peak memory of the process, GiB")
        axes.set_ylabel("step time over tuned stock\n(median and range)")
        axes.yaxis.set_major_formatter("{x:.2f}x")
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)


def _series_of(row: Row) -> str | None:
    if row.run.spec.budget is None:
        return row.case
    if row.run.spec.options == NO_DISK:
        return "with no disk"
    return None if row.run.spec.options else "with a disk"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--output", "-o", type=Path, required=True, metavar="FILE.svg")
    parser.add_argument("--workload", default="llama", help="(default: llama)")
    arguments = parser.parse_args(argv)
    try:
        rows = [row for path in arguments.files for row in load_rows(path)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read the rows of `python -m benchmarks --json`: {error}")
    if not (series := gather(rows, arguments.workload)):
        parser.error(f"no figures for {arguments.workload}; measure them with `--case plot`")
    try:
        draw(series, arguments.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
