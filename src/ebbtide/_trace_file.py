"""The trace file (docs/traces.md). Every later release must open what this one writes."""

import dataclasses
import functools
import json
import os
import reprlib
import sys
import types
import typing
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ebbtide import __version__
from ebbtide._errors import PlanError
from ebbtide._sizes import format_size

if TYPE_CHECKING:
    from ebbtide import planning

FORMAT = "ebbtide-trace"
VERSION = 1
MAX_FILE_BYTES = 64 << 20

_ABOUT = ("format", "version", "ebbtide_version", "torch_version")
_Reader = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class SavedTrace:
    """A recorded step, and what it was planned for."""

    device: str
    budget_bytes: int
    limits: "planning.Limits"
    trace: "planning.Trace"


class _Unusable(Exception):
    """Why a file cannot be used. ``place`` grows as the error passes up through the document."""

    place = ""

    def __str__(self) -> str:
        return f"{self.place.removeprefix('.') or 'it'} {self.args[0]}"


def write_trace(
    path: str | os.PathLike[str],
    *,
    trace: "planning.Trace",
    limits: "planning.Limits",
    device: str,
    budget_bytes: int,
) -> None:
    """Replace ``path`` with a whole trace file, or else leave it as it was.

    Raises:
        PlanError: The trace could not be read back.
        OSError: The file cannot be written.
    """
    saved = SavedTrace(device=device, budget_bytes=budget_bytes, limits=limits, trace=trace)
    about = dict(zip(_ABOUT, (FORMAT, VERSION, __version__, str(torch.__version__)), strict=True))
    text = json.dumps(about | _as_json(saved), default=_as_json, separators=(",", ":"))
    data = f"{text}\n".encode()
    try:
        _parse(data)
    except _Unusable as reason:
        raise PlanError(f"ebbtide: cannot save the trace: {reason}.") from None
    try:
        _replace(Path(path), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def load_trace(path: str | os.PathLike[str]) -> SavedTrace:
    """Open a file that ``Session.save_trace`` wrote, in this release or any earlier one.

    Raises:
        PlanError: It is not a trace, or is damaged, too large, or from a newer release.
        OSError: The file cannot be read.
    """
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        return _parse(data)
    except _Unusable as reason:
        raise PlanError(f"ebbtide: cannot open the trace {os.fspath(path)!r}: {reason}.") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Sequence):
        return list(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _replace(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device is written to, not replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".ebbtide-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _parse(data: bytes) -> SavedTrace:
    document = _parse_json(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _Unusable(
            f'is JSON, but has no "format": "{FORMAT}". Use a file from Session.save_trace()'
        )
    version = _within("version", _read_int, document.get("version"))
    if version > VERSION:
        raise _Unusable(
            f"has format version {version}, and ebbtide {__version__} reads up to {VERSION}. "
            "Upgrade ebbtide"
        )
    if version < 1:
        raise _Unusable(f"has format version {version}, but the first is 1")
    fields = {name: value for name, value in document.items() if name not in _ABOUT}
    saved: SavedTrace = _reader(SavedTrace)(fields)
    return saved


def _parse_json(data: bytes) -> Any:
    if len(data) > MAX_FILE_BYTES:
        raise _Unusable(
            f"is larger than the limit of {format_size(MAX_FILE_BYTES)}, "
            "which holds about 250,000 operators"
        )
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise _Unusable("is nested too deeply: a trace has only 5 levels") from None
    except ValueError as error:
        raise _Unusable(
            f"is cut short, damaged or not JSON ({error}). Copy or save it again"
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise _Unusable(f"gives {reprlib.repr(name)} twice in one object. Remove one")
        fields[name] = value
    return fields


@functools.cache
def _reader(kind: Any) -> _Reader:
    """A function that checks a JSON value against an annotation, and converts it."""
    if dataclasses.is_dataclass(kind):
        return _dataclass_reader(kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        (inner,) = set(arguments) - {types.NoneType}
        read = _reader(inner)
        return lambda value: None if value is None else read(value)
    if origin in (tuple, Sequence):
        read = _reader(arguments[0])
        return lambda value: tuple(
            _within(index, read, item) for index, item in enumerate(_expect(list, "a list", value))
        )
    readers: dict[type, _Reader] = {
        bool: functools.partial(_expect, bool, "true or false"),
        float: _read_float,
        int: _read_int,
        str: functools.partial(_expect, str, "text"),
    }
    return readers[kind]


def _dataclass_reader(kind: Any) -> _Reader:
    from ebbtide import planning  # It imports this module.

    hints = typing.get_type_hints(kind, localns={"planning": planning})
    readers = {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}
    required = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    ]

    def read(value: Any) -> Any:
        fields = _expect(dict, "an object", value)
        if unknown := [name for name in fields if name not in readers]:
            raise _Unusable(
                f"has a field {reprlib.repr(unknown[0])} that ebbtide {__version__} does not know. "
                "Check its spelling, or upgrade ebbtide"
            )
        if missing := [name for name in required if name not in fields]:
            raise _Unusable(f"has no field {missing[0]!r}")
        return kind(**{name: _within(name, readers[name], item) for name, item in fields.items()})

    return read


def _within(key: str | int, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except _Unusable as reason:
        reason.place = (f"[{key}]" if isinstance(key, int) else f".{key}") + reason.place
        raise


def _read_int(value: Any) -> int:
    # Tools that hold every number as a double may write 1024.0 or 1e9.
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if type(value) is not int or abs(value) >= 2**63:
        raise _mistyped("a whole number that fits in 64 bits", value)
    return value


def _read_float(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise _mistyped("a finite number", value)
    return float(value)


def _expect(kind: type, description: str, value: Any) -> Any:
    if type(value) is not kind:
        raise _mistyped(description, value)
    return value


def _mistyped(description: str, value: Any) -> _Unusable:
    shown = "null" if value is None else reprlib.repr(value)
    return _Unusable(f"must be {description}, not {shown:.60}")
