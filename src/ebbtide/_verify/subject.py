"""The process of one trial: ``python -m ebbtide._verify.subject REQUEST ANSWER``."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import random
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import ebbtide
from ebbtide._base import stderr
from ebbtide._base.files import replace_file
from ebbtide._base.import_hook import after_import
from ebbtide._launch.program import Program, run_as_main
from ebbtide._system.procfs import ROOT, read_counters
from ebbtide._verify.trial import Request, Trial, steps_file

if TYPE_CHECKING:
    import torch


class _StepRecorder:
    """Notes each step. The answer is on disk after each, since the process may be killed."""

    def __init__(self, request: Request, answer: str) -> None:
        self._request = request
        self._answer = answer
        self._pid = os.getpid()
        self._trial = Trial()  # Its steps are in a file of their own.
        self._steps = 0
        self._losses: list[tuple[str, str]] = []
        self._session: ebbtide.Session | None = None
        self._device: torch.device | None = None  # If not named, known at the first step's end.
        self._resident_at_start = 0

    def attach(self) -> None:
        """Once the program has imported torch."""
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from ebbtide._session.devices import resolve_device
        from ebbtide._session.following import leaves_choice_open, session_for_program
        from ebbtide._torch import autograd

        options = self._request.options
        try:
            if not leaves_choice_open(options["device"]):
                self._device = resolve_device(options["device"])
            self._resident_at_start = read_counters(ROOT / "proc/self/status").get("VmRSS", 0)
            if options["budget"] is not None:
                self._session = session_for_program(**options).__enter__()
        except Exception as error:  # The program could catch it, and run with no budget.
            self._trial.cannot_start = self._request.options["budget"] is None
            self.fail(error)
            self._end(1)
        self._watch_budget_errors()
        torch.manual_seed(self._request.seed)
        if self._request.deterministic:
            torch.use_deterministic_algorithms(True)
        autograd.wrap_backward(self._backward)
        if self._request.steps_by == "optimizer":
            register_optimizer_step_post_hook(
                lambda optimizer, *_: self._after_optimizer_step(optimizer)
            )

    def fail(self, error: BaseException) -> None:
        if os.getpid() != self._pid or self._trial.needed_bytes:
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
            self.fail(error)

        ebbtide.BudgetError.__init__ = note  # type: ignore[method-assign, assignment]

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        import torch

        from ebbtide._torch import autograd
        from ebbtide._torch.digest import digest
        from ebbtide._verify import state

        # A reentrant checkpoint runs a backward pass inside another.
        if os.getpid() != self._pid or autograd.in_backward():
            backward(tensors, *args, **kwargs)
            return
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
        if os.getpid() == self._pid:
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
        if ebbtide.Session.get_active() is not self._session:
            trial.cannot_start = True
            self.fail(RuntimeError("the script opens a session of its own. Take that out"))
            self._end(1)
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
        self._save()
        if self._steps == self._request.steps:
            self._end(0)

    def _save(self) -> None:
        replace_file(self._answer, json.dumps(dataclasses.asdict(self._trial)).encode())

    def _end(self, status: int) -> NoReturn:
        """Exit at once, so that the program's exit handlers don't save this half-trained model."""
        stderr.flush()
        # A DataLoader raises in the parent when one of its workers dies.
        with contextlib.suppress(BaseException):
            for child in multiprocessing.active_children():
                child.terminate()
        os._exit(status)


def _main(asked: str, answer: str) -> None:
    fields = json.loads(Path(asked).read_text())
    request = Request(**fields | {"program": Program(*fields["program"])})
    # If memory runs out, the kernel is to end this process and no other.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    random.seed(request.seed)
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(request.seed))
    recorder = _StepRecorder(request, answer)
    after_import("torch", recorder.attach)
    try:
        run_as_main(request.program)
    except Exception as error:
        recorder.fail(error)
        if hasattr(error, "needed_bytes"):  # The verdict repeats its message.
            raise SystemExit(1) from None
        raise


if __name__ == "__main__":
    # The program takes this module's place as __main__, which must not free it.
    _this = sys.modules[__name__]
    _main(*sys.argv[1:])
