"""One HTML file with all that it needs. A trace's text reaches it only as JSON."""

import dataclasses
import importlib.metadata
import importlib.resources
import json
import re
from html import escape
from pathlib import Path
from typing import Any

from ebbtide import __version__, planning
from ebbtide._base import threads
from ebbtide._report.advice import advise, totals
from ebbtide._report.holders import holders_at, source_of
from ebbtide._report.step import KINDS, Step
from ebbtide._trace.file import without_collection
from ebbtide._trace.forecast import Forecast, Forecaster


@without_collection()
def render_page(saved: planning.SavedTrace) -> bytes:
    """Raises ``PlanError`` if the trace is inconsistent."""
    library, licence = _plotly()
    # With no "<" in it, the data can neither close its element nor open a comment.
    data = json.dumps(_describe(saved), separators=(",", ":")).replace("<", "\\u003c")
    parts = {
        "style": _asset("page.css"),
        "script": _asset("page.js"),
        "library": library,
        "licence": escape(licence),
        "version": __version__,
        "data": data,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _asset("page.html")).encode()


def _asset(name: str) -> str:
    return importlib.resources.files("ebbtide._report").joinpath(name).read_text(encoding="utf-8")


def _plotly() -> tuple[str, str]:
    """plotly.js and its licence, from the Python package, which takes too long to import."""
    package = importlib.metadata.distribution("plotly")
    script = (
        Path(str(package.locate_file("plotly/package_data/plotly.min.js"))).read_bytes().decode()
    )
    licence = package.read_text("licenses/LICENSE.txt") or package.read_text("LICENSE.txt")
    return script, licence or "plotly.js is under the MIT licence."


def _describe(saved: planning.SavedTrace) -> dict[str, Any]:
    forecaster = Forecaster(saved, quickly=True)
    forecasts = threads.start(lambda: _curve(forecaster))  # The planner needs no GIL.
    step, run, demand = Step(saved), saved.run, forecaster.demand
    peak = demand.index(max(demand)) if demand else None
    sizes, seconds = totals(step)
    description = {
        "device": saved.device,
        "budget": saved.budget_bytes,
        "roomyPeak": forecaster.roomy_peak,
        "run": run
        and {
            "step": run.step,
            "seconds": run.seconds,
            "peak": run.peak_bytes,
            "sliced": run.sliced_bytes,
        },
        "unmanaged": dict(run.unmanaged_bytes) if run else {},
        "sizes": sizes,
        "seconds": seconds,
        "sites": [[site.module or "", source_of(site)] for site in step.sites],
        "kinds": KINDS,
        "operators": _operators(step),
        "memory": _memory(step, forecaster),
        "events": _events(step),
        "peak": peak,
        "holders": [] if peak is None else holders_at(step, peak),
    }
    smallest, curve = forecasts.result()
    return description | {
        "curve": [dataclasses.asdict(each) for each in curve if each.seconds is not None],
        "advice": advise(step, forecaster, curve, smallest),
    }


def _curve(forecaster: Forecaster) -> tuple[int, list[Forecast]]:
    limits = forecaster.saved.limits
    smallest = forecaster.smallest_budget(limits)
    budgets = forecaster.spread(smallest, 5 if forecaster.sketches else 9)
    return smallest, forecaster.predict(budgets, limits, smallest)


def _microseconds(times: list[float]) -> list[int]:
    return [int(time * 1e6) for time in times]


def _kib(sizes: list[int]) -> list[int]:
    return [size >> 10 for size in sizes]


def _operators(step: Step) -> dict[str, Any]:
    names: dict[str, int] = {}
    labels = (each.name + ", in blocks" * each.in_blocks for each in step.operators)
    return {
        "name": [names.setdefault(label, len(names)) for label in labels],
        "names": list(names),
        "start": _microseconds([run.start for run in step.runs]),
        "end": _microseconds(step.ends),
        "phase": [run.phase for run in step.runs],
        "site": [run.site for run in step.runs],
        "chunk": [run.chunk for run in step.runs],
        "microBatch": [run.micro_batch for run in step.runs],
    }


def _memory(step: Step, forecaster: Forecaster) -> dict[str, Any]:
    run = step.saved.run
    overhead = run.overhead_bytes if run else forecaster.overhead
    with_code = overhead + (run.released_code_bytes if run else 0)
    return {
        "byKind": [_kib(sizes) for sizes in step.resident_by_kind()],
        "unmanaged": _kib([overhead + each.fixed_bytes for each in step.operators]),
        "reserved": run and _kib([each.reserved_bytes for each in step.runs]),
        "demand": _kib([size + with_code for size in forecaster.demand]),
    }


def _events(step: Step) -> dict[str, Any]:
    """The columns of each lane, in order of start."""
    lanes = {}
    for activity in ("swap_out", "swap_in", "replay", "stall"):
        events = [event for event in step.events if event.activity == activity]
        events.sort(key=lambda event: event.start)
        storages = [event.storage for event in events]
        lanes[activity] = {
            "start": _microseconds([event.start for event in events]),
            "end": _microseconds([event.end for event in events]),
            "size": [event.size for event in events],
            "reason": [event.reason for event in events],
            "kind": [None if index is None else step.kinds[index] for index in storages],
            "owner": [None if index is None else step.owners[index] for index in storages],
        }
    return lanes
