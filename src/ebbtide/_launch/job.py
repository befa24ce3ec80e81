"""What a command asks of a program's processes, and how its descendants inherit that."""

import json
import os
from typing import Any, NamedTuple

_VARIABLE = "_EBBTIDE_JOB"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


class Job(NamedTuple):
    options: dict[str, Any]  # A session's.
    source: str  # Of the budget.
    root: int = 0  # The process that `ebbtide run` started as.
    is_launcher: bool = False  # Whether that process is known not to train.
    ledger: tuple[str, str] | None = None
    trace: str | None = None
    report: str | None = None
    trace_step: int | None = None
    hint: str | None = None  # About a flag that the program was given.
    handler: str | None = None  # A module whose `start(job)` takes the place of a plain session.
    request: Any = None  # For that module.

    @staticmethod
    def inherited() -> "Job | None":
        text = os.environ.get(_VARIABLE)
        return Job(**json.loads(text)) if text else None

    def variables(self) -> dict[str, str]:
        """With these, Python runs our ``sitecustomize``, and that finds this job."""
        search_path = os.environ.get("PYTHONPATH")
        others = search_path.split(os.pathsep) if search_path else []
        folders = [_SITE, *(each for each in others if each != _SITE)]
        return {_VARIABLE: json.dumps(self._asdict()), "PYTHONPATH": os.pathsep.join(folders)}


def stop_inheritance() -> None:
    os.environ.pop(_VARIABLE, None)
