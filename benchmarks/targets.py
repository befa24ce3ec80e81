"""Hold figures against their targets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks import planner
from benchmarks.cases import Case, Entry, Forecast, Race
from benchmarks.copies import GROUP_SWAP, MIN_REDUCTION
from benchmarks.hook import HOOK, MAX_ADDED_MICROSECONDS
from benchmarks.results import (
    CopyCounts,
    Failure,
    ForecastResult,
    HookCost,
    PlanningTime,
    PlanQuality,
    RaceResult,
    Result,
    Row,
    only,
)
from benchmarks.suite import SWEEP, SWEEP_MAX_BEST_RATIO
from benchmarks.text import mebibytes
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True, kw_only=True)
class Verdict:
    subject: str
    target: str
    figure: str
    met: bool
    # About speed or an estimate, and not about a promise, so it never fails the command.
    is_advisory: bool = False


def judge(results: Sequence[Result], entries: Mapping[str, Entry]) -> list[Verdict]:
    """Only ebbtide has targets. The other cases are there for scale."""
    verdicts: list[Verdict] = []
    for result in results:
        if isinstance(result, HookCost):
            verdicts.append(_judge_hook(result))
        elif isinstance(result, CopyCounts):
            verdicts += _judge_copies(result)
        elif not isinstance(result, PlanningTime | PlanQuality):
            verdicts += _judge_entry(result, entries.get(result.case))
    verdicts += _judge_sweeps(only(RaceResult, results))
    verdicts += _judge_planning_times(only(PlanningTime, results))
    verdicts += _judge_plan_qualities(only(PlanQuality, results))
    return verdicts


def _judge_entry(
    result: Row | RaceResult | ForecastResult | Failure, entry: Entry | None
) -> Iterator[Verdict]:
    match result, entry:
        case Row() as row, Case() as case:
            yield from _judge_row(row, case)
        case RaceResult() as outcome, Race() as race:
            yield _judge_race(outcome, race)
        case ForecastResult() as figures, Forecast() as forecast:
            yield from _judge_forecast(figures, forecast)
        case Failure(), _ if not isinstance(entry, Case) or entry.is_ours:
            subject = f"{result.workload} {result.case}"
            yield Verdict(subject=subject, target="runs", figure="failed", met=False)


def _judge_row(row: Row, case: Case) -> Iterator[Verdict]:
    if not case.is_ours:
        return
    verdict = partial(Verdict, subject=f"{row.workload} {row.case}")
    if row.budget_bytes is not None:
        yield verdict(
            target=f"peak at most {mebibytes(row.budget_bytes)}",
            figure=mebibytes(row.peak_bytes),
            met=row.peak_bytes <= row.budget_bytes,
        )
    same = "losses identical, left out" if row.run.left_out else "identical"
    yield verdict(
        target="bit-identical",
        figure=f"{', '.join(row.differences)} differ" if row.differences else same,
        met=not row.differences,
    )
    if case.must_move_nothing:
        assert row.run.total_stats is not None
        counters = ("swapped_out_bytes", "swapped_in_bytes", "dropped_bytes")
        moved = sum(row.run.total_stats[name] for name in counters)
        yield verdict(target="no byte moved", figure=mebibytes(moved), met=moved == 0)
    if (limit := case.ratio_target(WORKLOADS[row.workload])) is not None:
        yield verdict(
            target=f"step at most {limit:.2f}x",
            figure=f"{row.ratio.median:.3f}x" + ("" if row.took_turns else " *"),
            met=row.ratio.median <= limit,
            is_advisory=True,
        )
    if case.max_first_step is not None:
        yield verdict(
            target=f"first step at most {case.max_first_step:g}x a later one",
            figure=f"{row.run.first_over_later:.2f}x",
            met=row.run.first_over_later <= case.max_first_step,
            is_advisory=True,
        )


def _judge_race(result: RaceResult, race: Race) -> Verdict:
    ratio = result.ratios[result.best_rival].median
    rival = result.best_rival if len(race.rivals) == 1 else "the better rival"
    return Verdict(
        subject=f"{result.workload} {result.case}",
        target=f"step at most {race.max_ratio:.2f}x {rival}",
        figure=f"{ratio:.3f}x {result.best_rival}" + ("" if result.took_turns else " *"),
        met=ratio <= race.max_ratio,
        is_advisory=True,
    )


def _judge_sweeps(results: Sequence[RaceResult]) -> Iterator[Verdict]:
    """A part of the sweep can meet this target, but only all of it can miss it."""
    names = {race.name for race in SWEEP}
    for workload in dict.fromkeys(result.workload for result in results):
        ratios = {
            result.case: result.ratios[result.best_rival].median
            for result in results
            if result.workload == workload and result.case in names
        }
        if not ratios:
            continue
        best = min(ratios, key=ratios.__getitem__)
        if (met := ratios[best] <= SWEEP_MAX_BEST_RATIO) or ratios.keys() == names:
            yield Verdict(
                subject=f"{workload} sweep",
                target=f"at most {SWEEP_MAX_BEST_RATIO:.2f}x both rivals at some cap",
                figure=f"{ratios[best]:.3f}x in {best}",
                met=met,
                is_advisory=True,
            )


def _judge_forecast(result: ForecastResult, forecast: Forecast) -> Iterator[Verdict]:
    verdict = partial(Verdict, subject=f"{result.workload} {result.case}", is_advisory=True)
    yield verdict(
        target=f"peak within {forecast.max_peak_error:.0%}",
        figure=f"{result.peak_error:+.1%}",
        met=abs(result.peak_error) <= forecast.max_peak_error,
    )
    yield verdict(
        target=f"ratio within {forecast.max_ratio_error:.0%}",
        figure=f"{result.ratio_error:+.1%}" + ("" if result.took_turns else " *"),
        met=abs(result.ratio_error) <= forecast.max_ratio_error,
    )


def _judge_planning_times(results: Sequence[PlanningTime]) -> Iterator[Verdict]:
    timed_count, most = planner.TIMED_OPERATORS, max(planner.OPERATOR_COUNTS)
    for disk in dict.fromkeys(result.disk for result in results):
        verdict = partial(Verdict, subject=f"{planner.PLANNING_TIME}, disk: {disk}")
        by_count = {result.nominal_operators: result for result in results if result.disk == disk}
        fitting = sum(result.fits for result in by_count.values())
        yield verdict(
            target="plans fit", figure=f"{fitting} of {len(by_count)}", met=fitting == len(by_count)
        )
        if (timed := by_count.get(timed_count)) is None:
            continue
        yield verdict(
            target=f"under {planner.MAX_PLANNING_SECONDS:g} s for {timed_count:,} operators",
            figure=f"{timed.seconds:.3f} s",
            met=timed.seconds < planner.MAX_PLANNING_SECONDS,
            is_advisory=True,
        )
        if longest := by_count.get(most):
            growth = (longest.seconds / longest.operators) / (timed.seconds / timed.operators)
            yield verdict(
                target=f"at most {planner.MAX_GROWTH_PER_OPERATOR:g}x an operator for {most:,}",
                figure=f"{growth:.2f}x",
                met=growth <= planner.MAX_GROWTH_PER_OPERATOR,
                is_advisory=True,
            )


def _judge_plan_qualities(results: Sequence[PlanQuality]) -> Iterator[Verdict]:
    if not results:
        return
    verdict = partial(Verdict, subject=f"{planner.PLAN_QUALITY} (simulated)")
    below = sum(result.beats_bound for result in results)
    yield verdict(
        target="never below the lower bound", figure=f"{below} of {len(results)}", met=not below
    )
    possible = [result for result in results if result.bound_seconds is not None]
    gaps = [gap for result in possible if (gap := result.gap) is not None]
    yield verdict(
        target="fits wherever the bound does",
        figure=f"{len(gaps)} of {len(possible)}",
        met=len(gaps) == len(possible),
        is_advisory=True,
    )
    if gaps:
        within = sum(gap <= planner.MAX_GAP for gap in gaps)
        yield verdict(
            target=f"within {planner.MAX_GAP:.0%} of the optimum",
            figure=f"{within} of {len(gaps)}, worst {max(gaps):.1%}",
            met=within == len(gaps),
            is_advisory=True,
        )


def _judge_copies(counts: CopyCounts) -> Iterator[Verdict]:
    verdict = partial(Verdict, subject=f"{GROUP_SWAP} (emulated)")
    same = "identical" if counts.identical else "differ"
    yield verdict(target="bit-identical", figure=same, met=counts.identical)
    yield verdict(
        target=f"at least {MIN_REDUCTION}x fewer copies",
        figure=f"{counts.reduction:.1f}x",
        met=counts.reduction >= MIN_REDUCTION,
        is_advisory=True,
    )


def _judge_hook(cost: HookCost) -> Verdict:
    return Verdict(
        subject=HOOK,
        target=f"at most {MAX_ADDED_MICROSECONDS} us an operator",
        figure=f"{cost.added.median:.3f} us",
        met=cost.added.median <= MAX_ADDED_MICROSECONDS,
        is_advisory=True,
    )
