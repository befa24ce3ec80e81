"""Running a program's first steps in a process of its own, and what came of that."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ebbtide._launch.program import Program


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    program: Program
    steps: int
    steps_by: str  # "optimizer" or "backward".
    seed: int
    deterministic: bool
    options: dict[str, Any]  # A session's. With a budget of None, there is no session.


@dataclasses.dataclass(kw_only=True)
class Trial:
    # For each step, its tensors' names and digests, in the order in which training makes them.
    steps: list[list[tuple[str, str]]] = dataclasses.field(default_factory=list)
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


def steps_file(answer: str | Path) -> Path:
    """Beside a trial's answer. It has a line of JSON for each step."""
    return Path(answer).with_name("steps")


def run_trial(request: Request, budget: str | None) -> Trial:
    """The program's output goes to standard error, and it gets no input."""
    request = dataclasses.replace(request, options=request.options | {"budget": budget})
    environment = {"PYTHONHASHSEED": str(request.seed), **os.environ}
    if request.deterministic:
        environment.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with tempfile.TemporaryDirectory(prefix="ebbtide-verify-") as folder:
        (asked := Path(folder, "request")).write_text(json.dumps(dataclasses.asdict(request)))
        (answer := Path(folder, "trial")).write_text("{}")
        steps_file(answer).touch()
        command = [sys.executable, "-m", "ebbtide._verify.subject", str(asked), str(answer)]
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=2, env=environment)
        trial = Trial(**json.loads(answer.read_text()))
        *whole_lines, _ = steps_file(answer).read_text().split("\n")
        trial.steps = list(map(json.loads, whole_lines))
    if status != 0 and trial.failure is None and len(trial.steps) < request.steps:
        trial.out_of_memory = status == -signal.SIGKILL
        trial.failure = f"exit code {status}"
        if status < 0:
            trial.failure = f"signal {-status} ({signal.strsignal(-status)})"
    return trial
