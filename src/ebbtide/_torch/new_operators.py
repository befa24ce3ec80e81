"""Hooks a custom operator before its first call, and unhooks it before it is defined again."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ebbtide import _adapter


@functools.cache
def watch() -> None:
    """Wrap the private functions behind ``torch.ops`` and ``define``, for good."""
    engine = _adapter.load()
    hook_operator, library = engine.hook_operator, torch._C._DispatchModule
    define: Callable[..., Any] = library.define

    @functools.wraps(define)
    def define_afresh(*args: Any, **kwargs: Any) -> Any:
        engine.unhook_removed_operators()
        return define(*args, **kwargs)

    library.define = define_afresh  # type: ignore[method-assign]
    for name in ("_jit_get_operation", "_get_operation_overload"):
        setattr(torch._C, name, _followed_by(getattr(torch._C, name), hook_operator))


def _followed_by(look_up: Callable[..., Any], hook: Callable[[str], None]) -> Callable[..., Any]:
    @functools.wraps(look_up)
    def watched(qualified_name: str, *overload: str) -> Any:
        found = look_up(qualified_name, *overload)
        hook(qualified_name)
        return found

    return watched
