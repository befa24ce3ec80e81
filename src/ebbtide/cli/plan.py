"""``ebbtide plan``: predict a trace's step under other budgets and link speeds."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING, Any

from ebbtide._base.sizes import format_size, parse_size
from ebbtide._system.disk import parse_bandwidth, parse_disk_budget
from ebbtide.cli._arguments import checked

if TYPE_CHECKING:
    from ebbtide import planning

_DEFAULT_BUDGETS = 7
_HEADINGS = ("budget", "peak", "step", "slowdown", "stalls", "replays")
_SIZES = ("swapped", "recomputed", "sliced")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    from ebbtide._trace.forecast import Forecaster, caveats
    from ebbtide.planning import load_trace

    saved = load_trace(options.trace)
    if options.host_budget is not None and saved.device == "cpu":
        parser.error("--host-budget is for accelerators, and this trace is from a CPU")
    if options.recompute and not saved.limits.recompute:
        parser.error("the trace does not say what can be recomputed. Record it with recomputing on")
    forecaster = Forecaster(saved)
    limits = _limits(saved, options)
    smallest = forecaster.smallest_budget(limits)
    budgets = [parse_size(text) for text in options.budget]
    budgets = budgets or forecaster.spread(smallest, _DEFAULT_BUDGETS)
    speeds = [float(parse_bandwidth(text)) for text in options.link_speed]
    links = [dataclasses.replace(limits, write_speed=each, read_speed=each) for each in speeds]
    notes = caveats(saved, assumes_link=not speeds and limits.disk_bytes != 0)
    cap = limits.bandwidth if saved.device == "cpu" else limits.far_bandwidth
    if cap is not None:
        notes.append(f"The disk's reads and writes together are capped at {cap / 1e9:.3g} GB/s.")
    result = {
        "device": saved.device,
        "smallest_budget_bytes": smallest,
        "roomy_budget_bytes": max(forecaster.roomy_budget, smallest),
        "predictions": [
            {
                "write_speed": link.write_speed,
                "read_speed": link.read_speed,
                "fits": forecast.seconds is not None,
                **dataclasses.asdict(forecast),
            }
            for link in links or [limits]
            for forecast in forecaster.predict(budgets, link, smallest)
        ],
        "notes": notes,
    }
    print(json.dumps(result, indent=2) if options.json else _table(result))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ebbtide plan",
        description="Predict the peak and the step time for other budgets and link speeds, and the "
        "smallest workable budget. What is not given stays as it was in the trace.",
    )
    parser.add_argument("trace", help="a file from `ebbtide run --trace` or Session.save_trace")
    parser.add_argument(
        "--budget",
        type=checked(parse_size),
        action="append",
        default=[],
        metavar="SIZE",
        help="may be repeated (default: from the smallest workable one to a roomy one)",
    )
    parser.add_argument(
        "--link-speed",
        type=checked(parse_bandwidth),
        action="append",
        default=[],
        metavar="RATE",
        help="of the disk, or of an accelerator's link to the host, each way; may be repeated",
    )
    parser.add_argument("--host-budget", type=checked(parse_size), metavar="SIZE")
    parser.add_argument(
        "--disk-budget",
        type=checked(lambda text: parse_disk_budget(text, free=None)),
        metavar="SIZE",
        help="0 means no disk, and auto no cap",
    )
    parser.add_argument("--disk-bandwidth", type=checked(parse_bandwidth), metavar="RATE")
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def _limits(saved: "planning.SavedTrace", options: argparse.Namespace) -> "planning.Limits":
    limits, on_cpu = saved.limits, saved.device == "cpu"
    # The space below the top tier includes the host's.
    host = 0 if on_cpu else limits.host_bytes or limits.disk_bytes or 0
    disk = None if limits.disk_bytes is None else max(limits.disk_bytes - host, 0)
    changes: dict[str, Any] = {}
    if options.host_budget is not None:
        host = changes["host_bytes"] = parse_size(options.host_budget)
    if options.disk_budget is not None:
        disk = parse_disk_budget(options.disk_budget, free=None)
    if options.host_budget is not None or options.disk_budget is not None:
        changes |= {"disk_bytes": None if disk is None else host + disk, "host_bytes": host or None}
    if options.disk_bandwidth is not None:
        cap = float(parse_bandwidth(options.disk_bandwidth))
        changes["bandwidth" if on_cpu else "far_bandwidth"] = cap
    if options.recompute is not None:
        changes["recompute"] = options.recompute
    return dataclasses.replace(limits, **changes)


def _table(result: dict[str, Any]) -> str:
    lines, link = [], None
    for row in result["predictions"]:
        if link != (link := (row["write_speed"], row["read_speed"])):
            write, read = (f"{speed / 1e9:.3g} GB/s" for speed in link)
            lines += [
                f"Simulated, with writes at {write} and reads at {read}:",
                _row(*_HEADINGS, *_SIZES),
            ]
        if not row["fits"]:
            lines.append(_row(format_size(row["budget_bytes"]), "too small"))
            continue
        lines.append(
            _row(
                format_size(row["budget_bytes"]),
                format_size(row["peak_bytes"]),
                f"{row['seconds']:.3f} s",
                f"{row['slowdown']:.2f}x",
                f"{row['stall_seconds']:.3f} s",
                f"{row['replay_seconds']:.3f} s",
                *(format_size(row[f"{name}_bytes"]) for name in _SIZES),
            )
        )
    lines += [
        f"The smallest workable budget is {_mebibytes(result['smallest_budget_bytes'])} MiB. "
        f"From {_mebibytes(result['roomy_budget_bytes'])} MiB on, nothing moves.",
        *result["notes"],
    ]
    return "\n".join(lines)


def _mebibytes(size: int) -> int:
    return -(-size >> 20)


def _row(*cells: str) -> str:
    return "".join(f"{cell:>12}" for cell in cells)
