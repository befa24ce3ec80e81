"""A build's progress line, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


def say(message: str) -> None:
    _write(f"ebbtide: {message}\n")


@contextlib.contextmanager
def progress_line(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a status. Only a terminal gets updates; a log gets two lines."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    start = time.monotonic()

    def update(status: str) -> None:
        if terminal:
            _write(f"\r\x1b[Kebbtide: {status}")

    say(title)
    try:
        yield update
    finally:
        if terminal:
            _write("\r\x1b[K")
    say(f"done in {time.monotonic() - start:.0f} s")


def _write(text: str) -> None:
    # A closed standard error must not pass for a failed build.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()
