"""Making room in RAM for the native libraries that a program loads.

Triton's pages in over 40 MiB in 4 ms, which is faster than the watchdog can evict. An optimizer's
constructor imports it, often when the model has just filled the budget.
"""

import ctypes
import os
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

from ebbtide import _adapter
from ebbtide._torch import patch

_COVERED_BY_HEADROOM = 16 << 20
_MOST_PAGED_IN = 96 << 20


def watch() -> None:
    patch.wrap(ExtensionFileLoader, "create_module", _create_module)
    patch.wrap(ctypes.CDLL, "__init__", _open_library)


def _create_module(create: Callable[..., Any], loader: ExtensionFileLoader, spec: Any) -> Any:
    _make_room_for(loader.path)
    return create(loader, spec)


def _open_library(
    initialize: Callable[..., None], library: ctypes.CDLL, /, name: Any, *args: Any, **kwargs: Any
) -> None:
    _make_room_for(name)
    initialize(library, name, *args, **kwargs)


def _make_room_for(path: Any) -> None:
    try:
        size = os.path.getsize(path)
    except (OSError, TypeError, ValueError):
        return  # The loader searches for it, or says what is wrong.
    if size > _COVERED_BY_HEADROOM:
        _adapter.load().make_room_for_library(min(size, _MOST_PAGED_IN))
