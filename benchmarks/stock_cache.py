"""Stock memory from earlier runs, for those who tune and would rather not measure it again."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.machine import package_version
from benchmarks.results import StockMemory
from benchmarks.workloads import Workload


class StockCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, workload: Workload) -> StockMemory | None:
        try:
            return StockMemory(**json.loads(self._path(workload).read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, workload: Workload, memory: StockMemory) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path(workload).write_text(json.dumps(asdict(memory)))

    def _path(self, workload: Workload) -> Path:
        identity = (workload, package_version("torch"), package_version("transformers"))
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
        return self._folder / f"{workload.name}-{key}.json"
