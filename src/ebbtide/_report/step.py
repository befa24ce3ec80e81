"""What a trace implies about each storage: its kind, its owner, and when it was evicted."""

import bisect
import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ebbtide import planning
from ebbtide._trace.schema import Event, OperatorRun, Site

KINDS = ("weights", "optimizer", "gradients", "activations", "other")
_WEIGHTS, _OPTIMIZER, _GRADIENTS, _ACTIVATIONS, _OTHER = range(len(KINDS))
_BITS = {"other": 0, "forward": 1, "backward": 2, "optimizer": 4}
_FORWARD, _BACKWARD, _UPDATE = 1, 2, 4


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
        # For each storage, the operator that makes it, or else the first to use it.
        self.owners = [each.born for each in self.storages]
        self.kinds = self._classify()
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

    def _classify(self) -> list[int]:
        """By the phases that use each storage, since the engine sees no Python objects."""
        uses = [0] * len(self.storages)
        owners = self.owners
        bits = [_BITS[run.phase] for run in self.runs]
        for at, (operator, bit) in enumerate(zip(self.operators, bits, strict=True)):
            for index in operator.reads + operator.writes:
                if owners[index] is None or (bit == _FORWARD and not uses[index] & _FORWARD):
                    born = self.storages[index].born
                    owners[index] = at if born is None or not bits[born] else born
                uses[index] |= bit
        backward = [at for at, bit in enumerate(bits) if bit == _BACKWARD]
        # For each position, where the backward pass that it is in has ended.
        pass_ends = [at + 1 for at in backward if bits[at + 1 : at + 2] != [_BACKWARD]]

        def kind_of(storage: planning.Storage, used: int) -> int:
            made = 0 if storage.born is None else bits[storage.born]
            if made == _FORWARD:
                return _ACTIVATIONS
            if made == _BACKWARD:
                pass_end = pass_ends[bisect.bisect_right(pass_ends, storage.born or 0)]
                lasts = storage.freed is None or storage.freed > pass_end or used & _UPDATE
                return _GRADIENTS if lasts else _ACTIVATIONS
            if used & _FORWARD:
                return _WEIGHTS if storage.freed is None else _ACTIVATIONS
            if used & _BACKWARD:
                return _GRADIENTS
            return _OPTIMIZER if made == _UPDATE or used & _UPDATE else _OTHER

        kinds = list(map(kind_of, self.storages, uses))
        self._classify_leftovers(kinds, uses)
        return kinds

    def _classify_leftovers(self, kinds: list[int], uses: list[int]) -> None:
        """A storage from the last step that is freed unused gets the kind of one of its size
        that this step leaves behind."""
        left = collections.defaultdict(list)
        for index, storage in enumerate(self.storages):
            if storage.born is not None and storage.freed is None:
                left[storage.size].append(index)
        for index, storage in enumerate(self.storages):
            unused = storage.born is None and storage.freed is not None and not uses[index]
            if unused and left[storage.size]:
                successor = left[storage.size].pop()
                kinds[index], self.owners[index] = kinds[successor], self.owners[successor]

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
