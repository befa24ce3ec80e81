"""Measure what a session adds to each operator, against a process that never loaded ebbtide."""

from benchmarks.job import Command, JobError, started, take_turns
from benchmarks.progress import Progress
from benchmarks.results import Failure, HookCost, Spread

HOOK = "hook"
MAX_ADDED_MICROSECONDS = 0.3

# Many short turns, so that a burst of noise spoils few of the pairs.
_ROUNDS = 60


def measure_hook(progress: Progress) -> HookCost | Failure:
    arguments = ("-m", "benchmarks.hook_worker", f"--rounds={_ROUNDS}")
    commands = [
        Command(label="stock", arguments=arguments),
        Command(label="session", arguments=(*arguments, "--session")),
    ]
    progress.begin(HOOK, [command.label for command in commands])
    try:
        with started(*commands) as jobs:
            pairs = [
                (stock.report["microseconds"], session.report["microseconds"])
                for stock, session in take_turns(jobs, _ROUNDS)
            ]
    except JobError as error:
        return Failure(workload="operators", case=HOOK, error=str(error))
    return HookCost(
        stock=Spread.after_warmup([stock for stock, _ in pairs]),
        session=Spread.after_warmup([session for _, session in pairs]),
        added=Spread.after_warmup([session - stock for stock, session in pairs]),
    )
