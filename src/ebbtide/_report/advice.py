"""Plain words on what limits a run."""

import collections
from collections.abc import Iterator, Sequence

from ebbtide._base.sizes import format_size
from ebbtide._report.step import Step
from ebbtide._trace.forecast import Forecast, Forecaster, caveats

_NOTICEABLE = 0.03  # Of a step.


def totals(step: Step) -> tuple[collections.Counter[str], dict[str, float]]:
    """The bytes and the seconds of each activity. A stall within a replay counts as a stall."""
    sizes: collections.Counter[str] = collections.Counter()
    seconds = {"stall": 0.0, "replay": 0.0}
    stalls: list[tuple[float, float]] = []
    for event in step.events:
        sizes[event.activity] += event.size
        if event.activity == "stall":
            stalls.append((event.start, event.end - event.start))
            seconds["stall"] += event.end - event.start
        elif event.activity == "replay":
            seconds["replay"] += event.end - event.start
            while stalls and stalls[-1][0] >= event.start:
                seconds["replay"] -= stalls.pop()[1]
    return sizes, seconds


def advise(
    step: Step, forecaster: Forecaster, curve: Sequence[Forecast], smallest: int
) -> list[str]:
    notes = [*_on_the_run(step, forecaster), *_on_other_budgets(step, curve, smallest)]
    run = step.saved.run
    if run is None:
        notes.append("The trace does not say what happened, so times are those of a roomy step.")
    elif not run.events_complete:
        notes.append("The step moved more storages than a trace holds. Later moves are not shown.")
    if forecaster.sketches:
        notes.append(
            "The trace is long, so the curve comes from quick plans and may overstate the time. "
            "`ebbtide plan` plans in full."
        )
    return notes + caveats(step.saved, assumes_link=step.saved.limits.disk_bytes != 0)


def _on_the_run(step: Step, forecaster: Forecaster) -> Iterator[str]:
    saved, run = step.saved, step.saved.run
    if run is None:
        return
    if run.error is not None:
        yield f"The step ended in a BudgetError: {run.error.removeprefix('ebbtide: ')}"
        return
    if run.peak_bytes > saved.budget_bytes:
        yield (
            f"The peak was {format_size(run.peak_bytes - saved.budget_bytes)} over the budget, "
            "through memory that can be neither moved nor refused. Leave room for it."
        )
    sizes, seconds = totals(step)
    stall, replay = (seconds[name] / max(run.seconds, 1e-9) for name in ("stall", "replay"))
    link = "disk" if saved.device == "cpu" else "link to the host"
    if run.sliced_bytes:
        yield (
            f"{format_size(run.sliced_bytes)} of results were computed in blocks of rows, and were "
            "never whole. The memory with no budget leaves them out."
        )
    if not sizes["swap_out"] + sizes["swap_in"] + sizes["drop"]:
        if not run.sliced_bytes:
            yield "The step fits in its budget, so nothing was moved or recomputed."
    elif stall < _NOTICEABLE and replay < _NOTICEABLE:
        yield (
            f"Computing limits this run: it waits for {stall:.1%} of the step, and recomputes for "
            f"{replay:.1%}. Transfers can still slow the operators that they run beside."
        )
    if stall >= _NOTICEABLE:
        capped = saved.limits.bandwidth is not None
        remedy = "a higher disk_bandwidth" if capped else f"a faster {link}"
        remedy += "" if saved.limits.recompute else ", recompute=True"
        yield (
            f"The program waits for the {link} for {stall:.0%} of the step, which moves "
            f"{format_size(sizes['swap_out'] + sizes['swap_in'])}. What helps is {remedy}, or a "
            "larger budget."
        )
    if replay >= _NOTICEABLE:
        remedy = "a disk" if saved.limits.disk_bytes == 0 else f"a faster {link}"
        yield (
            f"Recomputing {format_size(sizes['rebuild'])} takes {replay:.0%} of the step. With "
            f"{remedy} or a larger budget, less is recomputed."
        )
    rescues = sum(e.reason == "rescue" and e.activity in ("swap_out", "drop") for e in step.events)
    if rescues and saved.plan is None:
        yield "The step had no plan yet. Steps that repeat its operators get one, and are faster."
    elif rescues:
        yield f"{rescues:,} evictions were not planned, as when a step differs from those before."
    if run.overhead_bytes > saved.budget_bytes / 2 and forecaster.roomy_peak > saved.budget_bytes:
        yield (
            f"{format_size(run.overhead_bytes)} of the budget is not large tensors, and cannot be "
            "moved. So a slightly larger budget gives tensors much more room."
        )
    if run.written_bytes and run.seconds > 0:
        hourly = format_size(int(run.written_bytes * 3600 / max(run.seconds, 1e-9)))
        yield f"At this pace it writes {hourly} to disk an hour. disk_bandwidth caps the wear."


def _on_other_budgets(step: Step, curve: Sequence[Forecast], smallest: int) -> Iterator[str]:
    text = f"The smallest workable budget is about {format_size(smallest)}."
    cheap = [each for each in curve if each.slowdown is not None and each.slowdown <= 1.05]
    if cheap and step.operators:
        text += f" From {format_size(cheap[0].budget_bytes)} on, a step should lose under 5%."
    yield text
