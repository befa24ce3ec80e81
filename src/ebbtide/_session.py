"""One memory budget, and the block of a program that it binds."""

import os
import threading
import warnings
import weakref
from typing import Any, ClassVar, Literal, Self

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ebbtide import _adapter, _storages, planning
from ebbtide._disk import resolve_disk
from ebbtide._limits import available_bytes, resolve_budget
from ebbtide._sizes import format_size
from ebbtide._stats import Counters, Stats


class Session:
    """Keeps the process within ``budget`` while it is entered, by swapping and recomputing.

    It may wrap the whole program or be entered once a step.

    Args:
        budget: The whole process's peak resident memory: bytes, text such as ``"6GiB"`` or
            ``"80%"``, or ``"auto"`` for a safe share of what is available.
        device: The device whose memory is managed. Only the CPU is supported.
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

    def __init__(
        self,
        budget: int | str = "auto",
        *,
        device: torch.device | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        disk_budget: int | str = "auto",
        disk_bandwidth: float | str | None = None,
        recompute: bool = True,
        planner: planning.Planner | None = None,
    ) -> None:
        _check_device(device)
        if not isinstance(recompute, bool):
            raise TypeError(f"ebbtide: recompute is True or False, not {recompute!r}.")
        if planner is not None and not callable(planner):
            raise TypeError(
                "ebbtide: a planner is a function from a trace and limits to a plan, "
                f"not a {type(planner).__name__}."
            )
        self._budget = resolve_budget(budget)
        disk = resolve_disk(spill_dir, disk_budget, disk_bandwidth)
        _adapter.load()
        from ebbtide import _engine

        self._engine: _engine.Session | None = _engine.Session(
            budget=self._budget,
            spill_folder=os.fsencode(disk.folder or ""),
            disk_cap=disk.cap,
            disk_room=disk.room,
            disk_bandwidth=disk.bandwidth,
            threads=torch.get_num_threads(),
            busy_cores=torch.get_num_threads() >= len(os.sched_getaffinity(0)),
            recompute=recompute,
            plans_itself=planner is None,
        )
        self._planner = planner
        self._process = os.getpid()
        self._final_stats: Stats | None = None
        self._step_hook: RemovableHandle | None = None
        self._warned = False

    @staticmethod
    def get_active() -> "Session | None":
        """The session that is entered, on any thread, or ``None``."""
        return Session._active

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
            existing = [] if again else _storages.live_storages()
            Session._last_entered = weakref.ref(self)
            try:
                engine.enter(_storages.addresses(existing))
                self._step_hook = register_optimizer_step_post_hook(lambda *_: self.step())
                Session._active = self
            except BaseException:  # Ctrl-C too, after which no __exit__ follows.
                self._deactivate()
                engine.leave()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        if self._leave() and all(part is None for part in exception):
            self._ask_planner()

    def step(self) -> None:
        """End a step. Only a loop that calls no optimizer's ``step()`` needs to."""
        if self._engine is not None:
            self._warn_if_over(self._engine.end_step())
            self._ask_planner()

    def stats(self) -> Stats:
        """What the session has done so far."""
        if self._engine is None:
            assert self._final_stats is not None
            return self._final_stats
        total, last_step, resident, spilled, prediction = self._engine.stats()
        return Stats(
            **self._with_overshoot(total),
            last_step=Counters(**self._with_overshoot(last_step)),
            budget_bytes=self._budget,
            resident_bytes=resident,
            spilled_bytes=spilled,
            prediction=None if prediction is None else planning.Prediction(**prediction),
        )

    def close(self) -> None:
        """Release the session's threads, spare memory and spill file. Tensors stay valid.

        Swapped and dropped tensors come back into memory, as far as the machine's limits allow.
        """
        self._close(room=available_bytes() * 3 // 4)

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
        self._warn_if_over(self.stats().peak_bytes)
        return True

    def _ask_planner(self) -> None:
        if self._planner is not None and self._engine is not None:
            planning._consult(self._planner, self._engine)

    def _deactivate(self) -> None:
        Session._active = None
        if self._step_hook is not None:
            self._step_hook.remove()

    def _with_overshoot(self, counters: dict[str, Any]) -> dict[str, Any]:
        return {**counters, "over_budget_bytes": max(counters["peak_bytes"] - self._budget, 0)}

    def _warn_if_over(self, peak: int) -> None:
        if peak <= self._budget or self._warned:
            return
        self._warned = True
        warnings.warn(
            f"ebbtide: the process went {format_size(peak - self._budget)} over its budget of "
            f"{format_size(self._budget)}, through memory that torch does not allocate and that "
            "cannot be refused. See stats().unmanaged_bytes, and leave room for it.",
            RuntimeWarning,
            stacklevel=1,
        )

    @staticmethod
    def _after_fork_in_child() -> None:
        Session._lock = threading.RLock()
        if Session._active is not None:
            Session._active._deactivate()


os.register_at_fork(after_in_child=Session._after_fork_in_child)


def _check_device(device: torch.device | str | None) -> None:
    if device is None:
        return
    try:
        is_cpu = not isinstance(device, int) and torch.device(device).type == "cpu"
    except RuntimeError:
        is_cpu = False
    if not is_cpu:
        raise ValueError(
            f"ebbtide: device {device!r} is not supported. This release manages only the CPU's "
            'memory: pass device="cpu", or leave it out.'
        )
