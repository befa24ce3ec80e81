"""One device's part in a session."""

from typing import TYPE_CHECKING, Any

import torch

from ebbtide import planning
from ebbtide._session.devices import cap_switch, total_device_bytes
from ebbtide._session.setup import Setup
from ebbtide._session.stats import Counters, Stats
from ebbtide._system.limits import available_bytes
from ebbtide._torch import replaced_kernels, storages
from ebbtide._trace.planner import consult

if TYPE_CHECKING:
    from ebbtide import _engine


class ManagedDevice:
    """Adds the device to the engine's session. Its statistics outlast ``close``."""

    def __init__(self, engine: "_engine.Session", setup: Setup) -> None:
        self.setup = setup
        self.device = setup.device
        self.budget = setup.own_cap or setup.budget
        self.peak_before = 0  # Where the budget came to the device after the program had begun.
        options = setup.prepare_engine()
        capped = not setup.on_cpu and setup.own_cap is None
        self._switch_cap = cap_switch(setup.device, setup.budget) if capped else None
        self._index = engine.add(str(setup.device), options)
        self._engine: _engine.Session | Stats = engine

    @property
    def engine(self) -> "_engine.Session":
        assert not isinstance(self._engine, Stats)
        return self._engine

    def enter(self, existing: list[torch.UntypedStorage] | None) -> None:
        """``existing`` are the live storages, unless the session knows them all already."""
        if existing is not None and not self.setup.on_cpu:
            # Any of the program's streams may still be at work on them.
            # Without the guard, torch 2.11 starts a context on the thread's current device.
            with torch.accelerator.device_index(self.device.index):
                torch.accelerator.synchronize(self.device)
        self.engine.enter(self._index, storages.addresses(existing or []), self._switch_cap)
        if self.setup.on_cpu:
            replaced_kernels.check()

    def is_replaying(self) -> bool:
        return self.engine.replaying(self._index)

    def has_record(self) -> bool:
        return self.engine.has_record(self._index)

    def last_record(self) -> dict[str, Any] | None:
        return self.engine.last_record(self._index)

    def ask_planner(self) -> None:
        if self.setup.planner is not None:
            consult(self.setup.planner, self.engine, self._index)

    def stats(self) -> Stats:
        if isinstance(self._engine, Stats):
            return self._engine
        total, last_step, present, prediction = self._engine.stats(self._index)
        total["peak_bytes"] = max(total["peak_bytes"], self.peak_before)
        return Stats(
            **self._with_overshoot(total),
            last_step=Counters(**self._with_overshoot(last_step)),
            budget_bytes=self.budget,
            device=str(self.device),
            **present,
            prediction=None if prediction is None else planning.Prediction(**prediction),
        )

    def close(self, room: int | None = None) -> None:
        """Bring back up to ``room`` bytes of tensors: by default, most of what is free."""
        try:
            self.engine.close(self._index, self._free_bytes() * 3 // 4 if room is None else room)
        finally:
            self._engine = self.stats()

    def _free_bytes(self) -> int:
        if self.setup.on_cpu:
            return available_bytes()
        return total_device_bytes(self.device) - torch.accelerator.memory_allocated(self.device)

    def _with_overshoot(self, counters: dict[str, Any]) -> dict[str, Any]:
        return {**counters, "over_budget_bytes": max(counters["peak_bytes"] - self.budget, 0)}
