"""The checkpointed functions that a thread is in, each in its forward pass or in a replay."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ebbtide._manual.saving import Swapper
from ebbtide._torch.autograd import Hooks


@dataclasses.dataclass(kw_only=True)
class Pass:
    hooks: Hooks | None  # The checkpoint's own.
    swapper: Swapper | None  # Of a region that swaps, around the checkpoint.
    excluded: list[Any]  # The calls that its forward pass made, in order.
    replayed: Iterator[Any] | None  # In a replay, those that are still to come.
    # The storages of excluded parts' results that the replay will not have.
    elided: set[int] = dataclasses.field(default_factory=set)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.passes: list[Pass | None] = []


_stack = _Stack()


@contextlib.contextmanager
def entered(current: Pass | None) -> Iterator[None]:
    """``None`` hides the enclosing passes."""
    _stack.passes.append(current)
    try:
        yield
    finally:
        _stack.passes.pop()


def is_recomputing() -> bool:
    """Whether this thread is in the replay of one of ebbtide's checkpoints."""
    if torch.compiler.is_compiling():
        return False
    return any(each is not None and each.replayed is not None for each in _stack.passes)


def enclosing() -> list[Pass]:
    """Innermost first, up to the first replay: the passes around a replay don't see its calls."""
    found = []
    for each in reversed(_stack.passes):
        if each is None:
            break
        found.append(each)
        if each.replayed is not None:
            break
    return found
