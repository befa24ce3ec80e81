"""A session around a whole program, whose budget goes to the devices that the program uses."""

from typing import Self

import torch

from ebbtide import _adapter
from ebbtide._base.budget_error import BudgetError
from ebbtide._base.errors import SpillError
from ebbtide._base.sizes import format_size
from ebbtide._session import log
from ebbtide._session.devices import (
    accelerator_type,
    may_have_accelerator,
    peak_so_far,
    resolve_devices,
)
from ebbtide._session.managed import ManagedDevice
from ebbtide._session.session import Session
from ebbtide._session.setup import prepare_process, resolve_setup
from ebbtide._session.stats import Counters, Stats
from ebbtide._system.limits import resolve_budget
from ebbtide._system.options import Options
from ebbtide._system.ranks import torchrun_local_rank
from ebbtide._torch import compiler, device_routes, dispatch

_CPU = torch.device("cpu")


def leaves_choice_open(device: object) -> bool:
    """Whether ``--device`` is missing, or names only the accelerator's type."""
    return device is None or (device == accelerator_type() and may_have_accelerator())


class FollowingSession(Session):
    """It starts no driver. Until it has a device, it describes the CPU and its counters are zero.

    Unless the options name a device, each accelerator gets the budget with its first large tensor,
    and keeps it. Until one does, the budget is on RAM: from the start if the machine has no
    accelerator, and else from when the program saves a large result on the CPU for backward. If
    they name only the accelerator's type, it takes no RAM, and no other index than ``LOCAL_RANK``.

    Args:
        whole_run: A device's peak from before it got the budget counts too.
        is_late: The program has run for a while already.
    """

    def __init__(self, options: Options, *, whole_run: bool, is_late: bool = False) -> None:
        self._whole_run = whole_run
        self._is_late = is_late
        self._configure(options)
        self._adapter = _adapter.load()
        self._open()

    def _configure(self, options: Options) -> None:
        """It changes nothing if an option is wrong."""
        arguments = dict(options.values)
        device = arguments.pop("device", None)
        named = [] if leaves_choice_open(device) else resolve_devices(device)
        self._idle_budget = resolve_setup(_CPU, **arguments, needs_disk=False).budget
        self.options, self._source, self._arguments = options, options.source, arguments
        self._named = named
        self._only_accelerator = device is not None
        self._waits = not named and may_have_accelerator()
        self._stats_in_ram: Stats | None = None  # Once the budget has left it.
        prepare_process()
        if self._waits:
            # Now, since the program may take these functions out of torch's modules.
            device_routes.watch()

    def reconfigure(self, options: Options) -> None:
        """If that fails, the old options stay. A change of any but the budget starts afresh."""
        before = self.options
        if options.values | {"budget": None} == before.values | {"budget": None}:
            self.budget = options.values.get("budget", "auto")
            self.options, self._source = options, options.source
            if before.values.get("budget") != options.values.get("budget"):
                for managed in self._managed:
                    log.announce(managed.setup, self._source)
            return
        devices = [each.device for each in self._managed]
        self._configure(options)
        try:
            self._restart(devices)
        except BaseException:
            self._configure(before)
            self._restart(devices)
            raise

    def _restart(self, devices: list[torch.device]) -> None:
        self._close(room=0)
        self._whole_run = False
        self._open()
        self.__enter__()
        for device in devices:
            self._on_first_use(str(device))

    def _resize(self, budget: int | str) -> None:
        idle = self._idle_budget if self._managed else resolve_budget(budget)
        super()._resize(budget)
        self._idle_budget = idle
        self._arguments["budget"] = budget
        self.options = self.options.updated({"budget": budget}, "session.budget")
        self._source = self.options.source

    @property
    def device(self) -> torch.device:
        return super().device if self._managed else _CPU

    def __enter__(self) -> Self:
        with Session._lock:
            super().__enter__()
            try:
                if not self._waits and not self._managed:
                    for device in self._named or [_CPU]:
                        self._take(device)
                self._watch()
            except BaseException:
                self._leave()
                raise
        return self

    def stats(self) -> Stats:
        if self._managed:
            return super().stats()
        return Stats(
            last_step=Counters(), budget_bytes=self._idle_budget, resident_bytes=0, spilled_bytes=0
        )

    def _summary(self) -> str:
        """The statistics, and where the budget went if they do not show that."""
        if not self._managed:
            unseen, advice = (
                (f"no large tensor on {self._wanted()}", "Leave out --device, or name another")
                if self._only_accelerator
                else (
                    "no large tensor on an accelerator, and saved no large result for backward",
                    "For a budget on RAM, pass --device cpu",
                )
            )
            return f"no memory was managed: the program put {unseen}. {advice}."
        lines = [super()._summary()]
        if self._waits and self.device == _CPU:
            lines.append("the budget was on RAM, since the program trained on the CPU")
        if (ram := self._stats_in_ram) is not None:
            lines.append(
                f"before {self.device} was used, the budget was on RAM: peak "
                f"{format_size(ram.peak_bytes)}, {format_size(ram.swapped_out_bytes)} swapped out, "
                f"{format_size(ram.dropped_bytes)} dropped"
            )
        return "\n".join(lines)

    def _expect_use_of(self, device: torch.device) -> None:
        if device.type != "cpu":
            self._on_first_use(str(device))

    @compiler.never_traced  # An operator in compiled code may call it.
    def _on_first_use(self, name: str) -> None:
        """Called inside an operator, on any thread. If it raises, it is called at the next one."""
        device = torch.device(name)
        with Session._lock, dispatch.no_torch_function():
            if Session._active is self and self._wants(device):
                try:
                    self._take(device)
                finally:
                    self._watch()

    def _wants(self, device: torch.device) -> bool:
        if self._named:
            return False
        if device.type == "cpu":
            return not self._only_accelerator and not self._managed
        if self._managed_on(device) is not None:
            return False
        count = torch.accelerator.device_count()
        if device.type != accelerator_type() or device.index >= count:
            return False  # torch will say what is wrong, or it is no accelerator of torch's.
        rank = torchrun_local_rank() if self._only_accelerator else None
        return rank is None or device.index == rank % count

    def _wanted(self) -> str:
        rank = torchrun_local_rank()
        return f"{accelerator_type()}" if rank is None else f"the device of local rank {rank}"

    def _take(self, device: torch.device) -> None:
        if (ram := self._managed_on(_CPU)) is not None:
            self._stats_in_ram = ram.stats()
            self._release(ram)
        try:
            managed = self._add(resolve_setup(device, **self._arguments))
            self._enter_devices([managed], search=True)
        except BaseException as error:
            if (failed := self._managed_on(device)) is not None:
                self._release(failed)
            if self._waits and device.type == "cpu" and isinstance(error, BudgetError | SpillError):
                error.add_note(
                    "The budget went to RAM, since the program trains on the CPU. If it is meant "
                    f"for the accelerator, pass --device {accelerator_type()}."
                )
            raise
        if self._whole_run and (self._waits or self._is_late):
            managed.note_peak_before(peak_so_far(device))

    def _release(self, managed: ManagedDevice) -> None:
        self._managed.remove(managed)
        if not self._managed:
            managed.engine.leave()
            self._open()
        managed.close()

    def _watch(self) -> None:
        on_accelerators = self.device != _CPU
        if self._named or (
            on_accelerators and len(self._managed) == torch.accelerator.device_count()
        ):
            self._adapter.stop_watching_usage()
        else:
            self._adapter.watch_usage(self._on_first_use, cpu=not self._managed)

    def _deactivate(self) -> None:
        self._adapter.stop_watching_usage()
        super()._deactivate()
