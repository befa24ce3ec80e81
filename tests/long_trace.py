"""Long traces, made by repeating a recorded step."""

from dataclasses import replace
from typing import Any

from ebbtide import planning


def repeated(saved: planning.SavedTrace, operators: int) -> planning.SavedTrace:
    """At least that many operators, as if one step accumulated the gradients of many batches."""
    trace, run = saved.trace, saved.run
    assert run is not None
    length = len(trace.operators)
    storages = list(trace.storages)
    all_operators, runs, events = list(trace.operators), list(run.operators), list(run.events)
    for turn in range(1, -(-operators // length)):
        start, later = turn * length, turn * run.seconds
        storages[-len(trace.storages) :] = [
            each if each.born is None or each.freed is not None else replace(each, freed=start)
            for each in storages[-len(trace.storages) :]
        ]
        own = {}  # The storages that outlast whole steps are shared.
        for index, each in enumerate(trace.storages):
            if each.born is not None or each.freed is not None:
                own[index] = len(storages)
                freed = None if each.freed is None else start + max(each.freed, 1)
                storages.append(replace(each, born=start + (each.born or 0), freed=freed))

        def shifted(item: Any, *names: str, by: float = later) -> Any:
            return replace(item, **{name: getattr(item, name) + by for name in names})

        for operator in trace.operators:
            uses = {name: getattr(operator, name) for name in ("reads", "writes", "creates")}
            uses = {name: tuple(own.get(i, i) for i in indices) for name, indices in uses.items()}
            all_operators.append(replace(operator, **uses))
        runs += [shifted(each, "start", "end") for each in run.operators]
        events += [
            replace(
                shifted(each, "asked", "start", "end"), storage=own.get(each.storage, each.storage)
            )
            for each in run.events
        ]
    seconds = run.seconds * len(runs) / length
    return replace(
        saved,
        trace=planning.Trace(operators=all_operators, storages=storages),
        run=replace(run, seconds=seconds, operators=runs, events=events),
    )
