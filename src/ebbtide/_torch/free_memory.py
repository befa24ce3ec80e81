"""Showing the program the free memory that it would see without ebbtide.

Libraries size their work from it: ``device_map="auto"`` places layers by it, for one. What was
swapped or dropped would have been on the device, so it does not count as free.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._torch import patch

_is_real = contextvars.ContextVar("free_memory_is_real", default=False)


@patch.once
def watch() -> None:
    for module, name in functions("mem_get_info", "get_memory_info"):
        patch.wrap(module, name, _as_in_stock)


@contextlib.contextmanager
def real() -> Iterator[None]:
    """Within it, these functions say what is really free."""
    token = _is_real.set(True)
    try:
        yield
    finally:
        _is_real.reset(token)


def note_readings(note: Callable[[str, int], None]) -> None:
    """Report the place and the answer of each of the program's questions about device memory."""

    def read(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs)
        caller = sys._getframe(2)
        if not caller.f_globals.get("__name__", "").startswith(("ebbtide.", "torch.")):
            place = f"{original.__name__} at {caller.f_code.co_filename}, line {caller.f_lineno}"
            note(place, answer[0] if isinstance(answer, tuple) else answer)
        return answer

    watch()  # First, so that `read` is what the program calls.
    usage = [f"{kind}memory_{what}" for kind in ("", "max_") for what in ("allocated", "reserved")]
    for module, name in functions("mem_get_info", "get_memory_info", *usage):
        patch.wrap(module, name, read)


def functions(*names: str) -> list[tuple[Any, str]]:
    """Each is public in two modules, and each back end has its own."""
    accelerator = torch.accelerator.current_accelerator()
    packages = [torch.accelerator, accelerator and getattr(torch, accelerator.type, None)]
    modules = [*packages, *(getattr(package, "memory", None) for package in packages)]
    return [(module, name) for module in modules for name in names if hasattr(module, name)]


def _as_in_stock(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[int, int]:
    was_real = _is_real.get()
    with real():  # One of these functions may call another.
        free, total = original(*args, **kwargs)
    if was_real:
        return free, total
    device = next(iter([*args, *kwargs.values()]), None)
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = torch.accelerator.current_device_index() if index is None else index
    return min(max(free - _adapter.load().bytes_away(index), 0), total), total
