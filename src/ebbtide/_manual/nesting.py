"""Finding and replacing the tensors in nested containers."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

MAX_DEPTH = 64

KeyPath = tuple[object, ...]


def replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with ``change`` applied to each item of that ``kind``."""
    return _walk(value, kind, lambda _, item: change(item), (), copies=True)


def tensors_in(value: Any) -> dict[KeyPath, torch.Tensor]:
    found: dict[KeyPath, torch.Tensor] = {}
    _walk(value, torch.Tensor, found.__setitem__, (), copies=False)
    return found


def _walk(
    value: Any, kind: type, visit: Callable[[KeyPath, Any], Any], path: KeyPath, *, copies: bool
) -> Any:
    if isinstance(value, kind):
        return visit(path, value)
    if (items := _items(value, kind)) is None:
        return value
    if len(path) >= MAX_DEPTH:
        raise ValueError(
            f"ebbtide: containers are nested more than {MAX_DEPTH} deep, or one contains itself. "
            "Pass the tensors in a flatter one."
        )
    new = {key: _walk(item, kind, visit, (*path, key), copies=copies) for key, item in items}
    return _rebuild(value, new) if copies else value


def _items(value: Any, kind: type) -> list[tuple[Any, Any]] | None:
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if callable(value):  # Modules, classes and functions.
        return None
    if dataclasses.is_dataclass(value):
        return [
            (field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)
        ]
    # Any other object is searched one level deep, since it may refer to half of the program.
    attributes = getattr(value, "__dict__", {})
    return [(name, item) for name, item in attributes.items() if isinstance(item, kind)] or None


def _rebuild(value: Any, items: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(items.values()))
    twin = copy.copy(value)
    for key, item in items.items():
        if isinstance(twin, list | dict):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin
