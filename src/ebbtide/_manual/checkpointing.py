"""Checkpointing, over torch's non-reentrant kind."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint

from ebbtide._manual import passes, selective
from ebbtide._manual.frame import Checks, Frame
from ebbtide._manual.nesting import tensors_in
from ebbtide._manual.policy import CheckpointPolicy
from ebbtide._manual.pool import PinnedMemoryPool
from ebbtide._manual.region import Region, SwapOptions, check_callable, check_flag
from ebbtide._manual.saving import Swapper
from ebbtide._manual.selective import OperatorPolicy
from ebbtide._torch import autograd, compiler, tensor_info, torch_checkpoint

_T = TypeVar("_T")
ContextFactory = Callable[[], tuple[Any, Any]]

_TORCH_OPTIONS = (
    "use_reentrant",
    "preserve_rng_state",
    "determinism_check",
    "debug",
    "respect_saved_tensors_hooks",
)


class Options(NamedTuple):
    swap_inputs: bool = False
    policy_fn: OperatorPolicy | None = None
    context_fn: ContextFactory | None = None
    group_swap: bool = False
    cpu_pool: PinnedMemoryPool | None = None
    early_stop: bool = True
    use_reentrant: bool | None = None
    preserve_rng_state: bool = True
    determinism_check: str = "default"
    debug: bool = False
    respect_saved_tensors_hooks: bool | None = None

    def checked(self) -> "Options":
        if self.use_reentrant:
            raise ValueError(
                "ebbtide: use_reentrant=True is not supported. Leave it out: this checkpoint is "
                "non-reentrant, which covers the same uses."
            )
        check_flag("swap_inputs", self.swap_inputs)
        check_flag("early_stop", self.early_stop)
        SwapOptions(self.group_swap, self.cpu_pool).checked()
        if self.context_fn is not None and not callable(self.context_fn):
            raise TypeError(
                "ebbtide: context_fn is a function that returns two context managers, not a "
                f"{type(self.context_fn).__name__}."
            )
        if self.policy_fn is None:
            return self
        return self._replace(policy_fn=selective.as_policy_fn(self.policy_fn))

    def checks(self) -> Checks:
        metadata = self.determinism_check != "none"
        # The host cannot wait for a device's samples while a graph is captured.
        values = metadata and self.preserve_rng_state and not _is_capturing()
        may_swap = self.swap_inputs or self.policy_fn or self.context_fn or Swapper.on_top()
        return Checks(metadata, values, may_wait=not may_swap)

    def for_torch(self) -> dict[str, Any]:
        options = {
            "use_reentrant": False,
            "preserve_rng_state": self.preserve_rng_state,
            "determinism_check": self.determinism_check,
            "debug": self.debug,
            "early_stop": self.early_stop,
            "context_fn": self.context_fn,
            "respect_saved_tensors_hooks": self.respect_saved_tensors_hooks,  # Not in older torch.
        }
        return {name: value for name, value in options.items() if value is not None}


def checkpoint(
    function: Callable[..., _T],
    /,
    *args: Any,
    swap_inputs: bool = False,
    policy_fn: OperatorPolicy | None = None,
    context_fn: ContextFactory | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
    early_stop: bool = True,
    **kwargs: Any,
) -> _T:
    """Call ``function``, and run it again in backward instead of keeping what it saves.

    A sample of each tensor that the replay saves is compared with the forward pass's. If they
    differ by more than rounding, the backward pass ends in a :class:`CheckpointError`.

    ``use_reentrant``, ``preserve_rng_state``, ``determinism_check`` and ``debug`` mean what they do
    in ``torch.utils.checkpoint``. ``determinism_check="none"`` and ``preserve_rng_state=False``
    also turn that comparison off. Other arguments go to ``function``.

    Args:
        swap_inputs: Swaps out the tensors among the arguments, until the replay.
        policy_fn: ``policy_fn(ctx, op, *args, **kwargs)`` says whether each operator's result is
            saved, swapped or recomputed.
        context_fn: Returns a context manager for the forward pass, and one for the replay.
        group_swap: Packs swapped storages under 32 MiB into few large transfers.
        cpu_pool: Holds an accelerator's swapped tensors, in place of the engine's own memory.
        early_stop: Ends the replay once it has made all that backward needs.
    """
    check_callable("checkpoint", function)
    for_torch = {name: kwargs.pop(name) for name in _TORCH_OPTIONS if name in kwargs}
    options = Options(
        swap_inputs, policy_fn, context_fn, group_swap, cpu_pool, early_stop, **for_torch
    )
    return run_checkpointed(options, function, args, kwargs)


def run_checkpointed(
    options: Options, function: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _T:
    if torch.compiler.is_compiling():
        return _run_compiled(options, function, args, kwargs)
    return _run_eagerly(options, function, args, kwargs)


def _run_compiled(
    options: Options, function: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _T:
    given = {
        "swap_inputs": options.swap_inputs,
        "context_fn": options.context_fn is not None,
        "group_swap": options.group_swap,
        "cpu_pool": options.cpu_pool is not None,
        "use_reentrant": options.use_reentrant,
    }
    if unsupported := [name for name in given if given[name]]:
        message = (
            f"ebbtide: under torch.compile, checkpoint cannot honour {', '.join(unsupported)}. "
            "Leave them out, or compile the function inside the checkpoint instead of around it."
        )
        compiler.break_graph(message)
        _refuse_compiled(message)
    selection: dict[str, Any] = {}
    if options.policy_fn is not None:
        contexts = selective.create_selective_checkpoint_contexts
        selection["context_fn"] = functools.partial(contexts, options.policy_fn)
    result: _T = torch.utils.checkpoint.checkpoint(
        lambda *inputs: function(*inputs, **kwargs), *args, **options.for_torch(), **selection
    )
    return result


# If the compiler traced this error, it would fall back to eager mode and not report it.
@compiler.not_compiled
def _refuse_compiled(message: str) -> None:
    raise ValueError(message)


@compiler.not_compiled
def _run_eagerly(
    options: Options, function: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _T:
    options = options.checked()
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if autograd.in_transform() or not autograd.hooks_allowed():
        warnings.warn(
            "ebbtide: nothing is checkpointed under torch.func's transforms, whose tensors do not "
            "last until a replay. A Session saves memory there too.",
            RuntimeWarning,
            stacklevel=1,
        )
        return function(*args, **kwargs)
    frame = Frame(
        function, options.checks(), early_stop=torch_checkpoint.stops_early(options.early_stop)
    )
    call = _Call(options, frame, function, args, kwargs)
    with Region(SwapOptions(options.group_swap, options.cpu_pool)) as region:
        if options.swap_inputs and region.accepts_hints:
            call.swap_inputs(region, args)
        try:
            result: _T = torch.utils.checkpoint.checkpoint(
                call, *args, *_device_marker(args, kwargs), **options.for_torch()
            )
        except BaseException as error:
            torch_checkpoint.leave_checkpoints(error)
            raise
    return result


def _is_capturing() -> bool:
    is_started: Callable[[], bool] = torch.cuda.is_initialized
    return is_started() and torch.cuda.is_current_stream_capturing()


def _device_marker(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """torch keeps the random and autocast state only of the devices of positional arguments."""
    if torch.accelerator.current_accelerator() is None or any(map(_is_on_device, args)):
        return []
    tensors = filter(_is_on_device, tensors_in((args, kwargs)).values())
    return [torch.empty(0, device=device) for device in {tensor.device for tensor in tensors}]


def _is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


class _Call:
    """What torch calls: once for the forward pass, and once for each replay."""

    def __init__(
        self,
        options: Options,
        frame: Frame,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._frame = weakref.proxy(frame)  # It owns torch's frame, which owns this.
        self._function = function
        # Under saved-tensor hooks, torch would give the replay plain tensors in their place.
        self._parameters = [each if isinstance(each, torch.nn.Parameter) else None for each in args]
        self._kwargs = kwargs
        self._swapper = Swapper.on_top()
        self._excluded: list[Any] = []
        self._has_run = False
        self._contexts: tuple[Any, Any] = (contextlib.nullcontext(), contextlib.nullcontext())
        self._selections: int | None = None
        if options.policy_fn is not None:
            self._selections = selective.selections()
            self._contexts = selective.create_selective_checkpoint_contexts(
                options.policy_fn, group_swap=options.group_swap, cpu_pool=options.cpu_pool
            )

    def swap_inputs(self, region: Region, args: tuple[Any, ...]) -> None:
        inputs = tensors_in((args, self._kwargs)).values()
        self._inputs = region.hint(
            [tensor for tensor in inputs if not tensor_info.is_parameter(tensor)],
            CheckpointPolicy.MUST_SWAP,
            for_replay=True,
            even_if_shared=True,
        )

    def __call__(self, *args: Any) -> Any:
        replaying, self._has_run = self._has_run, True
        # With two policies, each would hide from the other the operators that it skips.
        if not replaying and self._selections not in (None, selective.selections()):
            raise ValueError(
                "ebbtide: this checkpoint has two policies, one in policy_fn and one from "
                "context_fn. Give one."
            )
        given = zip(args, self._parameters, strict=False)  # Without the device's marker.
        inputs = [each if parameter is None else parameter for each, parameter in given]
        run = functools.partial(self._run, inputs, replaying=replaying)
        hooks = autograd.top_hooks()
        if replaying:
            return self._frame.run_replay(run, hooks)
        if hooks is None or not torch_checkpoint.is_torchs_checkpoint(hooks):
            return run()  # The hooks of a context_fn keep what is saved, so there is no replay.
        return self._frame.run_forward(run, hooks)

    def _run(self, inputs: list[Any], *, replaying: bool) -> Any:
        current = passes.Pass(
            hooks=autograd.top_hooks(),
            swapper=self._swapper,
            excluded=self._excluded,
            replayed=iter(self._excluded) if replaying else None,
        )
        with passes.entered(current), self._contexts[replaying]:
            return self._function(*inputs, **self._kwargs)
