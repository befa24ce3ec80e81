"""Finding the forward pass's call of an operator that a call in a replay repeats.

Counting calls will not do: one that only the forward pass makes, as on a cache miss, would shift
the rest. So calls are told apart by where the program makes them, and then by their arguments.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ebbtide._manual.cached import Cached
from ebbtide._torch import storages
from ebbtide._torch.frames import OWN_FOLDERS


class Call:
    __slots__ = ("arguments", "cached")

    def __init__(self, arguments: list[object]) -> None:
        self.arguments = arguments
        self.cached: Cached | None = None


class _Site:
    """The calls that the forward pass made from one place in the program."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._next = 0
        self._last_with = {
            argument: index
            for index, call in enumerate(calls)
            for argument in enumerate(call.arguments)
        }

    def take(self, arguments: list[object]) -> Cached | None:
        if (index := self._next) >= len(self._calls):
            return None
        self._next += 1
        call = self._calls[index]
        for position, (first, second) in enumerate(zip(call.arguments, arguments, strict=False)):
            if first != second and self._last_with.get((position, second), 0) > index:
                # A loop has passed over some of its calls. Running the rest again is always right.
                self._next = len(self._calls)
                return None
        return call.cached


Log = dict[object, list[Call]]  # By site, in order.


class Matcher:
    """Records or finds the calls of one pass. Make it when the pass starts."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._sites: dict[object, _Site] = {}
        # Not the frames themselves: after an error, torch 2.11 ends a pass only when they die.
        self._outside = {id(frame): frame.f_code for frame in _frames()}

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        key, arguments = self._describe(op, args, kwargs)
        self._log.setdefault(key, []).append(call := Call(arguments))
        return call

    def find(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Cached | None:
        key, arguments = self._describe(op, args, kwargs)
        if key not in self._sites:
            calls = self._log.get(key, [])
            self._sites[key] = _Site(calls if any(call.cached for call in calls) else [])
        return self._sites[key].take(arguments)

    def _describe(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[object, list[object]]:
        """A key that a repeated call must match, and arguments that tell such calls apart."""
        key: list[object] = [op]
        frame: FrameType | None = sys._getframe()
        while frame is not None and self._outside.get(id(frame)) is not frame.f_code:
            # torch's own frames depend on the pass, on hooks, and on whether code is compiled yet.
            if not (name := frame.f_code.co_filename).startswith(OWN_FOLDERS):
                key.append((name, frame.f_code.co_firstlineno, frame.f_lasti))
            frame = frame.f_back
        arguments: list[object] = []
        for given in (*args, *kwargs.values()):
            for value in given if isinstance(given, list | tuple) else (given,):
                if isinstance(value, torch.Tensor):
                    key.append((value.dtype, None if value.is_nested else value.shape))
                    arguments.append(_location(value))
                elif isinstance(value, int | float | complex | str | torch.dtype):
                    arguments.append(value)
        return tuple(key), arguments


def _location(tensor: torch.Tensor) -> object:
    if (part := next(storages.parts_of(tensor), None)) is None or part.is_nested:
        return None
    return storages.weak_storage(part), part.storage_offset()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back
