"""Measure the planner on synthetic traces, in a worker, since importing it loads torch."""

from benchmarks.job import Command, JobError, started
from benchmarks.progress import Progress
from benchmarks.results import Failure, PlanningTime, PlanQuality, Result

PLANNING_TIME = "planning-time"
PLAN_QUALITY = "plan-quality"

OPERATOR_COUNTS = (1_000, 10_000, 100_000)
TIMED_OPERATORS = 10_000
MAX_PLANNING_SECONDS = 1.0
# Near-linear: from there to the longest trace, the time for each operator at most doubles.
MAX_GROWTH_PER_OPERATOR = 2.0
MAX_GAP = 0.05


def measure_planner(name: str, progress: Progress) -> list[Result]:
    kind = PlanningTime if name == PLANNING_TIME else PlanQuality
    command = Command(label=name, arguments=("-m", "benchmarks.planner_worker", name))
    results: list[Result] = []
    progress.begin("planner", [name])
    try:
        with started(command) as [job]:
            while report := job.take_turn().report:
                results.append(kind(**report))
                if progress.verbose:
                    progress.note(", ".join(f"{key} {value}" for key, value in report.items()))
    except JobError as error:
        results.append(Failure(workload="planner", case=name, error=str(error)))
    return results
