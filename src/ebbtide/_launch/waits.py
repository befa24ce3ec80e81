"""Telling a person at a terminal that a program is waiting for transfers, and is not stuck."""

import threading
import time
from collections.abc import Callable

from ebbtide import _adapter
from ebbtide._base import stderr
from ebbtide._base.sizes import format_size

_FIRST_NOTICE_SECONDS = 3.0
_LONGEST_SILENCE_SECONDS = 600.0
_POLL_SECONDS = 0.5


def report_long_waits() -> None:
    """For the rest of the process. A log gets nothing."""
    if stderr.is_terminal():
        waits = _adapter.load().waits
        threading.Thread(target=_watch, args=[waits], name="ebbtide-waits", daemon=True).start()


def _watch(waits: Callable[[], tuple[float, int]]) -> None:
    """A wait lasts while over half of the time is stalled. Each notice doubles the next delay."""
    patience = _FIRST_NOTICE_SECONDS
    before = began = told = waits()
    while True:
        time.sleep(_POLL_SECONDS)
        now = waits()
        if now[0] - before[0] < _POLL_SECONDS / 2:
            began = told = now
        elif now[0] - told[0] >= patience:
            stderr.say(
                f"waiting for transfers: {now[0] - began[0]:.0f} s and "
                f"{format_size(now[1] - began[1])} so far. A larger budget or a faster disk helps.",
                above_bars=True,
            )
            told, patience = now, min(2 * patience, _LONGEST_SILENCE_SECONDS)
        before = now
