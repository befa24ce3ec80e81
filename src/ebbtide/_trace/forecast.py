"""What a recorded step would do under other budgets and limits."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from ebbtide import _adapter
from ebbtide._base import threads
from ebbtide._trace.planner import refusing
from ebbtide._trace.schema import Limits, SavedTrace

_MIB = 1 << 20
_LONGEST_PLANNED_IN_FULL = 10_000  # Operators.
_SHORTAGE_FOR_CODE = 256 * _MIB  # As in RamBudget, which then releases unused code.
_MOST_THREADS = 4  # Each takes about 1 KiB an operator.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forecast:
    """For a step in a steady state. All but ``budget_bytes`` is ``None`` if it does not fit."""

    budget_bytes: int
    peak_bytes: int | None = None
    seconds: float | None = None
    slowdown: float | None = None  # Over a step that moves nothing.
    stall_seconds: float | None = None
    replay_seconds: float | None = None
    swapped_bytes: int | None = None
    recomputed_bytes: int | None = None


class Forecaster:
    """Raises ``PlanError`` for a trace or limits that make no sense."""

    def __init__(self, saved: SavedTrace, *, quickly: bool = False) -> None:
        """With ``quickly``, a long trace gets sketches of plans, which may overstate the time."""
        self.saved = saved
        self.sketches = quickly and len(saved.trace.operators) > _LONGEST_PLANNED_IN_FULL
        with refusing("the trace is inconsistent", "Save it again."):
            self._engine = _adapter.load_planner().Forecaster(saved.trace)
        # At each operator's peak, for large storages, if nothing is moved.
        self.demand: list[int] = self._engine.demand()
        self._peak_demand = max(self.demand, default=0)
        self._headroom = saved.run.headroom_bytes if saved.run else 0
        self._code = saved.run.released_code_bytes if saved.run else 0
        # With all its code resident.
        self.overhead = saved.budget_bytes - saved.limits.memory_bytes - self._headroom + self._code
        # A device's headroom is a share of the budget.
        self._share = 0.0
        if saved.device != "cpu" and 0 < self._headroom < saved.budget_bytes:
            self._share, self._headroom = self._headroom / saved.budget_bytes, 0

    @property
    def roomy_peak(self) -> int:
        return self._peak_demand + self.overhead

    @property
    def roomy_budget(self) -> int:
        """The smallest in which nothing moves."""
        return self._budget_for(self._peak_demand + self._peak_demand // 100)

    def largest_operator(self) -> int:
        """Its storages, its scratch, and the storages that cannot move while it runs."""
        trace = self.saved.trace
        sizes = [storage.size for storage in trace.storages]
        return max(
            (
                sum(map(sizes.__getitem__, {*each.reads, *each.writes, *each.creates}))
                + each.scratch_bytes
                + each.fixed_bytes
                for each in trace.operators
            ),
            default=0,
        )

    def smallest_budget(self, limits: Limits) -> int:
        memory, run = self.largest_operator(), self.saved.run
        if limits.disk_bytes is not None and limits.disk_bytes < self._peak_demand:
            memory = self._least_planned(limits, memory)
        # The rest of the process differs from run to run, and a first step has no plan.
        enough = self._budget_for(memory)
        margin = 16 * _MIB + enough // 100 if self.saved.device == "cpu" else enough // 8
        smallest = _whole_mib(max(enough + margin, run.smallest_budget_bytes if run else 0))
        if run is not None and run.error is None and _room(limits) == _room(self.saved.limits):
            smallest = min(smallest, max(self.saved.budget_bytes, run.peak_bytes))  # That did run.
        return smallest

    def spread(self, smallest: int, count: int) -> list[int]:
        """Budgets from ``smallest`` to a roomy one, closer together where time changes most."""
        width = max(self.roomy_budget - smallest, 0)
        shares = ((i / (count - 1)) ** 1.5 for i in range(count))
        return sorted({_whole_mib(smallest + int(width * share)) for share in shares})

    def predict(self, budgets: Sequence[int], limits: Limits, smallest: int) -> list[Forecast]:
        count = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        work = [functools.partial(self._predict, each, limits, smallest) for each in budgets]
        forecasts = []
        for first in range(0, len(work), count):
            running = [threads.start(each) for each in work[first : first + count]]
            forecasts += [each.result() for each in running]
        return forecasts

    def _predict(self, budget: int, limits: Limits, smallest: int) -> Forecast:
        if budget < smallest:
            return Forecast(budget_bytes=budget)
        memory = int(budget * (1 - self._share)) - self._headroom - self.overhead
        if self._peak_demand - memory > _SHORTAGE_FOR_CODE:
            memory += self._code
        moves = self._peak_demand > memory
        # As a session does, it plans for a little less than it has.
        step = self._plan(limits, memory - (2 * _MIB + memory // 128 if moves else 0))
        # Freed memory is kept for reuse, so a step that moves anything fills what it is given.
        filled = budget - self._headroom
        return Forecast(
            budget_bytes=budget,
            peak_bytes=filled if moves else min(self.roomy_peak, filled),
            seconds=step["seconds"],
            slowdown=step["seconds"] / step["roomy_seconds"] if step["roomy_seconds"] > 0 else 1.0,
            stall_seconds=step["stall_seconds"],
            replay_seconds=step["replay_seconds"],
            swapped_bytes=step["swapped_out_bytes"],
            recomputed_bytes=step["recomputed_bytes"],
        )

    def _least_planned(self, limits: Limits, too_little: int) -> int:
        enough = self._peak_demand
        while enough - too_little > max(enough // 50, _MIB):
            middle = (enough + too_little) // 2
            if self._plan(limits, middle)["peak_bytes"] <= middle:
                enough = middle
            else:
                too_little = middle
        return enough + enough // 50

    def _plan(self, limits: Limits, memory: int) -> dict[str, Any]:
        with refusing("the trace is inconsistent", "Save it again."):
            step: dict[str, Any] = self._engine.predict(
                dataclasses.replace(limits, memory_bytes=memory), sketch=self.sketches
            )
        return step

    def _budget_for(self, memory: int) -> int:
        return _whole_mib(int((memory + self.overhead + self._headroom) / (1 - self._share)))


def caveats(saved: SavedTrace, *, assumes_link: bool = True) -> list[str]:
    """Why forecasts from this trace may be off."""
    run, notes = saved.run, []
    if run is not None and run.error is not None:
        notes.append("The step did not finish, so what comes after its last operator is not known.")
    elif run is not None and run.partial:
        notes.append("The step was too long for one trace, and this is only its end.")
    elif run is not None and run.step == 1:
        notes.append(
            "This is a first step, whose times are those of cold code. Record a later one."
        )
    if assumes_link and saved.limits.write_speed == Limits(memory_bytes=0).write_speed:
        notes.append("Too little was moved to measure the link, so 1 GB/s is assumed.")
    return notes


def _room(limits: Limits) -> tuple[object, ...]:
    """The limits that decide whether a step fits, and not only how long it takes."""
    return limits.disk_bytes, limits.host_bytes, limits.recompute


def _whole_mib(size: int) -> int:
    return -(-size // _MIB) * _MIB
