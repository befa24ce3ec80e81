"""What a recorded step would do under other budgets and limits."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence

from ebbtide import _adapter
from ebbtide._base import threads
from ebbtide._trace.planner import as_plan_error
from ebbtide._trace.schema import Limits, SavedTrace

_MIB = 1 << 20
_LONGEST_PLANNED_IN_FULL = 10_000  # Operators.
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
    sliced_bytes: int | None = None


class Forecaster:
    """Raises ``PlanError`` for a trace or limits that make no sense."""

    def __init__(self, saved: SavedTrace, *, quickly: bool = False) -> None:
        """With ``quickly``, a long trace gets sketches of plans, which may overstate the time."""
        self.saved = saved
        self.sketches = quickly and len(saved.trace.operators) > _LONGEST_PLANNED_IN_FULL
        with _checked():
            self._engine = _adapter.load_planner().Forecaster(
                saved.trace,
                on_cpu=saved.device == "cpu",
                budget=saved.budget_bytes,
                limit=saved.limits.memory_bytes,
                headroom=saved.run.headroom_bytes if saved.run else 0,
                released_code=saved.run.released_code_bytes if saved.run else 0,
                sketch=self.sketches,
            )
        # csrc/plan/forecaster.h describes these.
        self.demand: list[int] = self._engine.demand()
        self.overhead: int = self._engine.overhead()
        self.roomy_peak: int = self._engine.roomy_peak()
        self.roomy_budget: int = self._engine.roomy_budget()

    def smallest_budget(self, limits: Limits) -> int:
        run = self.saved.run
        with _checked():
            modelled = self._engine.smallest_budget(limits)
        smallest = _whole_mib(max(modelled, run.smallest_budget_bytes if run else 0))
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
        with _checked():
            step = self._engine.predict(budget, limits)
        run = self.saved.run
        return Forecast(
            budget_bytes=budget,
            peak_bytes=step["peak_bytes"],
            seconds=step["seconds"],
            slowdown=step["seconds"] / step["roomy_seconds"] if step["roomy_seconds"] > 0 else 1.0,
            stall_seconds=step["stall_seconds"],
            replay_seconds=step["replay_seconds"],
            swapped_bytes=step["swapped_out_bytes"],
            recomputed_bytes=step["recomputed_bytes"],
            sliced_bytes=step["sliced_bytes"] + (run.sliced_bytes if run else 0),
        )


def _checked() -> contextlib.AbstractContextManager[None]:
    return as_plan_error("the trace is inconsistent", "Save it again.")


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
