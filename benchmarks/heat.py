"""A heat: training jobs that take turns step by step. One that fails does not end the others."""

import contextlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from benchmarks.job import Command, Job, JobError, Turn
from benchmarks.progress import Progress
from benchmarks.protocol import Report
from benchmarks.results import WARMUP_STEPS, Run

LEAVE_OUT_RATIO = 2.0

_T = TypeVar("_T")


def pack(
    groups: Sequence[Sequence[str]], sizes: Mapping[str, float], room: float
) -> list[list[int]]:
    """Deal the groups' indices into heats. A member that two groups of a heat share runs once.

    Each group, the longest first, joins the heat to which it adds least without going over `room`.
    """
    heats: list[list[int]] = []

    def size(indices: Sequence[int]) -> float:
        return sum(sizes[name] for name in {name for index in indices for name in groups[index]})

    for index in sorted(range(len(groups)), key=lambda index: -len(groups[index])):
        open_heats = [heat for heat in heats if size([*heat, index]) <= max(room, size(heat))]
        if open_heats:
            min(open_heats, key=lambda heat: size([*heat, index]) - size(heat)).append(index)
        else:
            heats.append([index])
    return heats


def run_heat(
    commands: Sequence[Command],
    *,
    steps: int,
    progress: Progress,
    pacers: Mapping[Command, Command] | None = None,
) -> dict[Command, Run | JobError]:
    """A job that has a pacer is left out once it is `LEAVE_OUT_RATIO` times slower, warmed up."""
    outcomes: dict[Command, Run | JobError] = {}
    turns: dict[Command, list[Turn]] = {command: [] for command in commands}

    with contextlib.ExitStack() as stack:
        jobs = {
            command: stack.enter_context(contextlib.closing(Job(command))) for command in commands
        }

        def end(command: Command, outcome: Run | JobError) -> None:
            outcomes[command] = outcome
            jobs.pop(command).close()

        def each(action: Callable[[Job], _T]) -> dict[Command, _T]:
            answers = {}
            for command, job in list(jobs.items()):
                try:
                    answers[command] = action(job)
                except JobError as error:
                    end(command, error)
            return answers

        each(Job.wait_until_stopped)
        for step in range(1, steps + 1):
            latest = each(Job.take_turn)
            progress.step(step, [command.label for command in latest], list(latest.values()))
            for command, turn in latest.items():
                turns[command].append(turn)
            for command, pacer in (pacers or {}).items():
                may_leave = WARMUP_STEPS < step < steps and command in jobs and pacer in jobs
                if may_leave and _is_far_behind(turns[command], turns[pacer]):
                    progress.note(f"{command.label} is left out after step {step}")
                    end(command, _collect(turns[command], None))
        for command, turn in each(Job.take_turn).items():
            outcomes[command] = _collect(turns[command], turn.report)
    return outcomes


def _is_far_behind(turns: Sequence[Turn], pacer: Sequence[Turn]) -> bool:
    ratios = [own.seconds / other.seconds for own, other in zip(turns, pacer, strict=True)]
    return statistics.median(ratios[WARMUP_STEPS:]) > LEAVE_OUT_RATIO


def _collect(steps: Sequence[Turn], outcome: Report | None) -> Run:
    last = steps[-1].report
    return Run(
        base_bytes=last["base_bytes"],
        peak_bytes=(outcome or last)["peak_bytes"],
        step_seconds=[step.seconds for step in steps],
        losses=[step.report["loss"] for step in steps],
        digests=outcome["digests"] if outcome else {},
        total_stats=outcome["stats"] if outcome else None,
        last_step_stats=last["stats"],
        prediction=outcome["prediction"] if outcome else None,
        left_out=outcome is None,
    )
