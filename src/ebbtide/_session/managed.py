"""One device's part in a session."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from ebbtide import planning
from ebbtide._session.devices import cap_switch, total_device_bytes
from ebbtide._session.setup import Setup
from ebbtide._session.stats import Counters, Stats
from ebbtide._system.limits import available_bytes
from ebbtide._torch import replaced_kernels, storages
from ebbtide._trace.planner import consult
from ebbtide._trace.recording import trace_of

if TYPE_CHECKING:
    from ebbtide import _engine


class ManagedDevice:
    """Adds the device to the engine's session. Its statistics outlast ``close``."""

    def __init__(self, engine: "_engine.Session", setup: Setup) -> None:
        self.setup = setup
        self.device = setup.device
        self.is_announced = False
        # Where the budget came to the device after the program had begun.
        self._peak_before = self.excess_before = 0
        options = setup.prepare_engine()
        capped = not setup.on_cpu and setup.own_cap is None
        self._switch_cap = cap_switch(setup.device) if capped else None
        self._index = engine.add(str(setup.device), options)
        self._engine: _engine.Session | Stats = engine

    @property
    def engine(self) -> "_engine.Session":
        assert not isinstance(self._engine, Stats)
        return self._engine

    @property
    def budget(self) -> int:
        return self.stats().budget_bytes

    def resize(self, setup: Setup) -> None:
        """Take its budget, or raise ``BudgetError`` and keep the old one."""
        self.engine.resize(self._index, setup.budget, setup.most, setup.own_cap)
        self.setup = setup

    def grow_to(self, size: int) -> bool:
        """Return whether the budget is that large now, which only ``"min"`` can become."""
        if self.budget < size <= self.setup.most:
            self.resize(dataclasses.replace(self.setup, budget=size))
        return size <= self.budget

    def note_peak_before(self, peak: int) -> None:
        self._peak_before = peak
        self.excess_before = 0 if self.grow_to(peak) else peak - self.budget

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
            consult(self.setup.planner, self.engine, self._index, trace_of)

    def stats(self) -> Stats:
        if isinstance(self._engine, Stats):
            return self._engine
        total, last_step, present, prediction = self._engine.stats(self._index)
        total["peak_bytes"] = max(total["peak_bytes"], self._peak_before)
        total["over_budget_bytes"] = max(total["over_budget_bytes"], self.excess_before)
        return Stats(
            **total,
            last_step=Counters(**last_step),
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
