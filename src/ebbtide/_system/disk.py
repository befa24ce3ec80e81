"""A session's disk options, checked and turned into numbers."""

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from ebbtide._base.sizes import parse_rate, parse_size
from ebbtide._system.spill_dir import NoFolder, find_spill_dir, free_bytes, network_backing

# The rest is left for checkpoints and logs.
_SAFE_SHARE = 0.9
# Below this, one page takes a good part of a second, and the cap could not hold over every second.
_MIN_BANDWIDTH = 100_000


class Disk(NamedTuple):
    folder: Path | None  # None with no disk.
    cap: int | None
    room: int | None  # Past this, the engine swaps only what it cannot recompute.
    bandwidth: int | None
    network: str | None = None  # The kind of network file system that the folder is on.
    why_no_folder: str | None = None  # If there is none, although a disk was not ruled out.


def resolve_disk(
    spill_dir: str | os.PathLike[str] | None,
    disk_budget: int | str,
    disk_bandwidth: float | str | None,
    *,
    needed: bool = True,
) -> Disk:
    """Finding no folder is an error only if it is ``needed``, or ``disk_budget`` is a size."""
    bandwidth = None if disk_bandwidth is None else parse_bandwidth(disk_bandwidth)
    if (cap := parse_disk_budget(disk_budget)) == 0:
        return Disk(None, 0, 0, bandwidth)
    folder = find_spill_dir(spill_dir)
    if isinstance(folder, NoFolder):
        if needed or cap is not None:
            folder.fail()
        return Disk(None, 0, 0, bandwidth, why_no_folder=folder.reason)
    free = free_bytes(folder)
    room = None if free is None else int(free * _SAFE_SHARE)
    cap = parse_disk_budget(disk_budget, free=free)
    return Disk(folder, cap, room, bandwidth, network=network_backing(folder))


def parse_disk_budget(value: int | str, *, free: int | None = 1 << 40) -> int | None:
    """Return the cap in bytes, or None for ``"auto"``. A percentage is of the ``free`` space.

    The default serves to check the text before the folder is known.
    """
    if isinstance(value, str):
        text = value.strip().lower()
        if text == "auto":
            return None
        if re.fullmatch(r"0+([.,]0*)? *([kmgt]?i?b?|%)", text):
            return 0
    elif value == 0 and not isinstance(value, bool):
        return 0
    return parse_size(value, total=free)


def parse_bandwidth(value: float | str) -> int:
    """Return bytes a second, from a number or from a size with or without ``/s``."""
    if isinstance(value, str):
        value = parse_rate(value)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"ebbtide: the disk bandwidth is {value}. For no cap, leave it out.")
        value = int(value)
    rate = parse_size(value)
    if rate < _MIN_BANDWIDTH:
        raise ValueError(
            f"ebbtide: a disk bandwidth of {rate} bytes a second is below the least, 100kB/s. "
            "Check its unit, or use a disk budget of 0."
        )
    return rate
