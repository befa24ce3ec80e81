"""The ways of training a workload that are compared, and their targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str

    # A case with a share trains inside an `ebbtide.Session`, which also gets `session_options`.
    share: float | None = None
    session_options: Mapping[str, Any] = field(default_factory=dict)

    checkpointing: bool = False
    activation_memory_budget: float | None = None

    # Tuned malloc is faster and plain malloc is smaller, so a peer is measured under each and
    # shown at its best: the time from a tuned run, the peak from a plain one.
    is_peer: bool = False

    max_ratio: float | None = None
    max_ratio_if_steps_vary: float | None = None
    must_move_nothing: bool = False

    def applies_to(self, workload: Workload) -> bool:
        return workload.has_checkpointing or not self.checkpointing

    def ratio_target(self, workload: Workload) -> float | None:
        if workload.steps_vary and self.max_ratio_if_steps_vary is not None:
            return self.max_ratio_if_steps_vary
        return self.max_ratio


STOCK = Case(name="stock")
QUARTER = Case(name="quarter", share=0.25, max_ratio=1.10, max_ratio_if_steps_vary=1.15)

_ALL = (
    STOCK,
    QUARTER,
    Case(name="roomy", share=1.5, max_ratio=1.03, must_move_nothing=True),
    Case(name="checkpoint", checkpointing=True, is_peer=True),
    Case(name="compile", activation_memory_budget=0.25, is_peer=True),
)

CASES = {case.name: case for case in _ALL}
