"""``BudgetError``, and finding one that native code has replaced with an error of its own."""

import sys
from types import CodeType
from typing import NamedTuple

import torch


class BudgetError(torch.OutOfMemoryError):
    """The budget is too small. ``needed_bytes`` is one that gets past the refused operator."""

    __module__ = "ebbtide"

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class _Refusal(NamedTuple):
    """Where a ``BudgetError`` was raised. The error's traceback would hold the step's tensors."""

    message: str
    needed_bytes: int
    code: CodeType
    instruction: int


class _Last:
    refusal: _Refusal | None = None


def make_error(message: str, needed_bytes: int) -> BudgetError:
    """Called by the engine, which adds no frame: the caller's is the program's."""
    if frame := sys._getframe().f_back:
        _Last.refusal = _Refusal(message, needed_bytes, frame.f_code, frame.f_lasti)
    return BudgetError(message, needed_bytes)


def forget() -> None:
    _Last.refusal = None


def hidden_by(error: BaseException | None) -> BudgetError | None:
    """The last ``BudgetError``, if ``error`` was raised in its place by the same call."""
    refusal, seen = _Last.refusal, set()
    while refusal is not None and isinstance(error, Exception) and id(error) not in seen:
        if isinstance(error, BudgetError):
            return None
        seen.add(id(error))
        place = error.__traceback__
        while place is not None and place.tb_next is not None:
            place = place.tb_next
        if place and (place.tb_frame.f_code, place.tb_lasti) == (refusal.code, refusal.instruction):
            return BudgetError(refusal.message, refusal.needed_bytes)
        error = error.__cause__ or error.__context__
    return None
