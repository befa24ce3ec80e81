"""One memory budget, and the block of a program that it binds."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ebbtide import _adapter, planning
from ebbtide._base import budget_error
from ebbtide._base.sizes import format_size
from ebbtide._session.devices import Device, cap_switch, resolve_device, total_device_bytes
from ebbtide._session.setup import Setup, resolve_setup
from ebbtide._session.stats import Counters, Stats
from ebbtide._system.limits import available_bytes
from ebbtide._system.spill_dir import network_warning
from ebbtide._torch import replaced_kernels, storages
from ebbtide._trace import recording
from ebbtide._trace.file import without_collection, write_trace
from ebbtide._trace.planner import consult

if TYPE_CHECKING:
    from ebbtide import _engine


class Session:
    """Keeps a device's memory within ``budget`` while it is entered, by swapping and recomputing.

    It may wrap the whole program or be entered once a step.

    Args:
        budget: On the CPU, the whole process's peak resident memory. On an accelerator, the peak
            that its allocator reserves. Bytes, text such as ``"6GiB"`` or ``"80%"``, or ``"auto"``
            for a safe share of what is available.
        device: The default is the current accelerator, else the CPU.
        host_budget: A cap on pinned host memory, for an accelerator. The rest goes on to disk.
        spill_dir: A folder on a fast disk. The default is ``EBBTIDE_SPILL_DIR``, else a temporary
            or cache folder.
        disk_budget: A cap on spill space. ``0`` means no disk, and ``"auto"`` what is free.
        disk_bandwidth: A cap on reads and writes together, such as ``"200MB/s"``.
        recompute: ``False`` means swap only.
        planner: Replaces the built-in planner: see :mod:`ebbtide.planning`. It is called at the end
            of a step that needs a new plan, and an invalid plan raises ``PlanError`` there.
    """

    # Re-entrant, because a signal handler may close the session.
    _lock: ClassVar[threading.RLock] = threading.RLock()
    _active: ClassVar["Session | None"] = None
    _last_entered: ClassVar["weakref.ref[Session] | None"] = None
    _step_hook: RemovableHandle | None = None

    def __init__(
        self,
        budget: int | str = "auto",
        *,
        device: Device = None,
        host_budget: int | str = "auto",
        spill_dir: str | os.PathLike[str] | None = None,
        disk_budget: int | str = "auto",
        disk_bandwidth: float | str | None = None,
        recompute: bool = True,
        planner: planning.Planner | None = None,
    ) -> None:
        self._open(
            resolve_setup(
                resolve_device(device),
                budget,
                host_budget=host_budget,
                spill_dir=spill_dir,
                disk_budget=disk_budget,
                disk_bandwidth=disk_bandwidth,
                recompute=recompute,
                planner=planner,
            )
        )

    def _open(self, setup: Setup) -> None:
        options = setup.prepare_engine()
        capped = not setup.on_cpu and setup.own_cap is None
        switch_cap = cap_switch(setup.device, setup.budget) if capped else None
        self._attach(setup, _adapter.load().Session(str(setup.device), options), switch_cap)
        if setup.on_cpu:
            self._warn_of_network()

    def _attach(
        self, setup: Setup, engine: "_engine.Session", switch_cap: Callable[[bool], None] | None
    ) -> None:
        self._setup = setup
        self._budget = setup.own_cap or setup.budget
        self._warned: set[str] = set()
        self._switch_cap = switch_cap
        self._engine: _engine.Session | None = engine
        self._process = os.getpid()
        self._final_stats: Stats | None = None
        self._failure: tuple[int, tuple[str, int]] | None = None  # The step, and its BudgetError.

    @staticmethod
    def get_active() -> "Session | None":
        """The session that is entered, on any thread, or ``None``."""
        return Session._active

    @property
    def device(self) -> torch.device:
        """The device whose memory is managed."""
        return self._setup.device

    @property
    def mode(self) -> Literal["warmup", "replay"]:
        """``"replay"`` while the step follows a recorded one, else ``"warmup"``."""
        return "replay" if self._engine is not None and self._engine.replaying() else "warmup"

    def __enter__(self) -> Self:
        with Session._lock:
            if Session._active is not None:
                raise RuntimeError(
                    "ebbtide: a session is already entered, and a process has one budget. Leave it "
                    "first. Under `ebbtide run`, use Session.get_active()."
                )
            if (engine := self._engine) is None or self._process != os.getpid():
                raise RuntimeError(
                    "ebbtide: this session is closed, or belongs to the parent process. "
                    "Make a new one."
                )
            # Between its own blocks a session sees every new storage, so it need not search again.
            again = Session._last_entered is not None and Session._last_entered() is self
            try:
                self._enter_engine(search=not again)
                self._step_hook = register_optimizer_step_post_hook(lambda *_: self.step())
                Session._active = self
            except BaseException:  # Ctrl-C too, after which no __exit__ follows.
                self._deactivate()
                engine.leave()
                raise
        return self

    def _enter_engine(self, *, search: bool) -> None:
        from ebbtide._engine import take_training_devices

        assert self._engine is not None
        existing = storages.live_storages() if search else []
        Session._last_entered = weakref.ref(self)
        if search and not self._setup.on_cpu:
            # Any of the program's streams may still be at work on them.
            # Without the guard, torch 2.11 starts a context on the thread's current device.
            with torch.accelerator.device_index(self.device.index):
                torch.accelerator.synchronize(self.device)
        take_training_devices()  # What trained earlier is not this session's.
        self._engine.enter(storages.addresses(existing), self._switch_cap)
        if self._setup.on_cpu:
            replaced_kernels.check()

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
            self._warn_of(*self._engine.end_step())
            self._ask_planner()

    def stats(self) -> Stats:
        """What the session has done so far."""
        if self._engine is None:
            assert self._final_stats is not None
            return self._final_stats
        total, last_step, present, prediction = self._engine.stats()
        return Stats(
            **self._with_overshoot(total),
            last_step=Counters(**self._with_overshoot(last_step)),
            budget_bytes=self._budget,
            device=str(self.device),
            **present,
            prediction=None if prediction is None else planning.Prediction(**prediction),
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the last step as versioned JSON, for ``ebbtide report`` and ``ebbtide plan``.

        What a block does after its last step is not saved in that step's place, unless it ends in
        ``BudgetError``.

        Raises:
            RuntimeError: No step has ended yet, or the session is closed.
        """
        write_trace(path, self._saved_trace())

    @without_collection()
    def _saved_trace(self) -> planning.SavedTrace:
        if self._engine is None:
            raise RuntimeError("ebbtide: this session is closed. Save its trace before close().")
        if (record := self._engine.last_record()) is None:
            raise RuntimeError(
                "ebbtide: there is no trace to save, since no step that uses a tensor of 64 KiB "
                "or more has ended. Run one first."
            )
        step, failure = self._failure or (0, None)
        return recording.saved_trace(
            record,
            device=str(self.device),
            budget_bytes=self._budget,
            failure=failure if record["number"] <= step else None,
        )

    def _note_failure(self, error: BaseException | None) -> None:
        """Make the step that a ``BudgetError`` has cut short the recorded one.

        Raises:
            BudgetError: ``error`` is what a library has made of one.
        """
        if isinstance(error, KeyboardInterrupt) and self._engine is not None:
            self._engine.abandon_transfers()
        if hidden := budget_error.hidden_by(error):
            self._note_failure(hidden)
            raise hidden from error
        failure = recording.failure_of(error)
        if failure is not None and Session._active is self and self._engine is not None:
            self._engine.end_step()
            self._failure = self.stats().steps, failure
            if error is not None and (reason := self._setup.disk.why_no_folder):
                error.add_note(f"Nothing could go on to disk, since ebbtide {reason}")

    def _ensure_record(self) -> None:
        """For a program that is over, and may never have ended a step."""
        if self._engine is not None and not self._engine.has_record():
            self._engine.end_step()

    def close(self) -> None:
        """Release the session's threads, spare memory and spill file. Tensors stay valid.

        Swapped and dropped tensors come back into memory, as far as the machine's limits allow.
        """
        if self._engine is not None:
            self._close(self._room_to_close())

    def _room_to_close(self) -> int:
        if self._setup.on_cpu:
            room = available_bytes()
        else:
            room = total_device_bytes(self.device) - torch.accelerator.memory_allocated(self.device)
        return room * 3 // 4

    def _close(self, room: int) -> None:
        self._leave()
        if self._engine is None:
            return
        self._engine.close(room)
        self._final_stats = self.stats()
        self._engine = None

    def _leave(self) -> bool:
        with Session._lock:
            if Session._active is not self or self._engine is None:
                return False
            self._deactivate()
            self._engine.leave()
        stats = self.stats()
        self._warn_of(stats.peak_bytes, stats.pageable_bytes)
        return True

    def _ask_planner(self) -> None:
        if self._setup.planner is not None and self._engine is not None:
            consult(self._setup.planner, self._engine)

    def _deactivate(self) -> None:
        Session._active = None
        if self._step_hook is not None:
            self._step_hook.remove()

    def _summary(self) -> str:
        return f"summary\n{self.stats()}"

    def _managed_device(self) -> torch.device | None:
        return self.device

    def _expect_use_of(self, device: torch.device) -> None:
        """A large tensor is about to be made there, and not by an operator."""

    def _with_overshoot(self, counters: dict[str, Any]) -> dict[str, Any]:
        return {**counters, "over_budget_bytes": max(counters["peak_bytes"] - self._budget, 0)}

    def _warn_of(self, peak: int, pageable: int) -> None:
        if peak > self._budget:
            whole, cause = (
                ("the process", "memory that torch does not allocate and that cannot be refused")
                if self._setup.on_cpu
                else (self.device, "memory that could be neither moved nor refused")
            )
            self._warn_once(
                "budget",
                f"{whole} went {format_size(peak - self._budget)} over its budget of "
                f"{format_size(self._budget)}, through {cause}. See stats().unmanaged_bytes, and "
                "leave room for it.",
            )
        if pageable > 0:
            self._warn_once(
                "pinning",
                f"{format_size(pageable)} of the pinned host tier is pageable, because the system "
                "refused to pin it. Copies there are slower, and make the host wait. Lower "
                "host_budget, or raise the system's limit.",
            )
        if self._engine is not None and (failure := self._engine.take_disk_failure()):
            cause = os.fsdecode(failure).removeprefix("ebbtide: ")
            self._warn_once("disk", f"{cause} Meanwhile, more is recomputed or kept in RAM.")
        self._warn_of_other_devices()
        # An accelerator may never need the disk.
        unwarned = self._setup.disk.network and "network" not in self._warned
        if unwarned and self.stats().written_bytes > 0:
            self._warn_of_network()

    def _warn_of_other_devices(self) -> None:
        from ebbtide._engine import take_training_devices

        if Session._active not in (self, None):
            return
        managed = self._managed_device()
        for name in take_training_devices():
            if name != str(managed):
                where = f"is on {managed}" if managed else "waits for another device"
                self._warn_once(
                    name,
                    f"the program trains on {name}, whose memory is not managed: the budget "
                    f"{where}, and a process has one. To put it on {name}, pass --device {name} "
                    f'or device="{name}".',
                )

    def _warn_of_network(self) -> None:
        disk = self._setup.disk
        if disk.folder and disk.network:
            self._warn_once("network", network_warning(disk.folder, disk.network))

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"ebbtide: {message}", RuntimeWarning, stacklevel=1)

    @staticmethod
    def _after_fork_in_child() -> None:
        Session._lock = threading.RLock()
        if Session._active is not None:
            Session._active._deactivate()


os.register_at_fork(after_in_child=Session._after_fork_in_child)
