"""The cache of built adapters: one file for each fingerprint.

Each file ends in a stamp, which the dynamic loader ignores, of its fingerprint and checksum. So a
file that is truncated, damaged or misnamed is a miss, not a crash.
"""

import contextlib
import os
import tempfile
import zlib
from pathlib import Path

from ebbtide._base import environment
from ebbtide._base.errors import AdapterError
from ebbtide._base.files import DRAFT_PREFIX, replace_file
from ebbtide._base.sizes import format_size

_MAX_ENTRIES = 32


def folder() -> Path:
    if chosen := environment.variable("EBBTIDE_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    if not os.path.isabs(base):
        raise AdapterError(
            "this user has no home folder to keep the adapter in. "
            "Set EBBTIDE_CACHE_DIR to a writable folder."
        )
    return Path(base, "ebbtide")


def find(fingerprint: str) -> Path | None:
    path = _entry(fingerprint)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    body = memoryview(data)[: -len(_stamp(fingerprint, b""))]
    return path if data.endswith(_stamp(fingerprint, body)) else None


def prepare() -> None:
    """Raise ``OSError`` now, not after a long build, if nothing can be stored."""
    folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder()).close()


def store(fingerprint: str, library: Path) -> Path:
    """Publish ``library`` atomically. Processes that have loaded an older file keep theirs."""
    body = library.read_bytes()
    path = _entry(fingerprint)
    # An image is often built by one user and run by another.
    replace_file(path, body + _stamp(fingerprint, body), mode=0o755)
    _prune()
    return path


def describe() -> str:
    entries = list(folder().glob("adapter-*.so"))
    size = format_size(sum(path.stat().st_size for path in entries))
    return f"{folder()} ({len(entries)} adapter{'s' * (len(entries) != 1)}, {size})"


def clear() -> int:
    """Return the bytes freed. The folder may hold the user's files too, and builds under way."""
    size = 0
    for path in [*folder().glob("adapter-*.so"), *folder().glob("build-*-*.log")]:
        with contextlib.suppress(FileNotFoundError):
            if path.suffix == ".so" or not path.with_suffix("").exists():
                size += path.stat().st_size
                path.unlink()
    return size


def _entry(fingerprint: str) -> Path:
    return folder() / f"adapter-{fingerprint}.so"


def _stamp(fingerprint: str, body: bytes | memoryview) -> bytes:
    return f"\nebbtide {fingerprint} {zlib.crc32(body):08x}\n".encode()


def _prune() -> None:
    # Another process may be pruning too.
    with contextlib.suppress(OSError):
        entries = [*folder().glob("adapter-*.so"), *folder().glob(f"{DRAFT_PREFIX}*")]
        entries.sort(key=os.path.getmtime)
        for path in entries[:-_MAX_ENTRIES]:
            path.unlink()
