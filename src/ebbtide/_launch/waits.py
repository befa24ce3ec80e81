"""Telling a person at a terminal that a program is waiting for transfers, and is not stuck."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable

from ebbtide import _adapter
from ebbtide._base.sizes import format_size

_FIRST_NOTICE_SECONDS = 3.0
_LONGEST_SILENCE_SECONDS = 600.0
_POLL_SECONDS = 0.5


def report_long_waits() -> None:
    """For the rest of the process. A log gets nothing."""
    if _on_terminal():
        waits = _adapter.load().waits
        threading.Thread(target=_watch, args=[waits], name="ebbtide-waits", daemon=True).start()


def _watch(waits: Callable[[], tuple[float, int]]) -> None:
    """A wait lasts while most of the time is stalled. Notices grow rarer, as steps repeat."""
    patience = _FIRST_NOTICE_SECONDS
    before = began = told = waits()
    while True:
        time.sleep(_POLL_SECONDS)
        now = waits()
        if now[0] - before[0] < _POLL_SECONDS / 2:
            began = told = now
        elif now[0] - told[0] >= patience:
            _write_line(
                f"ebbtide: waiting for transfers: {now[0] - began[0]:.0f} s and "
                f"{format_size(now[1] - began[1])} so far. A larger budget or a faster disk helps."
            )
            told, patience = now, min(2 * patience, _LONGEST_SILENCE_SECONDS)
        before = now


def _on_terminal() -> bool:
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):
        return False


def _write_line(text: str) -> None:
    """A whole line above the program's bars. tqdm must be asked; rich has replaced the stream."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if (tqdm := sys.modules.get("tqdm")) is not None:
            tqdm.tqdm.write(text, file=sys.stderr)
        else:
            # A bar that the program draws itself is redrawn on the next line.
            erase = "\r\x1b[K" if sys.stderr is sys.__stderr__ else ""
            sys.stderr.write(f"{erase}{text}\n")
        sys.stderr.flush()
