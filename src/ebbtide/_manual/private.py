"""What the manual controls use of torch's private interface to autograd and the dispatcher."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_torch: Any = torch
_checkpoint: Any = torch.utils.checkpoint
_dispatch: Any = _python_dispatch

Operator = torch._ops.OpOverload | torch._ops.HigherOrderOperator
DispatchMode = _python_dispatch.TorchDispatchMode
TORCH_SELECTION = (_checkpoint._CachingTorchDispatchMode, _checkpoint._CachedTorchDispatchMode)


class Hooks(NamedTuple):
    pack: Callable[[torch.Tensor], Any]
    unpack: Callable[[Any], torch.Tensor]


def top_hooks() -> Hooks | None:
    hooks = _torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else Hooks(*hooks)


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
    return any(isinstance(each, torch.nn.Parameter) for each in (tensor, tensor._base))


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


def break_graph(reason: str) -> None:
    """With ``fullgraph``, the compiler fails here and quotes the reason."""
    _torch._dynamo.graph_break(msg=reason)


def not_compiled(function: _Function, *, recursive: bool = True) -> _Function:
    """``torch.compiler.disable``, but it does not import the compiler until it is called."""
    disabled: _Function = _torch._disable_dynamo(function, recursive=recursive)
    return disabled
