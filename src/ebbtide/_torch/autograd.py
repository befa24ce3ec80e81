"""Autograd's saved-tensor hooks, nodes, backward passes and version counters."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ebbtide._torch import patch

_torch: Any = torch

current_node: Callable[[], Any] = _torch._C._current_autograd_node
backward_number: Callable[[], int] = _torch._C._current_graph_task_id
saved_tensors: Callable[[Any], tuple[torch.Tensor | None, ...]]
saved_tensors = _torch._C._FunctionBase.saved_tensors.__get__


class Hooks(NamedTuple):
    pack: Callable[[torch.Tensor], Any]
    unpack: Callable[[Any], torch.Tensor]


def top_hooks() -> Hooks | None:
    hooks = _torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else Hooks(*hooks)


def pushed_hooks(
    pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def hooks_allowed() -> bool:
    return bool(_torch._C._autograd._saved_tensors_hooks_is_enabled())


def in_transform() -> bool:
    """Whether a ``torch.func`` transform, such as ``vmap``, is running."""
    return bool(_torch._C._are_functorch_transforms_active())


@functools.cache
def wrap_saved_tensors(getter: Callable[[Any], Any]) -> None:
    """From now on, ``ctx.saved_tensors`` of every ``Function`` is ``getter(ctx)``."""
    patch.replace(torch.autograd.function.BackwardCFunction, "saved_tensors", property(getter))


def in_backward() -> bool:
    return bool(_torch._C._current_graph_task_id() != -1)


def keeps_graph() -> bool:
    return bool(_torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when this backward pass ends, on the caller's streams. Its errors propagate."""
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node() -> int:
    """The number that autograd will give this thread's next node."""
    return int(_torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return -1 if node is None else int(node._sequence_nr())


def packed_field(node: Any, name: str) -> object:
    """What the pack hook returned for that saved tensor of one of torch's nodes."""
    return getattr(getattr(node, f"_raw_saved_{name}", None), "data", None)


def is_opaque(node: Any) -> bool:
    """Whether we cannot tell what it saves: a custom ``Function``'s node, or a ``CopySlices``."""
    name = type(node).__name__
    return name == "CopySlices" or getattr(_torch._C._functions, name, None) is not type(node)


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, value: int) -> None:
    _torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def detach(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that shares the version counter, in a dispatch mode too."""
    with _torch._C._SetExcludeDispatchKeyGuard(_torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def wrap_backward(wrapper: Callable[..., None]) -> None:
    """From now on, ``backward(...)`` calls ``wrapper(original, ...)``."""
    patch.wrap(torch.autograd, "backward", wrapper)
