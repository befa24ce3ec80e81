"""Earlier runs of stock and its peers under plain malloc, which only give a peak and a budget."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.machine import package_version
from benchmarks.results import Run
from benchmarks.workloads import Workload


class RunCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, workload: Workload, case: Case) -> Run | None:
        try:
            return Run(**json.loads(self._path(workload, case).read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, workload: Workload, case: Case, run: Run) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path(workload, case).write_text(json.dumps(asdict(run)))

    def _path(self, workload: Workload, case: Case) -> Path:
        identity = (workload, case, package_version("torch"), package_version("transformers"))
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
        return self._folder / f"{workload.name}-{case.name}-{key}.json"
