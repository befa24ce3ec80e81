"""Showing how far a build has got, and how long the rest will take."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ebbtide._base import stderr

_SECONDS_BETWEEN_LOG_LINES = 20.0
# The later steps include torch's headers, and take longer.
_SLOWING = 1.25


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of the finished steps and all. A log gets a line now and then."""
    start = last_line = time.monotonic()

    def report(done: int, steps: int) -> None:
        nonlocal last_line
        left = seconds_left(time.monotonic() - start, done / steps)
        status = f"compiled {done} of {steps}, about {5 * max(round(left / 5), 1)} s left"
        if stderr.is_terminal():
            stderr.write(stderr.ERASE_LINE + stderr.labelled(status))
        elif done < steps and time.monotonic() - last_line >= _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            stderr.say(status)

    stderr.say(title)
    try:
        yield report
    finally:
        if stderr.is_terminal():
            stderr.write(stderr.ERASE_LINE)
    stderr.say(f"done in {time.monotonic() - start:.0f} s")


def seconds_left(elapsed: float, share_of_steps: float) -> float:
    return float(elapsed / max(share_of_steps, 0.01) ** _SLOWING - elapsed)
