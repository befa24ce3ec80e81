"""How much memory this process may use, given the machine, its cgroups and its rlimits."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ebbtide._base.sizes import parse_size
from ebbtide._system.procfs import ROOT, read_counters, read_lines, read_mounts, read_number
from ebbtide._system.ranks import local_ranks

# The rest is left for page tables, the page cache and the growth of other processes.
_SAFE_SHARE = 0.9
# The kernel cannot reclaim pinned pages, and data loading needs memory too.
_PINNED_SHARE = 0.5
LEAST_HOST_BUDGET = 1 << 20
# cgroup v1 spells "no limit" as a number just under 2**63.
_UNLIMITED = 1 << 60


class Limit(NamedTuple):
    name: str
    total: int
    free: int  # How much more this process could take now.
    shared: bool  # Whether other processes draw on it too.
    safe_share: float = _SAFE_SHARE


def resolve_budget(budget: int | str, *, root: Path = ROOT) -> int:
    """Bytes of whole-process peak resident memory. For ``"min"``, the most that it may grow to."""
    if is_auto(budget) or is_min(budget):
        return _auto_budget(root)
    return parse_size(budget, total=total_bytes(root=root))


def resolve_host_budget(budget: int | str, *, root: Path = ROOT) -> int:
    """Turn ``"auto"`` or a size into bytes of pinned memory."""
    if is_auto(budget):
        return max(int(free_share(root=root) * _PINNED_SHARE), LEAST_HOST_BUDGET)
    size = parse_size(budget, total=total_bytes(root=root))
    if size < LEAST_HOST_BUDGET:
        raise ValueError(
            f"ebbtide: a host budget of {size} bytes is below the least, 1MiB, which copies to "
            "the disk pass through. Check its unit."
        )
    return size


def is_auto(size: int | str) -> bool:
    return isinstance(size, str) and size.strip().lower() == "auto"


def is_min(size: int | str) -> bool:
    return isinstance(size, str) and size.strip().lower() == "min"


def total_bytes(*, root: Path = ROOT) -> int:
    """The most that this process may ever use. Local ranks split what they share evenly."""
    return min(limit.total // _claimants(limit) for limit in find_limits(root=root))


def available_bytes(*, root: Path = ROOT) -> int:
    """How much more this process could make resident now."""
    return min(limit.free for limit in find_limits(root=root))


def free_share(*, root: Path = ROOT) -> int:
    """This rank's part of what is available."""
    return min(limit.free // _claimants(limit) for limit in find_limits(root=root))


def find_limits(*, root: Path = ROOT) -> list[Limit]:
    """Every limit in force. The first is the machine's memory."""
    status = read_counters(root / "proc/self/status")
    # The kernel calls our code pages reclaimable, but they are in use and already in our RSS.
    own_cache = status.get("RssFile", 0)
    return [_machine_limit(root, own_cache), *_cgroup_limits(root, own_cache), *_rlimits(root)]


def _auto_budget(root: Path) -> int:
    resident = read_counters(root / "proc/self/status").get("VmRSS", 0)
    return min(
        int(min(resident + limit.free // _claimants(limit), limit.total) * limit.safe_share)
        for limit in find_limits(root=root)
    )


def _claimants(limit: Limit) -> int:
    return local_ranks() if limit.shared else 1


def _machine_limit(root: Path, own_cache: int) -> Limit:
    info = read_counters(root / "proc/meminfo")
    total = info.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = info.get("MemAvailable", info.get("MemFree", total))
    return Limit("machine memory", total, max(available - own_cache, 0), shared=True)


def _cgroup_limits(root: Path, own_cache: int) -> Iterator[Limit]:
    for version, folder in _cgroup_folders(root):
        stat = read_counters(folder / "memory.stat")
        if version == 2:
            caps = {name: read_number(folder / name) for name in ("memory.max", "memory.high")}
            usage = read_number(folder / "memory.current")
            cache = ("active_file", "inactive_file", "slab_reclaimable")
            reclaimable = sum(stat.get(name, 0) for name in cache)
        else:
            own = read_number(folder / "memory.limit_in_bytes")
            # This one also covers ancestors that a container can't see.
            inherited = stat.get("hierarchical_memory_limit")
            caps = {"memory.limit_in_bytes": min(own or _UNLIMITED, inherited or _UNLIMITED)}
            usage = read_number(folder / "memory.usage_in_bytes")
            reclaimable = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        used = max((usage or 0) - max(reclaimable - own_cache, 0), 0)
        for name, cap in caps.items():
            if cap is not None and cap < _UNLIMITED:
                yield Limit(f"cgroup v{version} {name}", cap, max(cap - used, 0), shared=True)


def _cgroup_folders(root: Path) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's memory cgroup and of each visible ancestor."""
    mounts = read_mounts(root)
    for line in read_lines(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            version, candidates = 2, [m for m in mounts if m.kind == "cgroup2"]
        elif "memory" in controllers.split(","):
            version, candidates = 1, [m for m in mounts if m.kind == "cgroup"]
            candidates = [m for m in candidates if "memory" in m.options]
        else:
            continue
        group = PurePosixPath(path)
        for mount in candidates:
            # A container may see a host's path here while only its own group is mounted.
            inside = group.is_relative_to(mount.subtree) and ".." not in group.parts
            relative = group.relative_to(mount.subtree) if inside else PurePosixPath()
            for level in (relative, *relative.parents):
                yield version, root / mount.point.relative_to("/") / level


def _rlimits(root: Path) -> Iterator[Limit]:
    status = read_counters(root / "proc/self/status")
    kinds = (
        ("Max data size", "ulimit -d", "VmData"),
        ("Max address space", "ulimit -v", "VmSize"),
    )
    for line in read_lines(root / "proc/self/limits"):
        for label, name, counter in kinds:
            if line.startswith(label) and (soft := line[len(label) :].split()[0]).isdecimal():
                free = max(int(soft) - status.get(counter, 0), 0)
                # The engine keeps its own headroom under these, so none is taken here.
                yield Limit(name, int(soft), free, shared=False, safe_share=1.0)
