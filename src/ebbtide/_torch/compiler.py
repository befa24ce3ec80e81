"""Keeping code out of the graphs of ``torch.compile``."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_torch: Any = torch


def never_traced(function: _Function) -> _Function:
    """The compiler skips it and its callees. Unlike with ``not_compiled``, a call costs nothing."""
    frames = _torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def not_compiled(function: _Function, *, recursive: bool = True) -> _Function:
    """``torch.compiler.disable``, but it does not import the compiler until it is called."""
    disabled: _Function = _torch._disable_dynamo(function, recursive=recursive)
    return disabled


def break_graph(reason: str) -> None:
    """With ``fullgraph``, the compiler fails here and quotes the reason."""
    _torch._dynamo.graph_break(msg=reason)


def is_tracing() -> bool:
    proxy = _torch._C._get_dispatch_mode(_torch._C._TorchDispatchModeKey.PROXY)
    return torch.compiler.is_compiling() or proxy is not None
