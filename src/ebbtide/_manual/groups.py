"""Named groups of swaps: which one is current, and the number that the engine knows it by."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator

# The least recently used names are forgotten. What is left of their groups loads on demand.
MAX_NAMES = 65_536

_lock = threading.Lock()
_numbers: OrderedDict[str, int] = OrderedDict()
_fresh = itertools.count(1)


class _Current(threading.local):
    name = ""
    number = 0


current = _Current()


@contextlib.contextmanager
def entered(name: str) -> Iterator[None]:
    with _lock:
        number = _numbers[name] = _numbers.pop(name, 0) or next(_fresh)
        if len(_numbers) > MAX_NAMES:
            _numbers.popitem(last=False)
    outer = current.name, current.number
    current.name, current.number = name, number
    try:
        yield
    finally:
        current.name, current.number = outer


def number_of(name: str) -> int | None:
    return _numbers.get(name)
