"""What the manual controls use of torch's private interface to autograd and the dispatcher."""

import contextlib
import functools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch.multiprocessing import reductions
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Context = contextlib.AbstractContextManager[Any]
_torch: Any = torch
_checkpoint: Any = torch.utils.checkpoint
_reductions: Any = reductions
_dispatch: Any = _python_dispatch

Operator = torch._ops.OpOverload | torch._ops.HigherOrderOperator
DispatchMode = _python_dispatch.TorchDispatchMode
StopReplay: type[Exception] = _checkpoint._StopRecomputationError
TORCH_SELECTION = (_checkpoint._CachingTorchDispatchMode, _checkpoint._CachedTorchDispatchMode)

no_torch_function: Callable[[], _Context] = _torch._C.DisableTorchFunction
current_node: Callable[[], Any] = _torch._C._current_autograd_node
backward_number: Callable[[], int] = _torch._C._current_graph_task_id


def _keys(*names: str) -> Any:
    sets = [_torch._C.DispatchKeySet(getattr(_torch._C.DispatchKey, name)) for name in names]
    return functools.reduce(operator.or_, sets)


_OBSERVERS = _keys(
    *("Python", "PythonTLSSnapshot", "PreDispatch", "AutogradFunctionality", "ADInplaceOrView"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    *(name for name in _torch._C.DispatchKey.__members__ if name.startswith("Autocast")),
)
_LAZY_VALUES = _keys("Conjugate", "Negative", "ZeroTensor")

# Within it, operators on plain tensors bypass modes, autocast, autograd and torch.func.
unobserved: Callable[[], _Context] = functools.partial(
    _torch._C._ExcludeDispatchKeyGuard, _OBSERVERS
)


class Hooks(NamedTuple):
    pack: Callable[[torch.Tensor], Any]
    unpack: Callable[[Any], torch.Tensor]


def top_hooks() -> Hooks | None:
    hooks = _torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else Hooks(*hooks)


def never_traced(function: _Function) -> _Function:
    """The compiler skips it and its callees. Unlike with ``not_compiled``, a call costs nothing."""
    frames = _torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class CheckpointHook:
    """A pack hook in front of that of torch's checkpoint. torch must not take it for a user's."""

    _checkpoint_internal = True
    below: Any

    @property
    def _user_hooks(self) -> Any:
        return self.below._user_hooks


class WeakHook(CheckpointHook):
    def __init__(self, hook: Any) -> None:
        self.below = hook.below
        self._hook = weakref.proxy(hook)

    @never_traced
    def __call__(self, tensor: torch.Tensor) -> Any:
        return self._hook(tensor)


def pushed_hooks(pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], Any]) -> _Context:
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def is_torchs_checkpoint(hooks: Hooks) -> bool:
    return getattr(hooks.pack, "__module__", None) == torch.utils.checkpoint.__name__


def leave_checkpoints(error: BaseException) -> None:
    """torch 2.11 keeps a failed checkpoint's hooks in force for as long as the traceback lives."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        is_torchs = frame.f_globals is vars(_checkpoint) and frame.f_code.co_name == "checkpoint"
        if is_torchs and (forward := frame.f_locals.get("gen")) is not None:
            forward.close()


def stops_early(asked: bool) -> bool:
    """``set_checkpoint_early_stop`` outranks the argument."""
    everywhere = _checkpoint._enable_checkpoint_early_stop
    return asked if everywhere is None else bool(everywhere)


def in_pass_group() -> bool:
    return _torch._C._get_graph_exec_group() is not None


def replay_key() -> object:
    """The same for all readers that share a replay, as torch's checkpoint has it."""
    if (group := _torch._C._get_graph_exec_group()) is not None:
        return group
    return object() if (number := backward_number()) == -1 else number


@contextlib.contextmanager
def separate_replay() -> Iterator[None]:
    """torch's checkpoint replays once more, although this backward pass has had its replay."""
    outer = _torch._C._get_graph_exec_group()
    _torch._C._set_graph_exec_group(_checkpoint.GraphExecGroup())
    try:
        yield
    finally:
        _torch._C._set_graph_exec_group(outer)


def after_backward(callback: Callable[[], None]) -> None:
    """It runs on the caller's streams, and ``backward`` raises what it raises."""
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_number(node: Any) -> int:
    return -1 if node is None else int(node._sequence_nr())


def packed_field(node: Any, name: str) -> object:
    """What the pack hook returned for that saved tensor of one of torch's nodes."""
    return getattr(getattr(node, f"_raw_saved_{name}", None), "data", None)


def is_opaque(node: Any) -> bool:
    """A ``Function``'s node, in Python or C++, or one that hides another."""
    name = type(node).__name__
    return name == "CopySlices" or getattr(_torch._C._functions, name, None) is not type(node)


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


saved_tensors: Callable[[Any], tuple[torch.Tensor | None, ...]]
saved_tensors = _torch._C._FunctionBase.saved_tensors.__get__


@functools.cache
def wrap_saved_tensors(getter: Callable[[Any], Any]) -> None:
    """From now on, ``ctx.saved_tensors`` of every ``Function`` is ``getter(ctx)``."""
    _torch.autograd.function.BackwardCFunction.saved_tensors = property(getter)


def in_transform() -> bool:
    """Of ``torch.func``."""
    return bool(_torch._C._are_functorch_transforms_active())


def hooks_allowed() -> bool:
    return bool(_torch._C._autograd._saved_tensors_hooks_is_enabled())


def next_node() -> int:
    """The number that autograd will give this thread's next node."""
    return int(_torch._C._autograd._get_sequence_nr())


def in_backward() -> bool:
    return bool(_torch._C._current_graph_task_id() != -1)


def keeps_graph() -> bool:
    return bool(_torch._C._autograd._get_current_graph_task_keep_graph())


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, value: int) -> None:
    _torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def detach(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that shares the version counter, in a dispatch mode too."""
    with _torch._C._SetExcludeDispatchKeyGuard(_torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def is_parameter(tensor: torch.Tensor) -> bool:
    """Or a view of one."""
    return is_parameter_itself(tensor) or (
        (base := tensor._base) is not None and is_parameter_itself(base)
    )


def is_parameter_itself(tensor: torch.Tensor) -> bool:
    # Parameter's isinstance runs in Python, which the hooks cannot afford for every tensor.
    return type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)


def weak_storage(tensor: torch.Tensor) -> object:
    """Equal for tensors with one storage. It frees the bytes, but no other gets its identity."""
    return _reductions.StorageWeakRef(tensor.untyped_storage())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := tensor._base) is None else base


def handles_operators(tensor: torch.Tensor) -> bool:
    return bool(_torch._C._dispatch_keys(tensor).has(_torch._C.DispatchKey.Python))


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A strided tensor with bytes of its own. Its dispatch keys decide that."""
    keys = _dispatch_keys(tensor).raw_repr()
    if (known := _ordinary.get(keys)) is None:
        special = tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided
        wrapped = _torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        empty = tensor.is_meta or tensor._is_zerotensor() or not _torch._C._has_storage(tensor)
        known = _ordinary[keys] = not (special or wrapped or empty or handles_operators(tensor))
    return known


_dispatch_keys = _torch._C._dispatch_keys
_ordinary: dict[int, bool] = {}


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Of a sparse or nested tensor."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def call_operator(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a dispatch mode, in which torch ignores lazy conjugates and negations.

    Those of the arguments have been resolved by then, but a kernel such as ``pinv`` makes more.
    """
    included = _torch._C._dispatch_tls_local_include_set()
    excluded = _torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    with _torch._C._ForceDispatchKeyGuard(included, excluded):
        return op(*args, **kwargs)


def intercept_under_modes(op: Any, handler: Callable[..., Any]) -> None:
    """``handler(proceed, args, kwargs)`` runs before autograd, given a mode or a subclass."""
    key = "PythonTLSSnapshot"
    usual = _torch.library.get_kernel(op, key)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(functools.partial(usual.call_boxed, keys, *args, **kwargs), args, kwargs)

    _aten_library().impl(op, not_compiled(kernel), key, with_keyset=True)


@functools.cache
def _aten_library() -> Any:
    return _torch.library.Library("aten", "IMPL")


def may_round_products(device: torch.device) -> bool:
    """Whether float32 products and convolutions may be computed with fewer digits, as in TF32."""
    if device.type != "cpu":
        return True  # It is cuDNN's default.
    return _torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")


def with_bits(tensor: torch.Tensor, *, conjugate: bool, negative: bool) -> torch.Tensor:
    _torch._C._set_conj(tensor, conjugate)
    _torch._C._set_neg(tensor, negative)
    return tensor


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The values that the operator declares that it changes."""
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def returns_nothing(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and not op._schema.returns


def has_effects(op: Any) -> bool:
    """Whether torch's own selective checkpointing would see that it runs once."""
    return bool(getattr(_checkpoint, "_is_cacheable_effect", lambda _: False)(op))


def is_tracing() -> bool:
    proxy = _torch._C._get_dispatch_mode(_torch._C._TorchDispatchModeKey.PROXY)
    return torch.compiler.is_compiling() or proxy is not None


def modes() -> list[Any]:
    return list(_dispatch._get_current_dispatch_mode_stack())


@contextlib.contextmanager
def without_modes(kinds: tuple[type, ...]) -> Iterator[None]:
    stack = modes()
    hidden = [index for index, mode in enumerate(stack) if isinstance(mode, kinds)]
    above = stack[hidden[0] :] if hidden else []
    others = [mode for mode in above if not isinstance(mode, kinds)]
    _replace_modes(above, others)
    try:
        yield
    finally:
        _replace_modes(others, above)


def _replace_modes(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        _dispatch._pop_mode()
    for mode in new:
        _dispatch._push_mode(mode)


def share_sharding_state(module: torch.nn.Module, proxy: torch.nn.Module) -> None:
    """So that ``fully_shard`` on a parent leaves the parameters alone that are sharded already."""
    states = sys.modules.get("torch.distributed._composable_state")
    if states is not None and (state := states._get_module_state(module)) is not None:
        states._insert_module_state(proxy, state)


def break_graph(reason: str) -> None:
    """With ``fullgraph``, the compiler fails here and quotes the reason."""
    _torch._dynamo.graph_break(msg=reason)


def not_compiled(function: _Function, *, recursive: bool = True) -> _Function:
    """``torch.compiler.disable``, but it does not import the compiler until it is called."""
    disabled: _Function = _torch._disable_dynamo(function, recursive=recursive)
    return disabled
