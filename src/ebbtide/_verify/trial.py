"""Running a program's first steps in processes of its own, and what came of that."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ebbtide._launch.job import Job
from ebbtide._launch.program import Program
from ebbtide._system.procfs import descendants

_POLL_SECONDS = 0.1
# For ranks that have not begun to train when another is done. They may be on another machine.
_SECONDS_FOR_RANKS = 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    program: Program
    steps: int
    steps_by: str  # "optimizer" or "backward".
    seed: int
    deterministic: bool
    options: dict[str, Any]  # A session's. With no budget, there is no session.


@dataclasses.dataclass(kw_only=True)
class Trial:
    """Of one process, or of all together."""

    # For each step, its tensors' names and digests, in the order in which training makes them.
    steps: list[list[tuple[str, str]]] = dataclasses.field(default_factory=list)
    # The step, place and answer of the program's first questions about a device's memory.
    readings: list[tuple[int, str, int]] = dataclasses.field(default_factory=list)
    name: str = ""  # Of the process, the same in each trial.
    ranks: int = 0  # Of its job on this machine, once it has begun to train.
    is_done: bool = False
    base_bytes: int = 0  # Once torch is imported.
    peak_bytes: int = 0
    swapped_bytes: int = 0
    recomputed_bytes: int = 0
    sliced_bytes: int = 0
    failure: str | None = None  # Why it ended badly, before its last step.
    cannot_start: bool = False  # The failure is in how it was asked for, and not in the training.
    out_of_memory: bool = False
    needed_bytes: int = 0  # From a BudgetError.

    @property
    def has_moved(self) -> bool:
        return self.swapped_bytes + self.recomputed_bytes + self.sliced_bytes > 0


def steps_file(answer: Path) -> Path:
    """Beside a process's answer. It has a line of JSON for each step."""
    return answer.with_suffix(".steps")


def run_trial(request: Request, budget: str | None) -> Trial:
    """The program's output goes to standard error, and it gets no input."""
    environment = {"PYTHONHASHSEED": str(request.seed), **os.environ}
    if request.deterministic:
        environment.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options = request.options | {"budget": budget}
    with tempfile.TemporaryDirectory(prefix="ebbtide-verify-") as folder:
        asked = {"folder": folder, "request": dataclasses.asdict(request) | {"options": options}}
        job = Job(options, "verify", handler="ebbtide._verify.subject", request=asked)
        try:
            status = _run(request.program.command(), environment | job.variables(), Path(folder))
        except OSError as error:
            return Trial(failure=f"OSError: can't run the program: {error}", cannot_start=True)
        trial = _together(_answers(Path(folder), with_steps=True))
    if status and trial.failure is None:
        trial.out_of_memory = status == -signal.SIGKILL
        trial.failure = f"exit code {status}"
        if status < 0:
            trial.failure = f"signal {-status} ({signal.strsignal(-status)})"
    return trial


def _run(command: list[str], environment: dict[str, str], folder: Path) -> int | None:
    """None if it was ended: abruptly, so that no exit handler saves the half-trained model."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, env=environment) as process:
        try:
            waited = 0.0
            while True:
                answers = _answers(folder, with_steps=False)
                waited += _POLL_SECONDS * any(each.is_done for each in answers)
                if _is_over(answers, awaits_ranks=waited < _SECONDS_FOR_RANKS):
                    return None
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(_POLL_SECONDS)
        finally:
            for pid in [process.pid, *descendants(process.pid)] if process.poll() is None else []:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)


def _is_over(answers: list[Trial], *, awaits_ranks: bool) -> bool:
    training = [each for each in answers if each.ranks > 0]
    done = [each for each in training if each.is_done]
    # Other ranks would wait for ever for one that was refused.
    return any(each.is_done and each.failure for each in answers) or (
        len(done) == len(training) >= max((each.ranks for each in done if awaits_ranks), default=1)
    )


def _answers(folder: Path, *, with_steps: bool) -> list[Trial]:
    answers = []
    for path in folder.glob("*.json"):
        answers.append(answer := Trial(**json.loads(path.read_text())))
        if with_steps and steps_file(path).exists():
            *whole_lines, _ = steps_file(path).read_text().split("\n")
            answer.steps = list(map(json.loads, whole_lines))
    return sorted(answers, key=lambda answer: answer.name)


def _together(answers: list[Trial]) -> Trial:
    training = [each for each in answers if each.steps]
    failed = [each for each in answers if each.failure is not None]
    # A launcher fails because its child has.
    cause = max(failed, key=lambda each: (each.needed_bytes, each.ranks), default=Trial())
    steps: list[list[tuple[str, str]]] = []
    for answer in training:
        place = f" of {answer.name}" if len(training) > 1 else ""
        steps += [[] for _ in answer.steps[len(steps) :]]
        for together, tensors in zip(steps, answer.steps, strict=False):
            together += [(name + place, digest) for name, digest in tensors]
    return dataclasses.replace(
        cause,
        steps=steps,
        readings=[reading for each in answers for reading in each.readings],
        base_bytes=max((each.base_bytes for each in training), default=0),
        peak_bytes=max((each.peak_bytes for each in training), default=0),
        swapped_bytes=sum(each.swapped_bytes for each in training),
        recomputed_bytes=sum(each.recomputed_bytes for each in training),
        sliced_bytes=sum(each.sliced_bytes for each in training),
    )
