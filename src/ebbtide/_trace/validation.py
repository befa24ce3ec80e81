"""Turning parsed JSON into dataclasses with msgspec, and putting its errors in plain words."""

import dataclasses
import functools
import re
import reprlib
import sys
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ebbtide import __version__

_T = TypeVar("_T")
_UNIONS = (types.UnionType, typing.Union)
# The engine holds 64-bit integers, and JSON has no infinity or NaN.
_BOUNDED = {
    int: Annotated[int, msgspec.Meta(gt=-(2**63), le=2**63 - 1)],
    float: Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)],
}
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number that fits in 64 bits",
    float: "a finite number",
    str: "text",
    tuple: "a list",
    Sequence: "a list",
}


def convert(document: dict[str, Any], kind: type[_T]) -> _T:
    """Raises ``ValueError``, with the place in the document and what is wrong there."""
    try:
        msgspec.convert(document, _strict(typing.cast(Any, kind)))
    except msgspec.ValidationError as error:
        raise ValueError(_explain(str(error), document, kind)) from None
    except UnicodeError as error:  # Half of a surrogate pair, where a name is looked up.
        raise ValueError(f"it has a damaged name ({error.args[1]!a:.60})") from None
    result: _T = _with_tuples(msgspec.convert(document, kind))
    return result


@functools.cache
def _strict(kind: Any) -> Any:
    """The same type with bounded numbers, and with structs, which can refuse unknown fields."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = [
            (each.name, _strict(hints[each.name]), _default(each))
            for each in dataclasses.fields(kind)
        ]
        return msgspec.defstruct("Strict", fields, kw_only=True, forbid_unknown_fields=True)
    origin = typing.get_origin(kind)
    if origin is None or origin is Literal:
        return _BOUNDED.get(kind, kind)
    generic: Any = typing.Union if origin in _UNIONS else origin
    return generic[tuple(map(_strict, typing.get_args(kind)))]


def _default(field: dataclasses.Field[Any]) -> Any:
    return msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default


def _with_tuples(value: Any) -> Any:
    """msgspec makes a list for a ``Sequence``. In a trace, those are never nested."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return tuple(value) if isinstance(value, list) else value
    fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return type(value)(**{name: _with_tuples(item) for name, item in fields.items()})


def _explain(message: str, value: Any, kind: Any) -> str:
    problem, place = re.split(r"(?: - at `\$\.([\w.\[\]]+)`)?\Z", message, maxsplit=1)[:2]
    place, name = place or "it", problem.partition("`")[2].removesuffix("`")
    if problem.startswith("Object missing required field"):
        return f"{place} has no field {name!r}"
    if problem.startswith("Object contains unknown field"):
        return (
            f"{place} has a field {reprlib.repr(name)} that ebbtide {__version__} does not know. "
            "Check its spelling, or upgrade ebbtide"
        )
    for step in re.findall(r"\w+|\.\.\.", place):
        if step == "...":  # msgspec does not say which value of a mapping.
            return f"{place} must be {_describe(typing.get_args(kind)[1])}"
        if step.isdecimal():
            value, kind = value[int(step)], typing.get_args(kind)[0]
        else:
            value, kind = value[step], typing.get_type_hints(kind)[step]
        kind = typing.get_args(kind)[0] if typing.get_origin(kind) in _UNIONS else kind
    shown = "null" if value is None else reprlib.repr(value)
    return f"{place} must be {_describe(kind)}, not {shown:.60}"


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return f"one of {', '.join(typing.get_args(kind))}"
    return _DESCRIPTIONS.get(typing.get_origin(kind) or kind, "an object")
