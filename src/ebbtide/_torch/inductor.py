"""Showing the engine what code from ``torch.compile`` does.

Inductor generates a Python module that allocates buffers and calls kernels, both past the
dispatcher. Here each becomes an operator, so a compiled graph is planned and budgeted kernel by
kernel. The graph and its guards are not touched.
"""

import ast
import functools
import importlib
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._base.budget_error import BudgetError
from ebbtide._base.import_hook import after_import
from ebbtide._torch import patch

_CODE_CACHE = "torch._inductor.codecache"
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\])", re.MULTILINE)
_ALLOCATORS = {f"empty_strided_{kind}": kind for kind in ("cpu", "cuda", "xpu", "mtia")}
_DONE = "_seen_by_ebbtide"

_torch: Any = torch
# Straight to the hook, past autograd and dispatch modes. The kernel serves every back end.
_KEYS = _torch._C.DispatchKeySet(_torch._C.DispatchKey.BackendSelect).add(_torch._C.DispatchKey.CPU)


class _Pending(threading.local):
    launch: Callable[[], None]


_pending = _Pending()


@functools.cache
def watch() -> torch.library.Library:
    """Wrap Inductor's modules from now on. The cache keeps the operator's library alive."""
    library: Any = torch.library.Library("ebbtide", "DEF")  # type: ignore[no-untyped-call]
    library.define("compiled_kernel(Tensor[] read, Tensor(a!)[] written) -> ()")
    library.impl("compiled_kernel", lambda *_: _pending.launch(), "CompositeExplicitAutograd")
    after_import(_CODE_CACHE, _watch_code_cache)
    return library  # type: ignore[no-any-return]


def _watch_code_cache() -> None:
    cache = patch.find(importlib.import_module(_CODE_CACHE), "PyCodeCache")
    patch.wrap(cache, "load_by_key_path", lambda load, /, *a, **k: instrument(load(*a, **k)))
    for module in patch.find(cache, "modules"):
        instrument(module)


def instrument(module: ModuleType) -> ModuleType:
    scope = vars(module)
    if "call" not in scope or scope.get(_DONE):
        return module
    scope[_DONE] = True
    for name, types in _CPP_KERNEL.findall(_source_of(module)):
        if name in scope:
            only_read = [each.startswith("const ") for each in ast.literal_eval(types)]
            scope[name] = functools.partial(_launch, scope[name], only_read)
    for name, value in list(scope.items()):
        if name in _ALLOCATORS:
            scope[name] = functools.partial(_allocate, value, _ALLOCATORS[name])
        elif name.startswith("triton_") and callable(getattr(value, "run", None)):
            scope[name] = _TritonKernel(value)
    return module


def _source_of(module: ModuleType) -> str:
    try:
        return Path(module.__file__ or "").read_text()
    except OSError:  # Its kernels still run correctly, on the spill file's mappings.
        return ""


class _TritonKernel:
    """Wraps a kernel without changing it, since Inductor shares and pickles it."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _launch(self._kernel.run, (), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _allocate(
    original: Callable[..., Any], device: str, size: Any, stride: Any, dtype: torch.dtype
) -> Any:
    if not _adapter.load().has_work():
        return original(size, stride, dtype)
    with _torch._C._DisableTorchDispatch(), _torch._C.DisableTorchFunction():
        return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _launch(
    kernel: Callable[..., Any], only_read: Sequence[bool], /, *args: Any, **kwargs: Any
) -> Any:
    if not _adapter.load().has_work():
        return kernel(*args, **kwargs)
    read: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    for index, value in enumerate((*args, *kwargs.values())):
        if isinstance(value, torch.Tensor):
            (read if index < len(only_read) and only_read[index] else written).append(value)
    results = []
    _pending.launch = lambda: results.append(kernel(*args, **kwargs))
    try:
        _torch.ops.ebbtide.compiled_kernel.default.redispatch(_KEYS, read, written)
    except BudgetError:
        if results or not all(tensor.is_cpu for tensor in (*read, *written)):
            raise
        # On the CPU, Inductor may fuse a whole optimizer into one kernel, whose arguments don't fit
        # at once. It can still run, since swapped tensors stay mapped from the spill file.
        return kernel(*args, **kwargs)
    finally:
        del _pending.launch
    return results[-1]
