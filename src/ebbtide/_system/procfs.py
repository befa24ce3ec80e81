"""Readers for the kernel's text files. A file that is missing or unreadable counts as empty.

Functions take the ``root`` under which ``proc`` and ``sys`` lie, so that tests can supply a tree.
"""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")


class Mount(NamedTuple):
    subtree: PurePosixPath  # The part of the file system that is shown at `point`.
    point: PurePosixPath
    kind: str
    source: str
    options: tuple[str, ...]


def read_lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def read_number(path: Path) -> int | None:
    """The file's one number, or None if it holds anything else, such as ``max``."""
    lines = read_lines(path)
    return int(lines[0]) if lines and lines[0].isdecimal() else None


def read_counters(path: Path) -> dict[str, int]:
    """The ``name value`` and ``Name: value kB`` lines of a file, in bytes."""
    counters = {}
    for words in map(str.split, read_lines(path)):
        if len(words) >= 2 and words[1].isdecimal():
            counters[words[0].rstrip(":")] = int(words[1]) * (1024 if words[2:] == ["kB"] else 1)
    return counters


def descendants(pid: int) -> list[int]:
    """Parents come before their children."""
    children: dict[int, list[int]] = {}
    for folder in (ROOT / "proc").glob("[0-9]*"):
        parent = read_counters(folder / "status").get("PPid", 0)
        children.setdefault(parent, []).append(int(folder.name))
    found = list(children.pop(pid, []))
    for each in found:
        found += children.pop(each, [])
    return found


def read_mounts(root: Path = ROOT) -> list[Mount]:
    """This process's mounts, oldest first."""
    mounts = []
    for line in read_lines(root / "proc/self/mountinfo"):
        before, _, after = line.partition(" - ")
        place, system = before.split(" "), after.split(" ")
        if len(place) >= 5 and len(system) >= 3:
            mounts.append(
                Mount(
                    subtree=PurePosixPath(_unescape(place[3])),
                    point=PurePosixPath(_unescape(place[4])),
                    kind=system[0],
                    source=_unescape(system[1]),
                    options=tuple(map(_unescape, system[2].split(","))),
                )
            )
    return mounts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
