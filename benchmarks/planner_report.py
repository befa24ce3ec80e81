"""The planner's results, as tables."""

import statistics
from collections.abc import Sequence

from benchmarks.planner import MAX_GAP
from benchmarks.results import PlanningTime, PlanQuality
from benchmarks.text import mebibytes, section


def describe_planning_times(results: Sequence[PlanningTime]) -> str:
    return section(
        "Planning a synthetic transformer's step. The time to plan is real; the step is simulated.",
        ["operators", "disk", "time to plan", "an operator", "fits", "simulated step over roomy"],
        [
            [
                f"{result.operators:,}",
                result.disk,
                f"{result.seconds:.3f} s",
                f"{result.seconds / result.operators * 1e6:.1f} us",
                "yes" if result.fits else "no",
                f"{result.simulated_ratio:.3f}x",
            ]
            for result in results
        ],
    )


def describe_plan_qualities(results: Sequence[PlanQuality]) -> str:
    disks = dict.fromkeys(result.disk for result in results)
    return section(
        "Simulated plans for small traces, over a lower bound from HiGHS. Where it is not proved\n"
        "optimal, the gap may be overstated. Overhead is the plans' time above a roomy step.",
        ["disk", "plans", "proved", "mean gap", "worst gap", "overhead", "gap's share of overhead"],
        [
            _quality_cells(disk, [result for result in results if result.disk == disk])
            for disk in disks
        ]
        + ([_quality_cells("all", results)] if results else []),
    )


def describe_outliers(results: Sequence[PlanQuality]) -> str:
    return section(
        f"Simulated plans that do not fit, are more than {MAX_GAP:.0%} off, or beat the bound.",
        ["seed", "operators", "limit", "disk", "plan over roomy", "bound over roomy", "gap"],
        [
            [
                str(result.seed),
                str(result.operators),
                mebibytes(result.memory_bytes),
                result.disk,
                _over_roomy(result.planned_seconds, result),
                _over_roomy(result.bound_seconds, result)
                + ("" if result.is_proved else " or more"),
                "BEATS THE BOUND" if result.beats_bound else _percent(result.gap),
            ]
            for result in results
            if result.beats_bound
            or (result.bound_seconds is not None and (result.gap is None or result.gap > MAX_GAP))
        ],
    )


def _quality_cells(disk: str, results: Sequence[PlanQuality]) -> list[str]:
    compared = [result for result in results if result.gap is not None]
    if not compared:
        return [disk, "0"]
    gaps = [result.gap or 0.0 for result in compared]
    planned = sum(result.planned_seconds or 0.0 for result in compared)
    bound = sum(result.bound_seconds or 0.0 for result in compared)
    roomy = sum(result.roomy_seconds for result in compared)
    has_overhead = planned > roomy * (1 + 1e-6)
    return [
        disk,
        str(len(compared)),
        str(sum(result.is_proved for result in compared)),
        _percent(statistics.mean(gaps)),
        _percent(max(gaps)),
        _percent(planned / roomy - 1),
        _percent((planned - bound) / (planned - roomy) if has_overhead else None),
    ]


def _over_roomy(seconds: float | None, result: PlanQuality) -> str:
    return "does not fit" if seconds is None else f"{seconds / result.roomy_seconds:.3f}x"


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:z.1%}"
