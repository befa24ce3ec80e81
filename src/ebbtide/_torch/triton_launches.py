"""Showing the engine the Triton kernels that a program launches itself, as Liger's are."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._base.import_hook import after_import
from ebbtide._torch import kernels, patch
from ebbtide._torch.compiler import never_traced
from ebbtide._torch.pointer_uses import Use, pointer_uses

_JIT = "triton.runtime.jit"


@functools.cache
def watch() -> None:
    kernels.define()
    after_import(_JIT, lambda: patch.wrap(importlib.import_module(_JIT).JITFunction, "run", _run))


@never_traced
def _run(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    launch = functools.partial(run, kernel, *args, **kwargs)
    if kwargs.get("warmup") or not _adapter.load().manages_device():
        return launch()
    uses = pointer_uses(kernel.src)
    read: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    # A tensor inside another argument is lent by its address instead.
    for name, value in (*zip(kernel.arg_names, args, strict=False), *kwargs.items()):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_cpu:
            (read if uses.get(name, Use.UNKNOWN) in Use.LOAD else written).append(value)
    if not (read or written):
        return launch()
    name = f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"
    return kernels.run_once(name, read, written, launch, trusted=False)
