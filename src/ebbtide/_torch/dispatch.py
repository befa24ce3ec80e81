"""Dispatch modes, and running operators past them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

from ebbtide._torch.compiler import not_compiled

_Context = contextlib.AbstractContextManager[Any]
_torch: Any = torch
_dispatch: Any = _python_dispatch

no_torch_function: Callable[[], _Context] = _torch._C.DisableTorchFunction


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


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A mode that takes higher-order operators too, and lets compiled code run under it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def call_operator(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator from a dispatch mode, with lazy conjugates and negations switched back on.

    torch resolves those of the arguments before it calls a mode, and then ignores them. But a
    kernel such as ``pinv`` makes new ones.
    """
    included = _torch._C._dispatch_tls_local_include_set()
    excluded = _torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    with _torch._C._ForceDispatchKeyGuard(included, excluded):
        return op(*args, **kwargs)


def intercept_under_modes(op: Any, handler: Callable[..., Any]) -> None:
    """Under a mode or for a subclass, call ``handler(proceed, args, kwargs)`` before autograd."""
    key = "PythonTLSSnapshot"
    usual = _torch.library.get_kernel(op, key)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(functools.partial(usual.call_boxed, keys, *args, **kwargs), args, kwargs)

    _aten_library().impl(op, not_compiled(kernel), key, with_keyset=True)


@functools.cache
def _aten_library() -> Any:
    return _torch.library.Library("aten", "IMPL")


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
