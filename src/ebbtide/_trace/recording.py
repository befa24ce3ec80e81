"""Turning the engine's record of a step into what a trace file holds."""

import bisect
import typing
from typing import Any, NamedTuple

from ebbtide._base.budget_error import BudgetError
from ebbtide._trace.kinds import classify
from ebbtide._trace.schema import (
    Activity,
    Drop,
    Event,
    Limits,
    Operator,
    OperatorRun,
    Phase,
    Plan,
    Prediction,
    Reason,
    Run,
    SavedTrace,
    Site,
    Storage,
    Swap,
    Trace,
)

_PHASES: tuple[Phase, ...] = typing.get_args(Phase)
_ACTIVITIES: tuple[Activity, ...] = typing.get_args(Activity)
_REASONS: tuple[Reason, ...] = typing.get_args(Reason)
_DIGITS = 7


class _Origin(NamedTuple):
    site: int | None = None
    chunk: int | None = None
    micro_batch: int | None = None


def saved_trace(
    record: dict[str, Any], *, device: str, budget_bytes: int, failure: tuple[str, int] | None
) -> SavedTrace:
    """``failure`` has the message and the need of a ``BudgetError``."""
    journal = record["journal"]
    sites, operators = _operators(journal["operators"], record["sites"])
    error, needed = failure or (None, None)
    run = Run(
        step=record["number"],
        seconds=round(journal["seconds"], _DIGITS),
        peak_bytes=record["counters"]["peak_bytes"],
        written_bytes=record["counters"]["written_bytes"],
        sliced_bytes=record["counters"]["sliced_bytes"],
        overhead_bytes=record["overhead"],
        released_code_bytes=record["released_code"],
        headroom_bytes=record["headroom"],
        smallest_budget_bytes=max(record["smallest_budget"], needed or 0),
        unmanaged_bytes=record["counters"]["unmanaged_bytes"],
        sites=sites,
        operators=operators,
        away=tuple(journal["away"]),
        events=tuple(_event(*entry) for entry in journal["entries"]),
        events_complete=not journal["overflowed"],
        partial=record["partial"],
        prediction=record["prediction"] and Prediction(**record["prediction"]),
        error=error,
        needed_bytes=needed,
    )
    return SavedTrace(
        device=device,
        budget_bytes=budget_bytes,
        limits=Limits(**record["limits"]),
        trace=_trace(record, sites, operators),
        plan=None if run.prediction is None else _plan(journal["intents"]),
        run=run,
    )


def trace_of(record: dict[str, Any]) -> Trace:
    return _trace(record, *_operators(record["journal"]["operators"], record["sites"]))


def failure_of(error: BaseException | None) -> tuple[str, int] | None:
    """The error itself is not kept, since its traceback holds the step's tensors."""
    return (str(error), error.needed_bytes) if isinstance(error, BudgetError) else None


def _trace(record: dict[str, Any], sites: tuple[Site, ...], runs: tuple[OperatorRun, ...]) -> Trace:
    operator_fields, storage_fields = record["trace"]
    operators = tuple(
        Operator(
            **fields,
            phase=run.phase,
            module=None if run.site is None else sites[run.site].module,
            micro_batch=run.micro_batch,
            chunk=run.chunk,
        )
        for fields, run in zip(operator_fields, runs, strict=True)
    )
    bare = [Storage(**fields) for fields in storage_fields]
    kinds = classify(operators, bare, [run.phase for run in runs]).kinds
    storages = []
    for index, (fields, kind) in enumerate(zip(storage_fields, kinds, strict=True)):
        dtype, shape = record["journal"]["forms"].get(index, (None, None))
        storages.append(Storage(**fields, kind=kind, dtype=dtype, shape=shape))
    return Trace(operators=operators, storages=tuple(storages))


def _plan(intents: list[tuple[int, bool, bool, int, int | None]]) -> Plan:
    return Plan(
        swaps=tuple(
            Swap(storage=storage, out_at=start, in_at=until, far=far)
            for storage, drop, far, start, until in intents
            if not drop
        ),
        drops=tuple(
            Drop(storage=storage, at=start) for storage, drop, _, start, _ in intents if drop
        ),
    )


def _event(activity: int, reason: int, storage: int | None, size: int, *times: float) -> Event:
    asked, start, end = (round(time, _DIGITS) for time in times)
    return Event(
        activity=_ACTIVITIES[activity],
        reason=_REASONS[reason],
        storage=storage,
        size=size,
        asked=asked,
        start=start,
        end=end,
    )


def _operators(
    rows: list[Any], all_sites: list[Any]
) -> tuple[tuple[Site, ...], tuple[OperatorRun, ...]]:
    """csrc/torch/python/origins.h describes the end of a row."""
    sites: dict[tuple[str | None, str | None, int | None], int] = {}
    calls: dict[int, dict[int, int]] = {}  # For each model, in order, its calls.
    chunks: dict[int, int] = {}
    next_nodes: list[int] = []
    forward: list[_Origin] = []
    operators = []
    origin = _Origin()
    phase: Phase = "other"
    has_model = any(row[6] >= 0 for row in rows)
    for start, end, allocated, reserved, phase_number, site, model, call, node in rows:
        if phase_number >= 0:  # Else it is not known, and most likely the same.
            phase = _PHASES[phase_number]
        if phase == "backward":
            # A node is numbered just before its operator runs. One that has no number accumulates
            # the gradient of the node before.
            if node >= 0 and (maker := bisect.bisect_right(next_nodes, node)) < len(forward):
                origin = forward[maker]
        else:
            index = sites.setdefault(all_sites[site], len(sites)) if site >= 0 else None
            if model >= 0:
                seen = calls.setdefault(model, {})
                chunk = chunks.setdefault(model, len(chunks))
                origin = _Origin(index, chunk, seen.setdefault(call, len(seen)))
            elif phase == "forward" and (calls or not has_model):  # Such as a loss.
                origin = origin._replace(site=index)
            else:
                origin = _Origin(index)
                phase = "other" if phase == "forward" else phase
            if node >= 0:
                next_nodes.append(node)
                forward.append(origin)
        operators.append(
            OperatorRun(
                start=round(start, _DIGITS),
                end=round(end, _DIGITS),
                allocated_bytes=allocated,
                reserved_bytes=reserved,
                phase=phase,
                chunk=origin.chunk,
                micro_batch=origin.micro_batch,
                site=origin.site,
            )
        )
    places = (Site(module=module, file=file, line=line) for module, file, line in sites)
    return tuple(places), tuple(operators)
