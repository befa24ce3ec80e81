"""Hooks a custom operator when Python first looks it up, and so before its first call."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ebbtide import _adapter


@functools.cache
def watch() -> None:
    """Wrap the two private functions behind ``torch.ops``, for the rest of the process."""
    hook_operator = _adapter.load().hook_operator
    for name in ("_jit_get_operation", "_get_operation_overload"):
        setattr(torch._C, name, _followed_by(getattr(torch._C, name), hook_operator))


def _followed_by(look_up: Callable[..., Any], hook: Callable[[str], None]) -> Callable[..., Any]:
    @functools.wraps(look_up)
    def watched(qualified_name: str, *overload: str) -> Any:
        found = look_up(qualified_name, *overload)
        hook(qualified_name)
        return found

    return watched
