"""Operators on tiny tensors, where dispatch is nearly all of the cost. It shows the hook's."""

import statistics
import time
from typing import Any

import torch

from benchmarks.results import Spec
from benchmarks.workloads import Workload

_SAMPLES = 15
_LOOPS_A_SAMPLE = 1000
_OPERATORS_A_LOOP = 3


def import_dependencies(workload: Workload) -> None:
    """It needs only torch."""


class Loop:
    def __init__(self, spec: Spec, workload: Workload, device: torch.device, session: Any) -> None:
        self._operand = torch.ones(4, device=device)
        self._session = session

    def step(self) -> float:
        """Return the time of one operator."""
        seconds = statistics.median(self._sample() for _ in range(_SAMPLES))
        return seconds / (_LOOPS_A_SAMPLE * _OPERATORS_A_LOOP)

    def _sample(self) -> float:
        operand, start = self._operand, time.perf_counter()
        for _ in range(_LOOPS_A_SAMPLE):
            # One operator that allocates, one that writes in place and one that aliases.
            torch.add(operand, operand).mul_(operand).view(2, 2)
        # Timed too, since work put off to the end of a step is still a cost of its operators.
        if self._session is not None:
            self._session.step()
        return time.perf_counter() - start
