"""Plan synthetic traces in this process, and report each as a line of JSON.

The harness starts it. It also runs alone, for a profiler:

    python -m benchmarks.planner_worker planning-time
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from benchmarks.planner import MAX_GAP, OPERATOR_COUNTS, PLAN_QUALITY, PLANNING_TIME
from benchmarks.protocol import Report, add_protocol_argument, serve
from benchmarks.results import PlanningTime, PlanQuality
from benchmarks.traces import largest_need, roomy_peak, small_trace, transformer_trace
from ebbtide.planning import Limits, make_plan, simulate

_NO_DISK = {"disk_bytes": 0}

_TIMED_DISKS: Mapping[str, Mapping[str, Any]] = {
    "fast": {"write_speed": 2e9, "read_speed": 2e9},
    "slow": {"write_speed": 2e9, "read_speed": 2e9, "bandwidth": 50e6},
    "none": _NO_DISK,
}
_TIMED_SHARE = 0.35
_REPEATS = 3

# The small traces make about 2 GB of activations a second.
_SOLVED_DISKS: Mapping[str, Mapping[str, Any]] = {
    "none": _NO_DISK,
    "slow": {"write_speed": 1e9, "read_speed": 1e9, "bandwidth": 0.2e9},
    "middling": {"write_speed": 0.8e9, "read_speed": 1.2e9},
    "fast": {"write_speed": 4e9, "read_speed": 4e9},
}
# The bound ignores these, so with any other value the gap would not be the planner's.
_NO_COSTS: Mapping[str, Any] = dict.fromkeys(
    ("latency", "cost_per_transfer", "cost_per_byte", "cost_per_drop"), 0.0
)
_SEEDS = range(12)
# Of the way from the largest operator's need to the peak with everything kept.
_SOLVED_SHARES = (0.35, 0.65)
# A bound that is too weak to judge the plan gets the longer search.
_SOLVER_SECONDS = (3.0, 60.0)


def planning_times() -> Iterator[PlanningTime]:
    make_plan(transformer_trace(0), Limits(memory_bytes=1))  # Loads the engine.
    for count in OPERATOR_COUNTS:
        trace = transformer_trace(count)
        memory_bytes = int(_TIMED_SHARE * roomy_peak(trace))
        for disk, settings in _TIMED_DISKS.items():
            limits = Limits(memory_bytes=memory_bytes, **settings)
            seconds = []
            for _ in range(_REPEATS):
                start = time.perf_counter()
                plan = make_plan(trace, limits)
                seconds.append(time.perf_counter() - start)
            prediction = simulate(trace, limits, plan)
            yield PlanningTime(
                disk=disk,
                nominal_operators=count,
                operators=len(trace.operators),
                seconds=statistics.median(seconds),
                fits=prediction.peak_bytes <= memory_bytes,
                simulated_ratio=prediction.seconds / prediction.roomy_seconds,
            )


def plan_qualities() -> Iterator[PlanQuality]:
    from benchmarks.optimum import fastest_step  # Here, because only this needs HiGHS.

    for seed, share, disk in itertools.product(_SEEDS, _SOLVED_SHARES, _SOLVED_DISKS):
        trace = small_trace(seed)
        least, most = largest_need(trace), roomy_peak(trace)
        memory_bytes = least + int(share * (most - least))
        limits = Limits(memory_bytes=memory_bytes, **_SOLVED_DISKS[disk], **_NO_COSTS)
        prediction = simulate(trace, limits, make_plan(trace, limits))
        for seconds in _SOLVER_SECONDS:
            minimum = fastest_step(trace, limits, seconds=seconds)
            if minimum is None or minimum.is_proved:
                break
            if prediction.seconds <= (1 + MAX_GAP) * minimum.bound:
                break
        yield PlanQuality(
            seed=seed,
            operators=len(trace.operators),
            disk=disk,
            memory_bytes=memory_bytes,
            roomy_seconds=sum(operator.seconds for operator in trace.operators),
            planned_seconds=prediction.seconds if prediction.peak_bytes <= memory_bytes else None,
            bound_seconds=None if minimum is None else minimum.bound,
            is_proved=minimum is None or minimum.is_proved,
        )


def _reports(name: str) -> Iterator[Report]:
    """An empty report when set up, and another at the end."""
    yield {}
    yield from map(asdict, planning_times() if name == PLANNING_TIME else plan_qualities())
    yield {}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planner_worker",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("case", choices=[PLANNING_TIME, PLAN_QUALITY])
    add_protocol_argument(parser)
    arguments = parser.parse_args()
    serve(_reports(arguments.case), arguments.report_fd)


if __name__ == "__main__":
    main()
