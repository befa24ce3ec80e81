"""Operators that stand for kernels which are launched past the dispatcher.

The engine then loads their arguments, and knows which of them they write.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

_torch: Any = torch
# Straight to the hook, past autograd and dispatch modes. The kernels serve every back end.
_KEYS = _torch._C.DispatchKeySet(_torch._C.DispatchKey.BackendSelect).add(_torch._C.DispatchKey.CPU)

Tensors = Sequence[torch.Tensor]
# Takes the tensors that it reads, changes and fills, and its numbers.
Launcher = Callable[[Tensors, Tensors, Tensors, Sequence[int]], object]

_launchers: dict[str, Launcher] = {}


class _Pending(threading.local):
    launch: Callable[[], None] | None = None


_pending = _Pending()


@functools.cache
def define() -> torch.library.Library:
    """The cache keeps the operators' library alive."""
    library: Any = torch.library.Library("ebbtide", "DEF")  # type: ignore[no-untyped-call]
    for name in ("opaque_kernel", "triton_kernel"):
        library.define(f"{name}(str name, Tensor[] read, Tensor(a!)[] written) -> ()")
        library.impl(name, _launch_pending, "CompositeExplicitAutograd")
    library.define(
        "compiled_kernel(str name, Tensor[] read, Tensor(a!)[] changed, Tensor(b!)[] filled, "
        "int[] numbers) -> ()"
    )
    library.impl("compiled_kernel", _launch_by_name, "CompositeExplicitAutograd")
    return library  # type: ignore[no-any-return]


def run_once(
    name: str, read: Tensors, written: Tensors, launch: Callable[[], Any], *, trusted: bool
) -> Any:
    """Unless it is ``trusted``, the engine checks that it does not write what it should read."""
    results = []
    operator = _torch.ops.ebbtide.opaque_kernel if trusted else _torch.ops.ebbtide.triton_kernel
    outer, _pending.launch = _pending.launch, lambda: results.append(launch())
    try:
        operator.default.redispatch(_KEYS, name, read, written)
    finally:
        _pending.launch = outer
    return results[-1]


def register(name: str, launcher: Launcher) -> str:
    """Return a name under which ``run_repeatable`` finds it, for the rest of the process."""
    unique = f"{name} {id(launcher):x}"
    _launchers[unique] = launcher
    return unique


def run_repeatable(
    name: str, read: Tensors, changed: Tensors, filled: Tensors, numbers: Sequence[int]
) -> None:
    """The engine may run it again, on other tensors with the same layouts."""
    operator = _torch.ops.ebbtide.compiled_kernel.default
    operator.redispatch(_KEYS, name, read, changed, filled, numbers)


def _launch_pending(*_: object) -> None:
    assert _pending.launch is not None
    _pending.launch()


def _launch_by_name(name: str, *arguments: Any) -> None:
    _launchers[name](*arguments)
