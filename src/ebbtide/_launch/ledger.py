"""A list to which all processes of a job on this machine can add a line.

It is a file in the first process's memory, so that nothing is left however that ends.
"""

import contextlib
import os
from typing import NamedTuple


class Entry(NamedTuple):
    pid: int
    text: str


class Ledger:
    def __init__(self, place: tuple[str, str] | None) -> None:
        """With no ``place``, or one that is out of reach, it stays empty."""
        self._place = place

    @staticmethod
    def create() -> tuple[str, str]:
        """Return its place. It outlasts an ``exec``."""
        import ctypes

        name = f"ebbtide-{os.urandom(8).hex()}"
        # conda-forge builds Python without os.memfd_create.
        if (file := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 0)) < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        return f"/proc/{os.getpid()}/fd/{file}", name

    def add(self, kind: str, text: str = "") -> None:
        with contextlib.suppress(OSError), open(self._path(), "a") as file:
            file.write(f"{kind} {os.getpid()} {text}\n")

    def entries(self, kind: str) -> list[Entry]:
        with contextlib.suppress(OSError), open(self._path()) as file:
            lines = [line.removesuffix("\n").split(" ", 2) for line in file]
            return [Entry(int(pid), text) for name, pid, text in lines if name == kind]
        return []

    def _path(self) -> str:
        # On another machine, or after the first process has ended, the path may be another file's.
        if self._place is None or self._place[1] not in os.readlink(self._place[0]):
            raise FileNotFoundError
        return self._place[0]
