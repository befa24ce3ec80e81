"""Plot a workload's step time against its peak memory, from the files that --json writes.

Where several files have a case, the last one counts.
"""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.suite import CHECKPOINT, COMPILE, STOCK, WITHOUT_DISK

_WITH_DISK, _NO_DISK = "ebbtide with a disk", "ebbtide with no disk"
_CURVES = {_WITH_DISK: ("#0072b2", "o"), _NO_DISK: ("#d55e00", "s")}
_PEERS = {
    STOCK.name: ("plain stock", "X"),
    CHECKPOINT.name: ("gradient checkpointing", "^"),
    COMPILE.name: (f"torch.compile, memory budget {COMPILE.activation_memory_budget:g}", "D"),
}
_GREY = "#555555"

# Text stays text, and ids do not change from run to run.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ebbtide",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True, kw_only=True, order=True)
class Point:
    gibibytes: float
    ratio: float
    low: float
    high: float
    is_identical: bool


def gather(documents: Iterable[Mapping[str, Any]], workload: str) -> dict[str, list[Point]]:
    """The points of each curve and each peer, from left to right."""
    rows = {
        (row["case"], json.dumps(row["session_options"], sort_keys=True)): row
        for document in documents
        for row in document["results"]
        if row["kind"] == "Row" and row["workload"] == workload
    }
    series: dict[str, list[Point]] = {}
    for row in rows.values():
        if (name := _series_of(row)) is not None:
            point = Point(
                gibibytes=row["peak_bytes"] / 2**30,
                ratio=row["ratio"]["median"],
                low=row["ratio"]["low"],
                high=row["ratio"]["high"],
                is_identical=not row["differences"],
            )
            series.setdefault(name, []).append(point)
    return {name: sorted(series[name]) for name in (*_CURVES, *_PEERS) if name in series}


def draw(series: Mapping[str, Sequence[Point]], output: Path) -> None:
    import matplotlib.style  # type: ignore[import-not-found, unused-ignore]
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(7.2, 4.4), layout="constrained", facecolor="white")
        axes = figure.subplots()
        axes.axhline(1, color=_GREY, linewidth=0.8, linestyle="--", zorder=1)
        for name, points in series.items():
            if name in _CURVES:
                label, (colour, marker) = name, _CURVES[name]
            else:
                colour, (label, marker) = _GREY, _PEERS[name]
            if not all(point.is_identical for point in points):
                label += " (not bit-identical)"
            x = [point.gibibytes for point in points]
            lows, highs = [point.low for point in points], [point.high for point in points]
            axes.vlines(x, lows, highs, color=colour, linewidth=1, alpha=0.35)
            axes.plot(
                x,
                [point.ratio for point in points],
                color=colour,
                marker=marker,
                linestyle="-" if name in _CURVES else "none",
                label=label,
            )
        axes.set_xlabel("peak memory of the process, GiB")
        axes.set_ylabel("step time over tuned stock\n(median and range)")
        axes.yaxis.set_major_formatter("{x:.2f}x")
        axes.grid(color="#eeeeee")
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


def _series_of(row: Mapping[str, Any]) -> str | None:
    if row["budget_bytes"] is None:
        return row["case"] if row["case"] in _PEERS else None
    if row["session_options"] == WITHOUT_DISK:
        return _NO_DISK
    return None if row["session_options"] else _WITH_DISK


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("--output", "-o", type=Path, required=True, metavar="FILE.svg")
    parser.add_argument("--workload", default="llama", help="(default: llama)")
    arguments = parser.parse_args(argv)
    try:
        documents = [json.loads(path.read_text()) for path in arguments.files]
        series = gather(documents, arguments.workload)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"a file is not from `python -m benchmarks --json`: {error!r}")
    if not series:
        parser.error(f"no figures for {arguments.workload}; measure them with `--case plot`")
    try:
        draw(series, arguments.output)
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install it with `pip install '.[bench]'`")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
