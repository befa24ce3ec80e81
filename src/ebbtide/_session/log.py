"""What a session tells the ``ebbtide`` logger: its start, and its progress now and then."""

import logging
import math
import time
from collections.abc import Callable

from ebbtide._base import environment, stderr
from ebbtide._base.sizes import format_size
from ebbtide._session.setup import Setup
from ebbtide._session.stats import Stats

_FIRST_SECONDS = 60.0
_MOST_DOUBLINGS = 4

_logger = logging.getLogger("ebbtide")


class _LastResort(logging.Handler):
    """Like the one in ``logging``, it writes only while the program has set up no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        if _logger.handlers == [self] and not (_logger.propagate and logging.root.handlers):
            stderr.write_above_bars(record.getMessage() + "\n")


def show() -> None:
    """For a program that has asked for a budget in one line, and may never set up logging."""
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if not _logger.handlers:
        _logger.addHandler(_LastResort())


def announce(setup: Setup, source: str) -> None:
    size = format_size(setup.own_cap or setup.most or setup.budget)
    size = f"as little as will do, up to {size}" if setup.most else size
    where = "RAM (cpu)" if setup.on_cpu else str(setup.device)
    below = [] if setup.on_cpu else [f"up to {format_size(setup.host_budget)} of host memory"]
    below += [str(setup.disk.folder)] if setup.disk.folder else []
    swaps = f"swapping to {', then '.join(below)}" if below else "with no disk"
    _info(f"the budget on {where} is {size} (from {source}), {swaps}")


class ProgressLog:
    """A line at the first step's end after each interval. The first intervals double."""

    def __init__(self) -> None:
        self._interval = _first_interval()
        self._longest = self._interval * 2**_MOST_DOUBLINGS
        self._since = time.monotonic()
        self._before: dict[str, Stats] = {}

    def after_step(self, stats: Callable[[], Stats]) -> None:
        if (seconds := time.monotonic() - self._since) < self._interval:
            return
        self._since, self._interval = time.monotonic(), min(2 * self._interval, self._longest)
        for name, now in stats().devices.items():
            before = self._before.get(name)
            stalled = now.stall_seconds - (before.stall_seconds if before else 0)
            written = now.written_bytes - (before.written_bytes if before else 0)
            _info(
                f"step {now.steps} on {name}: peak {format_size(now.peak_bytes)} of "
                f"{format_size(now.budget_bytes)}; in the last {seconds:.0f} s, stalled "
                f"{stalled:.1f} s and wrote {format_size(written)} to disk"
            )
            self._before[name] = now


def _first_interval() -> float:
    text = environment.variable("EBBTIDE_LOG_INTERVAL")
    try:
        seconds = float(text.lower().removesuffix("s").replace(",", ".") or _FIRST_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"ebbtide: EBBTIDE_LOG_INTERVAL is a number of seconds, not {text!r}.")
    return seconds


def _info(message: str) -> None:
    _logger.info("%s", stderr.labelled(message))
