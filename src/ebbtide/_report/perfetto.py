"""A step as a timeline in the Trace Event Format, which Perfetto opens."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from ebbtide import planning
from ebbtide._report.holders import source_of
from ebbtide._report.step import KINDS, Step
from ebbtide._trace.file import without_collection
from ebbtide._trace.forecast import Forecaster

_TRACKS = ("compute", "swap_out", "swap_in", "replay", "stall")
_MIB = 1 << 20


@without_collection()
def render_timeline(saved: planning.SavedTrace) -> bytes:
    """Raises ``PlanError`` if the trace is inconsistent."""
    forecaster = Forecaster(saved)
    step = Step(saved)
    events = [*_names(saved), *_operators(step, forecaster), *_transfers_and_waits(step)]
    return json.dumps({"traceEvents": events}, separators=(",", ":")).encode()


def _names(saved: planning.SavedTrace) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"ebbtide {saved.device}"}}
    for number, name in enumerate(_TRACKS, start=1):
        yield {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": name}}


def _slice(track: str, name: str, start: float, end: float, **details: Any) -> dict[str, Any]:
    # Perfetto drops what starts before zero, as a transfer from the step before does.
    start, end = (round(max(time, 0) * 1e6, 1) for time in (start, end))
    return {
        "ph": "X",
        "pid": 1,
        "tid": _TRACKS.index(track) + 1,
        "name": name,
        "ts": start,
        "dur": round(max(end - start, 0), 1),
        "args": {key: value for key, value in details.items() if value not in (None, "")},
    }


def _operators(step: Step, forecaster: Forecaster) -> Iterator[dict[str, Any]]:
    by_kind = step.resident_by_kind()
    for at, (operator, run) in enumerate(zip(step.operators, step.runs, strict=True)):
        site = step.site_of(at)
        yield _slice(
            "compute",
            operator.name,
            run.start,
            run.end,
            phase=run.phase,
            chunk=run.chunk,
            micro_batch=run.micro_batch,
            module=site.module,
            source=source_of(site),
        )
        sizes = {kind: sizes[at] for kind, sizes in zip(KINDS, by_kind, strict=True)}
        sizes["reserved"] = run.reserved_bytes
        sizes["with no budget"] = forecaster.demand[at] + forecaster.overhead
        yield {
            "ph": "C",
            "pid": 1,
            "name": "MiB",
            "ts": round(max(run.end, 0) * 1e6, 1),
            "args": {name: round(size / _MIB, 2) for name, size in sizes.items()},
        }


def _transfers_and_waits(step: Step) -> Iterator[dict[str, Any]]:
    for track in _TRACKS[1:]:
        events = sorted((e for e in step.events if e.activity == track), key=lambda e: e.end)
        free_from = 0.0  # A track's slices must not overlap.
        for end, group in itertools.groupby(events, key=lambda event: event.end):
            first, *others = together = list(group)  # They share one copy.
            index = None if others else first.storage
            yield _slice(
                track,
                track,
                max(min(event.start for event in together), free_from),
                end,
                bytes=sum(event.size for event in together) or None,
                storages=len(together) if others else None,
                reason=first.reason,
                kind=None if index is None else KINDS[step.kinds[index]],
                module=None if index is None else step.site_of(step.owners[index]).module,
            )
            free_from = end
