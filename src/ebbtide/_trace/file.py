"""The trace file (docs/traces.md). Every later release must open what this one writes."""

import contextlib
import dataclasses
import gc
import json
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ebbtide import __version__
from ebbtide._base.errors import PlanError
from ebbtide._base.files import replace_file
from ebbtide._base.sizes import format_size
from ebbtide._trace.schema import SavedTrace

FORMAT = "ebbtide-trace"
VERSION = 1
MAX_FILE_BYTES = 1 << 30
# Parsed, a list takes twenty times the memory that its text does.
MAX_CONTAINERS = 20_000_000
_LONGEST_SECONDS = 1e9
# A file of up to one block is parsed whatever it holds, which gives the most exact reason.
_BLOCK_BYTES = 1 << 20
_NO_FORMAT = f'has no "format": "{FORMAT}". Use a file from Session.save_trace()'

_ABOUT = ("format", "version", "ebbtide_version", "torch_version")


class _Unusable(Exception):
    """Why a file cannot be used. The text follows "cannot open the trace:"."""


def write_trace(path: str | os.PathLike[str], saved: SavedTrace) -> None:
    """Replace ``path`` with a whole trace file, or else leave it as it was.

    Raises:
        PlanError: The trace could not be read back.
        OSError: The file cannot be written.
    """
    import msgspec
    import torch

    about = dict(zip(_ABOUT, (FORMAT, VERSION, __version__, str(torch.__version__)), strict=True))
    data = json.dumps(about | msgspec.to_builtins(saved), separators=(",", ":")).encode()
    try:
        _parse(data)
    except _Unusable as reason:
        raise PlanError(f"ebbtide: cannot save the trace: {reason}.") from None
    replace_file(path, data + b"\n")


def load_trace(path: str | os.PathLike[str]) -> SavedTrace:
    """Open a file that ``Session.save_trace`` wrote, in this release or any earlier one.

    Raises:
        PlanError: It is not a trace, or is damaged, too large, or from a newer release.
        OSError: The file cannot be read.
    """
    try:
        with Path(path).open("rb") as file:
            return _parse(_read(file))
    except _Unusable as error:
        reason = str(error)
    except MemoryError:
        reason = (
            "it does not fit in memory, since reading takes about eight times a file's size. "
            "If it is a trace, raise the memory limit"
        )
    # Raised here, so that its context does not keep what was read.
    raise PlanError(f"ebbtide: cannot open the trace {os.fspath(path)!r}: {reason}.")


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Looking for cycles among a long trace's objects would take most of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _read(file: BinaryIO) -> bytes | bytearray:
    """A large file is only held in memory once it is seen to name the format."""
    _check_size(os.fstat(file.fileno()).st_size)
    head = file.read(_BLOCK_BYTES)
    if not head:
        raise _Unusable("it is empty. Copy or save it again")
    if len(head) < _BLOCK_BYTES:
        return head
    if not _ascii_of(head).lstrip().startswith(b"{"):
        raise _Unusable(f"it is not a JSON object, and so {_NO_FORMAT}")
    if file.seekable():
        file.seek(0)
        _find_format(_blocks(file))
        file.seek(0)
        head = b""
    data = bytearray(head)
    for block in _blocks(file):
        data += block
    if head:  # A pipe can be read only once.
        _find_format(data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES))
    return data


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK_BYTES):
        _check_size(size := size + len(block))  # A pipe has no size beforehand.
        yield block


def _find_format(blocks: Iterable[bytes | bytearray]) -> None:
    """Keys come in any order, so the name may be anywhere, and across two blocks."""
    name, text = f'"{FORMAT}"'.encode(), b""
    for block in blocks:
        if name in (text := text[-len(name) :] + _ascii_of(block)):
            return
    raise _Unusable(f"it {_NO_FORMAT}")


def _ascii_of(block: bytes | bytearray) -> bytes | bytearray:
    """Without zeros and byte-order marks, ASCII is the same in each of JSON's encodings."""
    return block.translate(None, b"\x00\xef\xbb\xbf\xfe\xff")


@without_collection()
def _parse(data: bytes | bytearray) -> SavedTrace:
    from ebbtide._trace.validation import convert  # A run that saves no trace needs no msgspec.

    document = _parse_json(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _Unusable(f"it is JSON, but {_NO_FORMAT}")
    if type(version := document.get("version")) is not int:
        raise _Unusable(f"version must be a whole number, not {reprlib.repr(version)}")
    if version > VERSION:
        raise _Unusable(
            f"it has format version {version}, and ebbtide {__version__} reads up to {VERSION}. "
            "Upgrade ebbtide"
        )
    if version < 1:
        raise _Unusable(f"it has format version {version}, but the first is 1")
    try:
        saved = convert({key: document[key] for key in document if key not in _ABOUT}, SavedTrace)
    except ValueError as error:
        raise _Unusable(error) from None
    _check_consistent(saved)
    return dataclasses.replace(saved, device=_device_name(saved.device))


def _device_name(text: str) -> str:
    """As torch spells it. Whatever is not exactly "cpu" is planned as an accelerator."""
    if (match := re.fullmatch(r"([a-z]\w*)(:[0-9]+)?", "".join(text.lower().split()))) is None:
        shown = reprlib.repr(text)
        raise _Unusable(f'device must be a name such as "cpu" or "cuda:0", not {shown}')
    return "cpu" if re.fullmatch(r"cpu[0-9]*", match[1]) else match[0]


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise _Unusable(
            f"it is larger than the limit of {format_size(MAX_FILE_BYTES)}, "
            "which holds over a million operators"
        )


def _parse_json(data: bytes | bytearray) -> Any:
    _check_size(len(data))
    if len(data) > MAX_CONTAINERS and data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise _Unusable(f"it has more than the limit of {MAX_CONTAINERS:,} lists and objects")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats, parse_float=_number)
    except RecursionError:
        raise _Unusable("it is nested too deeply: a trace has only 5 levels") from None
    except ValueError as error:
        raise _Unusable(
            f"it is cut short, damaged or not JSON ({error}). Copy or save it again"
        ) from None


def _number(text: str) -> float | int:
    """Tools that hold every number as a double may write a whole one as 1024.0 or 1e9."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        name = next(name for name, _ in pairs if fields.pop(name, ...) is ...)
        raise _Unusable(f"it gives {reprlib.repr(name)} twice in one object. Remove one")
    return fields


def _check_consistent(saved: SavedTrace) -> None:
    """That indices are in range. The planner checks that the trace makes sense."""
    length, storages = len(saved.trace.operators), len(saved.trace.storages)
    _check_range("trace.operators", saved.trace.operators, "seconds", 0, _LONGEST_SECONDS)
    _check_range("trace.storages", saved.trace.storages, "born", 0, length - 1)
    _check_range("trace.storages", saved.trace.storages, "freed", 0, length)
    if (plan := saved.plan) is not None:
        _check_range("plan.swaps", plan.swaps, "storage", 0, storages - 1)
        _check_range("plan.drops", plan.drops, "storage", 0, storages - 1)
    if (run := saved.run) is None:
        return
    if len(run.operators) != length:
        raise _Unusable(f"it is inconsistent: it runs {len(run.operators)} operators of {length}")
    if not all(0 <= storage < storages for storage in run.away):
        raise _Unusable("run.away names a storage that does not exist")
    _check_range("run.operators", run.operators, "site", 0, len(run.sites) - 1)
    _check_range("run.events", run.events, "storage", 0, storages - 1)
    for place, items in (("run.operators", run.operators), ("run.events", run.events)):
        _check_range(place, items, "start", -_LONGEST_SECONDS, _LONGEST_SECONDS)
        _check_range(place, items, "end", -_LONGEST_SECONDS, _LONGEST_SECONDS)


def _check_range(place: str, items: Sequence[Any], name: str, low: float, high: float) -> None:
    for index, item in enumerate(items):
        if (value := getattr(item, name)) is not None and not low <= value <= high:
            raise _Unusable(
                f"{place}[{index}].{name} is {value}, which is inconsistent: it must be from "
                f"{low:.0f} to {high:.0f}"
            )
