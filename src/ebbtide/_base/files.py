"""Writing a file whole or not at all."""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

DRAFT_PREFIX = ".ebbtide-"  # A process that is killed while it writes leaves such a file.


def replace_file(path: str | os.PathLike[str], data: bytes, *, mode: int | None = None) -> None:
    """Without a ``mode``, a file keeps its permissions.

    Raises ``OSError``, with ``path`` as its file name, and then leaves the file as it was.
    """
    try:
        _replace(Path(path), data, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor such as a redirected log: written to, not replaced."""
    if re.fullmatch(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+", os.path.abspath(path)):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def _replace(path: Path, data: bytes, mode: int | None) -> None:
    if is_stream(path):
        with path.open("ab") as file:
            file.write(data)
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                shutil.copymode(path, partial) if mode is None else partial.chmod(mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
