"""What each process of a trial does. The bootstrap calls ``start``."""

import atexit
import contextlib
import dataclasses
import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import ebbtide
from ebbtide._base import stderr
from ebbtide._base.files import replace_file
from ebbtide._base.import_hook import after_import
from ebbtide._base.rank import first_number, note_rank, rank
from ebbtide._launch.bootstrap import Bootstrap
from ebbtide._launch.job import Job
from ebbtide._system.procfs import ROOT, read_counters
from ebbtide._verify.trial import Request, Trial, steps_file

if TYPE_CHECKING:
    import torch

_MOST_READINGS = 100


def start(job: Job) -> None:
    request = Request(**job.request["request"])
    # If memory runs out, the kernel is to end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    random.seed(request.seed)
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(request.seed))
    bootstrap = None if job.options["budget"] is None else Bootstrap(job)
    if bootstrap is not None:
        bootstrap.arm()
    recorder = _StepRecorder(request, Path(job.request["folder"]), bootstrap)
    after_import("torch", recorder.attach)
    os.register_at_fork(after_in_child=recorder.reset)
    atexit.register(recorder.at_exit)


class _StepRecorder:
    """Notes each step. The answer is on disk after each, since the process may be killed."""

    def __init__(self, request: Request, folder: Path, bootstrap: Bootstrap | None) -> None:
        self._request = request
        self._folder = folder
        self._bootstrap = bootstrap
        self._device: torch.device | None = None  # If not named, known at the first step's end.
        self._resident_at_start = 0
        self.reset()

    def reset(self) -> None:
        self._answer = self._folder / f"{os.getpid()}.json"
        self._trial = Trial()  # Its steps are in a file of their own.
        self._steps = 0
        self._losses: list[tuple[str, str]] = []

    @property
    def _session(self) -> "ebbtide.Session | None":
        held = self._bootstrap and self._bootstrap.session
        return held.session if held else None

    def attach(self) -> None:
        """Once the program has imported torch."""
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from ebbtide._session.devices import resolve_device
        from ebbtide._session.following import leaves_choice_open
        from ebbtide._torch import autograd, free_memory, process_groups

        try:
            if not leaves_choice_open(device := self._request.options.get("device")):
                self._device = resolve_device(device)
        except ValueError as error:
            self._give_up(error)
        self._resident_at_start = read_counters(ROOT / "proc/self/status").get("VmRSS", 0)
        self._watch_budget_errors()
        process_groups.watch(lambda: None, note_rank)
        free_memory.note_readings(self._note_reading)
        torch.manual_seed(self._request.seed)
        if self._request.deterministic:
            torch.use_deterministic_algorithms(True)
        autograd.wrap_backward(self._backward)
        if self._request.steps_by == "optimizer":
            register_optimizer_step_post_hook(
                lambda optimizer, *_: self._after_optimizer_step(optimizer)
            )

    def at_exit(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            self.fail(error)
        elif self._trial.ranks > 0:
            self._trial.ranks = 0  # It has had fewer steps, so the program runs to its end.
            self._save()

    def _note_reading(self, place: str, answer: int) -> None:
        if len(self._trial.readings) < _MOST_READINGS:
            self._trial.readings.append((self._steps + 1, place, answer))

    def _begin_training(self) -> None:
        from ebbtide._torch import process_groups

        if self._trial.ranks == 0:
            number = rank()
            name = multiprocessing.current_process().name if number is None else f"rank {number}"
            self._trial.name = name
            self._trial.ranks = first_number("LOCAL_WORLD_SIZE") or process_groups.size()
            self._save()

    def fail(self, error: BaseException) -> None:
        if self._trial.needed_bytes:
            return
        torch = sys.modules.get("torch")
        self._trial.failure = f"{type(error).__name__}: {stderr.unprefixed(error)}"
        self._trial.needed_bytes = getattr(error, "needed_bytes", 0)
        self._trial.out_of_memory = (
            isinstance(error, (MemoryError, getattr(torch, "OutOfMemoryError", MemoryError)))
            # The CPU's allocator and C++'s raise a plain RuntimeError.
            or any(text in str(error) for text in ("can't allocate memory", "std::bad_alloc"))
        )
        self._save()

    def _watch_budget_errors(self) -> None:
        """Note those that the script catches: one that skips the batch would seem to differ."""
        construct = ebbtide.BudgetError.__init__

        def note(error: Any, *args: Any, **kwargs: Any) -> None:
            construct(error, *args, **kwargs)
            self._trial.is_done = True
            self.fail(error)

        ebbtide.BudgetError.__init__ = note  # type: ignore[method-assign, assignment]

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        import torch

        from ebbtide._torch import autograd
        from ebbtide._torch.digest import digest
        from ebbtide._verify import state

        # A reentrant checkpoint runs a backward pass inside another.
        if autograd.in_backward():
            backward(tensors, *args, **kwargs)
            return
        if self._request.steps_by == "backward":
            self._begin_training()
        outputs = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        outputs = [each for each in outputs if isinstance(each, torch.Tensor)]
        for output in outputs:
            self._note_device(output)
            self._losses.append((f"loss {len(self._losses) + 1}", digest([output])))
        by_backward = self._request.steps_by == "backward"
        leaves = state.leaves_of(outputs) if by_backward else []
        backward(tensors, *args, **kwargs)
        if by_backward:
            if self._session is not None:
                self._session.step()
            self._end_step(leaves, {})

    def _after_optimizer_step(self, optimizer: Any) -> None:
        self._begin_training()
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._end_step(parameters, optimizer.state)

    def _note_device(self, tensor: "torch.Tensor") -> None:
        """The stock run has no session to ask, and both runs must compare the same generators."""
        if self._device is None and not tensor.is_cpu and not tensor.is_meta:
            self._device = tensor.device

    def _end_step(
        self, parameters: "Sequence[torch.Tensor]", optimizer_state: Mapping[Any, Any]
    ) -> None:
        import torch

        from ebbtide._session.devices import peak_so_far
        from ebbtide._verify import state

        for parameter in parameters:
            self._note_device(parameter)
        device = self._device or torch.device("cpu")
        tensors = state.describe(parameters, optimizer_state, device)
        trial = self._trial
        session = self._session
        is_enabled = session is not None and session._source != "verify"
        if ebbtide.Session.get_active() is not session or is_enabled:
            self._give_up(RuntimeError("the script opens a session of its own. Take that out"))
        with steps_file(self._answer).open("a") as file:
            file.write(json.dumps([*self._losses, *tensors]) + "\n")
        self._steps += 1
        self._losses.clear()
        trial.base_bytes = self._resident_at_start if device.type == "cpu" else 0
        trial.peak_bytes = peak_so_far(device)
        if self._session is not None:
            devices = self._session.stats().devices.values()
            trial.swapped_bytes = sum(each.swapped_out_bytes for each in devices)
            trial.recomputed_bytes = sum(each.recomputed_bytes for each in devices)
            trial.sliced_bytes = sum(each.sliced_bytes for each in devices)
        if self._steps == self._request.steps:
            self._end()
        self._save()

    def _save(self) -> None:
        replace_file(self._answer, json.dumps(dataclasses.asdict(self._trial)).encode())

    def _give_up(self, error: Exception) -> NoReturn:
        self._trial.cannot_start = True
        self.fail(error)
        self._end()

    def _end(self) -> NoReturn:
        """Wait to be killed with the rest of the program. Other ranks may still need this one."""
        stderr.flush()
        self._trial.is_done = True
        self._save()
        while self._folder.exists():
            time.sleep(1)
        os._exit(0)  # It is no longer a descendant of `verify`, or that was killed itself.
