"""One memory budget, and the block of a program that it binds."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, Self

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ebbtide import _adapter, planning
from ebbtide._base import budget_error
from ebbtide._base.sizes import format_size
from ebbtide._session import log
from ebbtide._session.devices import Device, resolve_devices
from ebbtide._session.managed import ManagedDevice
from ebbtide._session.setup import Setup, resolve_setup
from ebbtide._session.stats import Stats, StatsByDevice
from ebbtide._session.warner import Warner
from ebbtide._torch import storages
from ebbtide._trace import recording
from ebbtide._trace.file import without_collection, write_trace

_CLOSED = "ebbtide: this session is closed, or belongs to the parent process. Make a new one."


class Session:
    """Keeps a device's memory within ``budget`` while it is entered, by swapping and recomputing.

    It may wrap the whole program or be entered once a step.

    Args:
        budget: On the CPU, the whole process's peak resident memory. On an accelerator, the peak
            that its allocator reserves. Bytes, text such as ``"6GiB"`` or ``"80%"``, or ``"auto"``
            for a safe share of what is available. With ``"min"`` it starts small, and grows where
            an operator would be refused.
        device: The default is the current accelerator, else the CPU. With a list of accelerators,
            each gets the budget.
        host_budget: A cap on pinned host memory, for all accelerators together. The rest goes on
            to disk.
        spill_dir: A folder on a fast disk. The default is ``EBBTIDE_SPILL_DIR``, else a temporary
            or cache folder.
        disk_budget: A cap on spill space. ``0`` means no disk, and ``"auto"`` what is free.
        disk_bandwidth: A cap on reads and writes together, such as ``"200MB/s"``.
        recompute: ``False`` means swap only.
        planner: Replaces the built-in planner: see :mod:`ebbtide.planning`. It is called at the end
            of a step that needs a new plan, and an invalid plan raises ``PlanError`` there.
        min_size: Smaller storages stay in place. At least 64 KiB.
    """

    # Re-entrant, because a signal handler may close the session.
    _lock: ClassVar[threading.RLock] = threading.RLock()
    _active: ClassVar["Session | None"] = None
    _last_entered: ClassVar["weakref.ref[Session] | None"] = None
    # While an inherited session holds or awaits the process: makes it give way to another.
    _yields: ClassVar[Callable[[], None] | None] = None
    _step_hook: RemovableHandle | None = None
    _source = "its argument"  # Of the budget.
    _after_step: "Callable[[Session], None] | None" = None

    def __init__(
        self,
        budget: int | str = "auto",
        *,
        device: Device | Sequence[Device] = None,
        host_budget: int | str = "auto",
        spill_dir: str | os.PathLike[str] | None = None,
        disk_budget: int | str = "auto",
        disk_bandwidth: float | str | None = None,
        recompute: bool = True,
        planner: planning.Planner | None = None,
        min_size: int | str = "64KiB",
    ) -> None:
        self._open(
            *(
                resolve_setup(
                    each,
                    budget,
                    host_budget=host_budget,
                    spill_dir=spill_dir,
                    disk_budget=disk_budget,
                    disk_bandwidth=disk_bandwidth,
                    recompute=recompute,
                    planner=planner,
                    min_size=min_size,
                )
                for each in resolve_devices(device)
            )
        )

    def _open(self, *setups: Setup) -> None:
        """Start afresh, with these devices."""
        _adapter.load()
        from ebbtide import _engine

        self._engine: _engine.Session | None = _engine.Session()  # None once it is closed.
        self._managed: list[ManagedDevice] = []
        self._warn = Warner()
        self._progress = log.ProgressLog()
        self._had_record = False  # When it was closed.
        self._process = os.getpid()
        self._failure: tuple[int, tuple[str, int]] | None = None  # The step, and its BudgetError.
        for setup in setups:
            self._add(setup)

    def _add(self, setup: Setup) -> ManagedDevice:
        assert self._engine is not None
        if self._managed:
            first = self._managed[0].setup
            setup = dataclasses.replace(setup, host_budget=first.host_budget, disk=first.disk)
        self._managed.append(managed := ManagedDevice(self._engine, setup))
        if setup.on_cpu:
            self._warn.of_network(setup.disk)
        return managed

    @staticmethod
    def get_active() -> "Session | None":
        """The session that is entered, on any thread, or ``None``."""
        return Session._active

    @property
    def device(self) -> torch.device:
        """The device whose memory is managed, or the first of them."""
        return self._managed[0].device

    @property
    def budget(self) -> int:
        """In bytes. Assigning a size, ``"auto"`` or ``"min"`` changes it on every device.

        In the block, that frees memory at once, or raises ``BudgetError`` and changes nothing.
        """
        return self.stats().budget_bytes

    @budget.setter
    def budget(self, budget: int | str) -> None:
        with Session._lock:
            if not self._is_open():
                raise RuntimeError(_CLOSED)
            self._resize(budget)

    def _resize(self, budget: int | str) -> None:
        setups = [each.setup.with_budget(budget) for each in self._managed]
        with contextlib.ExitStack() as undoing:
            for managed, setup in zip(self._managed, setups, strict=True):
                before = managed.setup
                if before.most:  # As far as it has grown.
                    before = dataclasses.replace(before, budget=managed.budget)
                managed.resize(setup)
                undoing.callback(managed.resize, before)
            undoing.pop_all()

    def __repr__(self) -> str:
        state = "entered" if Session._active is self else "open" if self._is_open() else "closed"
        where = " and ".join(str(each.device) for each in self._managed) or "no device yet"
        return f"<ebbtide.Session: {format_size(self.budget)} on {where}, {state}>"

    @property
    def mode(self) -> Literal["warmup", "replay"]:
        """``"replay"`` while the step follows a recorded one, else ``"warmup"``."""
        replaying = self._engine is not None and any(each.is_replaying() for each in self._managed)
        return "replay" if replaying else "warmup"

    def __enter__(self) -> Self:
        with Session._lock:
            if Session._yields is not None:
                Session._yields()
            if Session._active is not None:
                raise RuntimeError(
                    "ebbtide: a session is already entered, and a process has one budget. Leave it "
                    "first. Under `ebbtide run` or `enable()`, use Session.get_active()."
                )
            if (engine := self._engine) is None or self._process != os.getpid():
                raise RuntimeError(_CLOSED)
            # Between its own blocks a session sees every new storage, so it need not search again.
            again = Session._last_entered is not None and Session._last_entered() is self
            try:
                self._enter_devices(self._managed, search=not again)
                self._step_hook = register_optimizer_step_post_hook(lambda *_: self.step())
                Session._active = self
            except BaseException:  # Ctrl-C too, after which no __exit__ follows.
                self._deactivate()
                engine.leave()
                raise
        return self

    def _enter_devices(self, devices: Sequence[ManagedDevice], *, search: bool) -> None:
        from ebbtide._engine import take_training_devices

        existing = storages.live_storages() if search and devices else None
        Session._last_entered = weakref.ref(self)
        if len(devices) == len(self._managed):
            take_training_devices()  # What trained earlier is not this session's.
        for managed in devices:
            managed.enter(existing)
            if not managed.is_announced:
                managed.is_announced = True
                log.announce(managed.setup, self._source)

    def __exit__(self, *exception: object) -> None:
        error = next((part for part in exception if isinstance(part, BaseException)), None)
        try:
            self._note_failure(error)
        finally:
            try:
                left = self._leave()
            except RuntimeWarning:  # Where warnings are errors, it must not hide the program's.
                if error is None:
                    raise
        if error is None and left:
            self._ask_planner()

    def step(self) -> None:
        """End a step. Only a loop that calls no optimizer's ``step()`` needs to."""
        if self._engine is not None:
            budget_error.forget()
            self._engine.end_step()
            self._progress.after_step(self.stats)
            if self._after_step is not None:
                self._after_step(self)
            self._give_warnings()
            self._ask_planner()

    def stats(self) -> Stats:
        """What the session has done so far on its first device. ``devices`` has every device's."""
        each = [managed.stats() for managed in self._managed]
        return dataclasses.replace(each[0], devices=StatsByDevice({s.device: s for s in each}))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the last step as versioned JSON, for ``ebbtide report`` and ``ebbtide plan``.

        What a block does after its last step is not saved in that step's place, unless it ends in
        ``BudgetError``. With several devices, it is the first one's step.

        Raises:
            RuntimeError: No step has ended yet, or the session is closed.
        """
        write_trace(path, self._saved_trace())

    @without_collection()
    def _saved_trace(self) -> planning.SavedTrace:
        if self._engine is None:
            raise RuntimeError("ebbtide: this session is closed. Save its trace before close().")
        if not self._managed or (record := self._managed[0].last_record()) is None:
            raise RuntimeError(
                "ebbtide: there is no trace to save, since no step that uses a tensor of 64 KiB "
                "or more has ended. Run one first."
            )
        step, failure = self._failure or (0, None)
        return recording.saved_trace(
            record,
            device=str(self.device),
            budget_bytes=self._managed[0].budget,
            failure=failure if record["number"] <= step else None,
        )

    def _note_failure(self, error: BaseException | None) -> None:
        """Make the step that a ``BudgetError`` has cut short the recorded one.

        Raises:
            BudgetError: ``error`` is what a library has made of one.
        """
        if isinstance(error, KeyboardInterrupt) and self._engine is not None:
            from ebbtide._engine import abandon_transfers

            abandon_transfers()
        if hidden := budget_error.hidden_by(error):
            self._note_failure(hidden)
            raise hidden from error
        failure = recording.failure_of(error)
        if failure is not None and Session._active is self and self._engine is not None:
            self._engine.end_step()
            self._failure = self.stats().steps, failure
            reason = self._managed[0].setup.disk.why_no_folder if self._managed else None
            if error is not None and reason:
                error.add_note(f"Nothing could go on to disk, since ebbtide {reason}")

    def _ensure_record(self) -> bool:
        """For a program that may never have ended a step. Returns whether it used any tensor."""
        if self._engine is not None and not self._has_record():
            self._engine.end_step()
        return self._has_record()

    def _has_record(self) -> bool:
        if self._engine is None:
            return self._had_record
        return any(each.has_record() for each in self._managed)

    def _is_open(self) -> bool:
        return self._engine is not None and self._process == os.getpid()

    def _in_ram(self) -> ManagedDevice | None:
        return self._managed_on(torch.device("cpu"))

    def close(self) -> None:
        """Release the session's threads, spare memory and spill file. Tensors stay valid.

        Swapped and dropped tensors come back into memory, as far as the machine's limits allow.
        """
        self._close()

    def _close(self, room: int | None = None) -> None:
        self._leave()
        if self._engine is None:
            return
        self._had_record = self._is_open() and self._has_record()
        self._engine = None
        with contextlib.ExitStack() as closing:  # One device's error must not keep another open.
            for managed in self._managed:
                closing.callback(managed.close, room)

    def _leave(self) -> bool:
        with Session._lock:
            if Session._active is not self or self._engine is None:
                return False
            self._deactivate()
            self._engine.leave()
        self._give_warnings()
        return True

    def _ask_planner(self) -> None:
        for managed in self._managed if self._engine is not None else []:
            managed.ask_planner()

    def _give_warnings(self) -> None:
        for managed in self._managed:
            self._warn.of_device(managed)
        if Session._active in (self, None):
            self._warn.of_unmanaged_training(self._managed)

    def _deactivate(self) -> None:
        Session._active = None
        if self._step_hook is not None:
            self._step_hook.remove()

    def _summary(self) -> str:
        least = [
            f"\nthe least budget that would do on {each.device}: {-(-each.budget // 2**20)}MiB"
            for each in self._managed
            if each.setup.most
        ]
        return f"summary\n{self.stats()}{''.join(least)}"

    def _managed_on(self, device: torch.device) -> ManagedDevice | None:
        return next((each for each in self._managed if each.device == device), None)

    def _expect_use_of(self, device: torch.device) -> None:
        """A large tensor is about to be made there, and not by an operator."""

    @staticmethod
    def _after_fork_in_child() -> None:
        Session._lock = threading.RLock()
        Session._yields = None
        if Session._active is not None:
            Session._active._deactivate()


os.register_at_fork(after_in_child=Session._after_fork_in_child)
