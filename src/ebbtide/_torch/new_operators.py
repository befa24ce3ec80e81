"""Hooks a custom operator before its first call, and unhooks it before it is defined again."""

from collections.abc import Callable
from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._torch import patch


@patch.once
def watch() -> None:
    """Wrap the functions behind ``torch.ops`` and ``define``, for the rest of the process."""
    engine = _adapter.load()

    def define(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine.unhook_removed_operators()
        return original(*args, **kwargs)

    def look_up(original: Callable[..., Any], qualified_name: str, *overload: str) -> Any:
        found = original(qualified_name, *overload)
        engine.hook_operator(qualified_name)
        return found

    patch.wrap(patch.find(torch._C, "_DispatchModule"), "define", define)
    patch.wrap(torch._C, "_jit_get_operation", look_up)
    patch.wrap(torch._C, "_get_operation_overload", look_up)
