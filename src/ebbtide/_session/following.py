"""A session around a whole program, whose budget goes to the device that the program uses."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self, cast

import torch

from ebbtide import _adapter
from ebbtide._base.budget_error import BudgetError
from ebbtide._base.errors import SpillError
from ebbtide._base.sizes import format_size
from ebbtide._session.devices import accelerator_type, may_have_accelerator, peak_so_far
from ebbtide._session.session import Session
from ebbtide._session.setup import prepare_process, resolve_setup
from ebbtide._session.stats import Stats
from ebbtide._system.ranks import torchrun_local_rank
from ebbtide._torch import compiler, device_routes, dispatch

if TYPE_CHECKING:
    from ebbtide import _engine

_CPU = torch.device("cpu")


def leaves_choice_open(device: str | None) -> bool:
    """Whether ``--device`` is missing, or names only the accelerator's type."""
    return device is None or (device == accelerator_type() and may_have_accelerator())


def session_for_program(device: str | None, **options: Any) -> Session:
    if leaves_choice_open(device):
        return FollowingSession(only_accelerator=device is not None, **options)
    return Session(device=device, **options)


class _NoEngine:
    """Stands in for the engine's session while the budget is on no device."""

    def _nothing(self, *_: object) -> None:
        return None

    enter = leave = close = replaying = has_record = last_record = unplanned_step = _nothing
    abandon_transfers = take_disk_failure = _nothing

    def end_step(self) -> tuple[int, int]:
        return 0, 0

    def stats(self) -> tuple[dict[str, int], dict[str, int], dict[str, int], None]:
        return {"peak_bytes": 0}, {"peak_bytes": 0}, {"resident_bytes": 0, "spilled_bytes": 0}, None


class FollowingSession(Session):
    """It starts no driver. Until it has a device, it describes the CPU and its counters are zero.

    The budget goes to the first accelerator that gets a large tensor, and stays there. Until then
    it is on RAM: from the start if the machine has no accelerator, and else from when the program
    saves a large result on the CPU for backward.

    Args:
        only_accelerator: Never take RAM, nor another index than ``LOCAL_RANK`` if that is set.
        options: Those of a :class:`Session`, but for its device.
    """

    def __init__(self, *, only_accelerator: bool = False, **options: Any) -> None:
        self._options = options
        self._only_accelerator = only_accelerator
        self._waits = may_have_accelerator()
        self._has_device = False
        self._peak_before = 0  # Of the device, when the budget came to it.
        self._stats_in_ram: Stats | None = None  # Once the budget has left it.
        self._idle_setup = resolve_setup(_CPU, **options, needs_disk=False)
        prepare_process()
        self._adapter = _adapter.load()  # Which takes a lock, and so is not for a forked child.
        if self._waits:
            # Now, since the program may take these functions out of torch's modules.
            device_routes.watch()
        self._open_without_device()

    def __enter__(self) -> Self:
        with Session._lock:
            super().__enter__()
            try:
                if not self._waits and not self._has_device:
                    self._move_to(_CPU)
                self._watch()
            except BaseException:
                self._leave()
                raise
        return self

    def stats(self) -> Stats:
        stats = super().stats()
        if self._peak_before <= stats.peak_bytes:
            return stats
        over = max(self._peak_before - self._budget, 0)
        return dataclasses.replace(stats, peak_bytes=self._peak_before, over_budget_bytes=over)

    def _summary(self) -> str:
        """The statistics, and where the budget went if they do not show that."""
        if not self._has_device:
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
        if self._waits and self._setup.on_cpu:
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
            if Session._active is self and self._setup.on_cpu and self._takes(device):
                try:
                    self._move_to(device)
                finally:
                    self._watch()

    def _takes(self, device: torch.device) -> bool:
        if device.type == "cpu":
            return not self._only_accelerator and not self._has_device
        count = torch.accelerator.device_count()
        if device.type != accelerator_type() or device.index >= count:
            return False  # torch will say what is wrong, or it is no accelerator of torch's.
        rank = torchrun_local_rank() if self._only_accelerator else None
        return rank is None or device.index == rank % count

    def _wanted(self) -> str:
        rank = torchrun_local_rank()
        return f"{accelerator_type()}" if rank is None else f"the device of local rank {rank}"

    def _move_to(self, device: torch.device) -> None:
        if self._has_device:
            self._stats_in_ram = self.stats()
            self._drop_device()
        try:
            self._open(resolve_setup(device, **self._options))
            self._enter_engine(search=True)
        except BaseException as error:
            self._drop_device()
            if self._waits and device.type == "cpu" and isinstance(error, BudgetError | SpillError):
                error.add_note(
                    "The budget went to RAM, since the program trains on the CPU. If it is meant "
                    f"for the accelerator, pass --device {accelerator_type()}."
                )
            raise
        self._has_device = True
        if self._waits or device.type != "cpu":
            self._peak_before = peak_so_far(device)

    def _drop_device(self) -> None:
        engine, room = self._engine, self._room_to_close()
        assert engine is not None
        self._has_device, self._peak_before = False, 0
        self._open_without_device()
        engine.leave()
        engine.close(room)

    def _open_without_device(self) -> None:
        self._attach(self._idle_setup, cast("_engine.Session", _NoEngine()), None)

    def _watch(self) -> None:
        if self._setup.on_cpu:
            self._adapter.watch_usage(self._on_first_use, cpu=not self._has_device)
        else:
            self._adapter.stop_watching_usage()

    def _deactivate(self) -> None:
        self._adapter.stop_watching_usage()
        super()._deactivate()

    def _managed_device(self) -> torch.device | None:
        return self.device if self._has_device else None

    def _warn_of(self, peak: int, pageable: int) -> None:
        if self._peak_before > self._budget:
            whole = "the process" if self._setup.on_cpu else self.device
            self._warn_once(
                "budget",
                f"{whole} went {format_size(self._peak_before - self._budget)} over its budget of "
                f"{format_size(self._budget)}, before the program showed which device it uses. "
                f"For a budget that binds from the start, pass --device {self.device}.",
            )
        super()._warn_of(peak, pageable)
