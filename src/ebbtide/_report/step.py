"""What a trace implies about each storage: its kind, its owner, and when it was evicted."""

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ebbtide import planning
from ebbtide._trace import kinds
from ebbtide._trace.schema import Event, OperatorRun, Site

# As the page names `kinds.KINDS`.
KINDS = ("weights", "optimizer", "gradients", "activations", "other")


class Eviction(NamedTuple):
    """A storage is not resident after the operators from ``start`` up to ``end``."""

    start: int
    end: int
    cause: Event | None  # None if it left before the step.
    dropped: bool = False


class Step:
    """The trace must have passed the planner's check."""

    def __init__(self, saved: planning.SavedTrace) -> None:
        self.saved = saved
        self.operators = saved.trace.operators
        self.storages = saved.trace.storages
        self.runs = saved.run.operators if saved.run else tuple(_without_stalls(saved.trace))
        self.sites = saved.run.sites if saved.run else ()
        self.events = saved.run.events if saved.run else ()
        self.ends = [run.end for run in self.runs]
        self.lifetimes = [
            (each.born or 0, len(self.runs) if each.freed is None else each.freed)
            for each in self.storages
        ]
        roles = kinds.classify(self.operators, self.storages, [run.phase for run in self.runs])
        self.owners = roles.owners
        self.kinds = list(map(kinds.KINDS.index, roles.kinds))
        self.evictions = self._find_evictions()

    def site_of(self, operator: int | None) -> Site:
        index = None if operator is None else self.runs[operator].site
        return Site() if index is None else self.sites[index]

    def resident_by_kind(self) -> list[list[int]]:
        """After each operator, before its dead arguments are freed."""
        changes = [[0] * (len(self.runs) + 1) for _ in KINDS]
        for storage, kind, (start, end) in zip(
            self.storages, self.kinds, self.lifetimes, strict=True
        ):
            changes[kind][start] += storage.size
            changes[kind][end] -= storage.size
        for index, evictions in self.evictions.items():
            change, size = changes[self.kinds[index]], self.storages[index].size
            for eviction in evictions:
                change[eviction.start] -= size
                change[eviction.end] += size
        return [list(itertools.accumulate(change[:-1])) for change in changes]

    def _find_evictions(self) -> dict[int, list[Eviction]]:
        found: dict[int, list[Eviction]] = collections.defaultdict(list)
        run = self.saved.run
        away: dict[int, tuple[int, Event | None]] = dict.fromkeys(
            run.away if run else (), (0, None)
        )
        moved = set(away)

        def close(index: int, end: int, dropped: bool) -> None:
            start, cause = away.pop(index)
            born, freed = self.lifetimes[index]
            if (start := max(start, born)) < (end := min(end, freed)):
                dropped = dropped if cause is None else cause.activity == "drop"
                found[index].append(Eviction(start, end, cause, dropped))

        for event in self.events:
            if (index := event.storage) is None or event.activity == "stall":
                continue
            if event.activity in ("swap_out", "drop"):
                away[index] = bisect.bisect_right(self.ends, event.end), event
            else:
                if index not in moved and event.asked >= 0:  # It started out in a mapped file.
                    away[index] = 0, None
                if index in away:
                    end = bisect.bisect_right(self.ends, event.asked)
                    close(index, end, event.activity == "rebuild")
            moved.add(index)
        for index in list(away):
            close(index, len(self.runs), False)
        return found


def _without_stalls(trace: planning.Trace) -> Iterator[OperatorRun]:
    time = 0.0
    for operator in trace.operators:
        start, time = time, time + operator.seconds
        yield OperatorRun(start=start, end=time, allocated_bytes=0, reserved_bytes=0)
