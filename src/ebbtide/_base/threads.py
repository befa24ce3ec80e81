"""Doing work beside the caller's, in an exit handler too, where no executor can be used."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def start(work: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="ebbtide-forecast").start()
    except RuntimeError:  # From Python 3.12 on, an exit handler may start no thread.
        run()
    return future
