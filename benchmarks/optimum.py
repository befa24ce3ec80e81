"""A lower bound on a step's time under any plan, from a mixed-integer program.

It shares no code with the planner or the simulator. The model:

- Operators run in order. During one, memory holds every live storage that is not away, and the
  operator's scratch and fixed bytes. A pause before each has its stalls and replays.
- Between two operators that use it, a storage is dropped at most once, and may be swapped. One
  that a replay takes or rebuilds stays for the next operator, and may then be swapped again.
- A swapped storage is away from the end of its write to the start of its read. Neither runs
  during an operator that uses it. Each direction has its speed, and both share `bandwidth`.
- A dropped storage is rebuilt in the pause before the first operator that needs it, itself or
  through another replay. The replay's swapped inputs are read first, dropped ones are rebuilt for
  good, and freed ones are rebuilt as temporaries.

These are relaxed. Each can only lower the bound, and so widen the planner's apparent gap:

- A transfer can be interrupted for another. A storage is written only once, and that may be while
  it is dropped.
- Memory is not limited during a pause, so temporaries take none.
- Within a pause, an operator is replayed at most once, and a read need only precede the replays
  that take it directly, not those that follow from them.
- Latency, the costs of transfers and drops, and any `disk_bytes` but 0 are ignored.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

from benchmarks.solver import Minimum, Program, Term
from ebbtide.planning import Limits, Trace

# Milliseconds and MiB keep the coefficients near 1, where the solver's tolerances are meant to be.
_MS = 1e3
_MIB = 2**20


def fastest_step(trace: Trace, limits: Limits, *, seconds: float) -> Minimum | None:
    """The bound in seconds, after at most `seconds` of search. None if no plan can fit.

    Raises:
        ValueError: The trace has something that the program does not model.
    """
    model = _Model(trace, limits)
    minimum = model.program.minimise(model.step_time, seconds=seconds)
    if minimum is None:
        return None
    roomy_seconds = sum(operator.seconds for operator in trace.operators)
    return replace(minimum, bound=max(minimum.bound / _MS, roomy_seconds))


class _Model:
    """Keys are (storage, position). A missing variable is a zero."""

    def __init__(self, trace: Trace, limits: Limits) -> None:
        self._trace, self._limits = trace, limits
        self._uses = _uses_of(trace)
        self.program = Program()
        self._pauses = [self.program.amount() for _ in trace.operators]
        self.step_time = self.program.total(
            [*self._pauses, *(operator.seconds * _MS for operator in trace.operators)]
        )

        self._swapped: dict[tuple[int, int], Term] = {}  # Away during the operator.
        self._dropped: dict[tuple[int, int], Term] = {}
        self._unread: dict[tuple[int, int], Term] = {}  # The part still to load, after the pause.
        self._read_in_pause: dict[tuple[int, int], Term] = {}
        # MiB by (position, whether in the pause or during the operator).
        self._reads: defaultdict[tuple[int, bool], list[Term]] = defaultdict(list)
        self._writes: defaultdict[tuple[int, bool], list[Term]] = defaultdict(list)

        for storage in range(len(trace.storages)):
            self._choose_absences(storage)
            self._transfer(storage)
        for position in range(len(trace.operators)):
            self._limit_memory(position)
            self._limit_disk(position)
            self._replay(position)

    def _choose_absences(self, storage: int) -> None:
        program, facts = self.program, self._trace.storages[storage]
        may_swap = facts.movable and self._limits.disk_bytes != 0
        may_drop = facts.movable and facts.droppable and self._replay_time(storage) is not None
        for use, next_use in itertools.pairwise(self._uses[storage]):
            drops = []
            for position in range(use + 1, next_use):
                key = storage, position
                if may_swap:
                    self._swapped[key] = program.choice()
                if may_drop:
                    self._dropped[key] = program.choice()
                    drops.append(program.amount())
                    before = self._dropped.get((storage, position - 1), 0)
                    program.at_most(self._dropped[key] - before, drops[-1])
                    program.at_most(self._dropped[key] + self._swapped.get(key, 0), 1)
            if drops:
                program.at_most(program.total(drops), 1)

    def _transfer(self, storage: int) -> None:
        """Amounts are fractions of the storage."""
        program, size = self.program, self._trace.storages[storage].size / _MIB

        def move(queue: defaultdict[tuple[int, bool], list[Term]], *when: Term) -> Term:
            part = program.amount()
            queue[when].append(size * part)
            return part

        written: Term = 0
        for use, next_use in itertools.pairwise(self._uses[storage]):
            if (storage, use + 1) not in self._swapped:
                continue
            for position in range(use + 1, next_use):
                swapped = self._swapped[storage, position]
                written = written + move(self._writes, position, True)
                program.at_most(swapped, written)
                written = written + move(self._writes, position, False)

                # What is left to read as the operator ends: all, if it was away during it.
                left = program.amount()
                program.at_most(swapped, left)
                if (unread := self._unread.get((storage, position))) is not None:
                    program.at_most(unread - move(self._reads, position, False), left)
                after = storage, position + 1
                self._read_in_pause[after] = move(self._reads, position + 1, True)
                self._unread[after] = program.amount() if position + 1 < next_use else 0
                program.at_most(left - self._read_in_pause[after], self._unread[after])

    def _limit_memory(self, position: int) -> None:
        operator = self._trace.operators[position]
        resident = []
        for storage, uses in enumerate(self._uses):
            if uses[0] <= position <= uses[-1]:
                key = storage, position
                away = self._swapped.get(key, 0) + self._dropped.get(key, 0)
                resident.append(self._trace.storages[storage].size / _MIB * (1 - away))
        room = self._limits.memory_bytes - operator.scratch_bytes - operator.fixed_bytes
        self.program.at_most(self.program.total(resident), room / _MIB)

    def _limit_disk(self, position: int) -> None:
        program, limits = self.program, self._limits
        running = self._trace.operators[position].seconds * _MS
        for in_pause, duration in (True, self._pauses[position]), (False, running):
            reads, writes = self._reads[position, in_pause], self._writes[position, in_pause]
            for moved, speed in [
                (reads, limits.read_speed),
                (writes, limits.write_speed),
                (reads + writes, limits.bandwidth),
            ]:
                if moved and speed is not None:
                    program.at_most(program.total(moved) * (_MIB * _MS / speed), duration)

    def _replay(self, position: int) -> None:
        program, pause = self.program, self._pauses[position]
        # For each storage, the terms that are 1 if something in this pause takes it.
        takers: defaultdict[int, list[Term]] = defaultdict(list)
        for storage in self._trace.operators[position].reads:
            takers[storage].append(1)
        replaying = []

        # Latest first, so that a storage's takers are all known when it is reached.
        for storage in sorted(range(len(self._uses)), key=lambda index: -self._uses[index][0]):
            was_dropped = self._dropped.get((storage, position - 1))
            is_dropped = self._dropped.get((storage, position), 0)
            if not takers[storage]:
                if was_dropped is not None:
                    program.at_most(was_dropped, is_dropped)
                continue
            self._load_for(takers[storage], storage, position)
            is_freed = self._uses[storage][-1] < position
            if was_dropped is None and not is_freed:
                continue
            if (duration := self._replay_time(storage)) is None:
                program.at_most(program.total(takers[storage]), 0)
                continue

            rebuilt = program.choice()
            program.at_most(rebuilt, program.total(takers[storage]))
            for taker in takers[storage]:
                program.at_most(taker + (1 if is_freed else was_dropped) - 1, rebuilt)
            if not is_freed:
                program.at_most(was_dropped - is_dropped, rebuilt)
                program.at_most(rebuilt, was_dropped)
                program.at_most(rebuilt + is_dropped, 1)
            replaying.append(duration * rebuilt)
            inputs = set(self._trace.operators[self._uses[storage][0]].reads)
            for source in inputs:
                takers[source].append(rebuilt)
            self._read_before(rebuilt, duration, inputs, position)
        program.at_most(program.total(replaying), pause)

    def _load_for(self, takers: list[Term], storage: int, position: int) -> None:
        """A storage that a replay takes is wholly loaded, and stays for the operator."""
        key = storage, position
        if key in self._swapped:
            for taker in takers:
                self.program.at_most(self._unread.get(key, 0), 1 - taker)
                self.program.at_most(self._swapped[key], 1 - taker)

    def _read_before(self, rebuilt: Term, duration: float, inputs: set[int], position: int) -> None:
        """A replay does not overlap the reads of its own inputs."""
        limits = self._limits
        speed = min(limits.read_speed, limits.bandwidth or limits.read_speed)
        reading = [
            self._trace.storages[source].size / speed * _MS * self._read_in_pause[source, position]
            for source in inputs
            if (source, position) in self._read_in_pause
        ]
        if reading:
            busy = self.program.total(reading) + duration * rebuilt
            self.program.at_most(busy, self._pauses[position])

    def _replay_time(self, storage: int) -> float | None:
        seconds = self._trace.operators[self._uses[storage][0]].replay_seconds
        return seconds * _MS if seconds is not None and self._limits.recompute else None


def _uses_of(trace: Trace) -> list[list[int]]:
    """The operators that use each storage, from its creator to the one after which it is freed."""
    uses: list[list[int]] = [[] for _ in trace.storages]
    for position, operator in enumerate(trace.operators):
        if operator.writes:
            raise ValueError(f"operator {position} writes in place")
        if operator.replay_seconds is not None and len(operator.creates) > 1:
            raise ValueError(f"operator {position} can be replayed and has several outputs")
        for storage in {*operator.reads, *operator.creates}:
            uses[storage].append(position)
    for index, (facts, own) in enumerate(zip(trace.storages, uses, strict=True)):
        if not own or (facts.born, facts.freed) != (own[0], own[-1] + 1):
            raise ValueError(f"storage {index} does not live from its first use to its last")
    return uses
