"""Checking parsed JSON against annotations, and turning it into dataclasses.

A reader takes a column: all the values at one place in the format, such as every operator's name.
So a long list is checked by a few passes of built-in functions.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import operator
import reprlib
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ebbtide import __version__

_T = TypeVar("_T")
_Reader = Callable[[list[Any]], list[Any]]


class Unusable(Exception):
    """Why a document cannot be used. ``place`` grows as the error passes up through it."""

    def __init__(self, reason: str, *, place: str = "", row: int = 0) -> None:
        super().__init__(reason)
        self.place = place
        self.row = row  # In the column of the reader that it is passing through.

    def __str__(self) -> str:
        return f"{self.place.removeprefix('.') or 'it'} {self.args[0]}"


def read(kind: type[_T], value: Any, *, place: str = "") -> _T:
    try:
        result: _T = _reader(typing.cast(Any, kind))([value])[0]
    except Unusable as reason:
        reason.place = place + reason.place
        raise
    return result


def as_json(value: Any) -> Any:
    """For ``json.dumps``'s ``default``."""
    if isinstance(value, Sequence):
        return list(value)
    kind: Any = type(value)
    return {name: getattr(value, name) for name in _field_names(kind)}


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


@functools.cache
def _reader(kind: Any) -> _Reader:
    if dataclasses.is_dataclass(kind):
        return _dataclass_reader(kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        (inner,) = set(arguments) - {types.NoneType}
        return functools.partial(_read_optional, _reader(inner))
    if origin in (tuple, Sequence):
        return functools.partial(_read_lists, _reader(arguments[0]))
    if origin is Mapping:
        return functools.partial(_read_mappings, _reader(arguments[1]))
    if origin is typing.Literal:
        return functools.partial(_read_choices, arguments)
    readers: dict[type, _Reader] = {
        bool: functools.partial(_expect, bool, "true or false"),
        float: _read_floats,
        int: _read_ints,
        str: functools.partial(_expect, str, "text"),
    }
    return readers[kind]


def _dataclass_reader(kind: Any) -> _Reader:
    hints = typing.get_type_hints(kind)
    fields = {field.name: field for field in dataclasses.fields(kind)}

    def read_objects(rows: list[Any]) -> list[Any]:
        _expect(dict, "an object", rows)
        if unknown := set(itertools.chain.from_iterable(rows)) - fields.keys():
            row, name = next(
                (i, name) for i, each in enumerate(rows) for name in each if name in unknown
            )
            raise Unusable(
                f"has a field {reprlib.repr(name)} that ebbtide {__version__} does not know. "
                "Check its spelling, or upgrade ebbtide",
                row=row,
            )
        objects = list(map(object.__new__, itertools.repeat(kind, len(rows))))
        for name, field in fields.items():
            column = _read_field(_reader(hints[name]), field, rows)
            collections.deque(map(getattr(kind, name).__set__, objects, column), maxlen=0)
        return objects

    return read_objects


def _read_field(reader: _Reader, field: dataclasses.Field[Any], rows: list[Any]) -> list[Any]:
    name = field.name
    try:
        column = list(map(operator.itemgetter(name), rows))
    except KeyError:
        if field.default is dataclasses.MISSING:
            row = next(i for i, each in enumerate(rows) if name not in each)
            raise Unusable(f"has no field {name!r}", row=row) from None
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        column = [row.get(name, default) for row in rows]
    try:
        return reader(column)
    except Unusable as reason:
        reason.place = f".{name}{reason.place}"
        raise


def _read_optional(reader: _Reader, column: list[Any]) -> list[Any]:
    given = [value for value in column if value is not None]
    try:
        values = reader(given) if given else given
    except Unusable as reason:
        reason.row = [i for i, value in enumerate(column) if value is not None][reason.row]
        raise
    if values is given:
        return column
    rest = iter(values)
    return [None if value is None else next(rest) for value in column]


def _read_lists(reader: _Reader, column: list[Any]) -> list[Any]:
    _expect(list, "a list", column)
    items = list(itertools.chain.from_iterable(column))
    try:
        values = reader(items)
    except Unusable as reason:
        starts = [0, *itertools.accumulate(map(len, column))]
        row = bisect.bisect_right(starts, reason.row) - 1
        reason.place, reason.row = f"[{reason.row - starts[row]}]{reason.place}", row
        raise
    if values is items:
        return list(map(tuple, column))
    rest = iter(values)
    return [tuple(itertools.islice(rest, len(each))) for each in column]


def _read_mappings(reader: _Reader, column: list[Any]) -> list[Any]:
    rows = _expect(dict, "an object", column)
    values = _read_lists(reader, [list(row.values()) for row in rows])
    return [dict(zip(*pair, strict=True)) for pair in zip(rows, values, strict=True)]


def _read_choices(choices: tuple[str, ...], column: list[Any]) -> list[Any]:
    description = f"one of {', '.join(choices)}"
    if not set(_expect(str, description, column)) <= set(choices):
        _require(choices.__contains__, description, column)
    return column


def _read_ints(column: list[Any]) -> list[Any]:
    if _types(column) <= {int} and max(map(abs, column), default=0) < 2**63:
        return column
    _require(_is_whole, "a whole number that fits in 64 bits", column)
    return list(map(int, column))


def _is_whole(value: Any) -> bool:
    # Tools that hold every number as a double may write 1024.0 or 1e9.
    if type(value) is float:
        return value.is_integer() and abs(value) < 2**53
    return type(value) is int and abs(value) < 2**63


def _read_floats(column: list[Any]) -> list[Any]:
    if _types(column) <= {float} and math.isfinite(sum(column)):
        return column
    _require(
        lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max,
        "a finite number",
        column,
    )
    return list(map(float, column))


def _expect(kind: type, description: str, column: list[Any]) -> list[Any]:
    if not _types(column) <= {kind}:
        _require(lambda value: type(value) is kind, description, column)
    return column


def _types(column: list[Any]) -> set[type]:
    return set(map(type, column))


def _require(is_good: Callable[[Any], bool], description: str, column: list[Any]) -> None:
    for row, value in enumerate(column):
        if not is_good(value):
            shown = "null" if value is None else reprlib.repr(value)
            raise Unusable(f"must be {description}, not {shown:.60}", row=row)
