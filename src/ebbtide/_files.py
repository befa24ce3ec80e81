"""Writing a file whole or not at all."""

import os
import uuid
from pathlib import Path


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Raises ``OSError``, with ``path`` as its file name, and then leaves the file as it was."""
    try:
        _replace(Path(path), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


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
