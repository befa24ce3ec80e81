"""Which device a session manages, what its memory allows, and the cap on its allocator."""

import glob
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ebbtide._base.sizes import format_size, parse_size
from ebbtide._system.limits import (
    LEAST_HOST_BUDGET,
    find_limits,
    free_share,
    is_auto,
    is_min,
    resolve_budget,
    resolve_host_budget,
    total_bytes,
)
from ebbtide._system.procfs import ROOT, read_counters
from ebbtide._system.ranks import launchers_devices, torchrun_local_ranks
from ebbtide._torch import free_memory, gpu_counts

Device = torch.device | str | int | None

# The rest is left for what libraries take past the allocator, such as kernels' code.
_SAFE_SHARE = 0.9
# Where the device's memory is RAM, the host tier need only carry transfers to the disk.
_STAGING_SHARE = 0.05
_MOST_STAGING = 1 << 30
# An expandable segment may pass the cap by up to one of these.
_EXPANDABLE_PAGE = 20 << 20
# What a loaded driver puts in /dev: NVIDIA's, Jetson's two, AMD's, Intel's, and any under WSL.
_DRIVER_FILES = {
    "cuda": ("nvidiactl", "nvgpu", "nvhost-ctrl-gpu", "kfd", "dxg"),
    "xpu": ("dri/renderD*", "dxg"),
}

_fractions_before_cap: dict[torch.device, float] = {}


def resolve_device(device: Device) -> torch.device:
    """Return the CPU, or the process's accelerator with an index. ``None`` prefers the latter."""
    try:
        named = torch.device((_accelerator() or "cpu") if device is None else device)
    except (RuntimeError, TypeError):
        named = None
    if named is not None and named.type == "cpu":
        return torch.device("cpu")
    if (accelerator := _accelerator()) is None:
        raise ValueError(
            f"ebbtide: device {device!r} is not available: torch finds no accelerator here, so "
            'only the CPU can be managed. Pass device="cpu", or leave it out.'
        )
    count = torch.accelerator.device_count()
    if named is None or named.type != accelerator.type or (named.index or 0) >= count:
        known = ", ".join(f'"{accelerator.type}:{index}"' for index in range(count))
        raise ValueError(f'ebbtide: device {device!r} is not available. Use "cpu", {known}.')
    index = torch.accelerator.current_device_index() if named.index is None else named.index
    return torch.device(named.type, index)


def resolve_devices(devices: Device | Sequence[Device]) -> list[torch.device]:
    """One device, or a list of accelerators. One that is named twice counts once."""
    if not isinstance(devices, list | tuple | range):
        return [resolve_device(cast(Device, devices))]
    resolved = list(dict.fromkeys(map(resolve_device, devices)))
    if not resolved or (len(resolved) > 1 and torch.device("cpu") in resolved):
        raise ValueError(
            f"ebbtide: device={devices!r} is not valid. A session manages the CPU, or one or more "
            'accelerators: pass "cpu", or a list such as ["cuda:0", "cuda:1"].'
        )
    return resolved


def accelerator_type() -> str | None:
    """The one that torch was built for, or that a plug-in has added. It starts no driver."""
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


def may_have_accelerator() -> bool:
    """Starts no driver, which would fix the visible devices and be of no use to a forked child."""
    kind = accelerator_type()
    if kind == "cuda" and (count := gpu_counts.visible()) is not None:
        return count > 0
    if kind in _DRIVER_FILES:
        return any(glob.glob(f"/dev/{name}") for name in _DRIVER_FILES[kind])
    return kind is not None


def peak_so_far(device: torch.device) -> int:
    """As a budget counts it."""
    if device.type == "cpu":
        return read_counters(ROOT / "proc/self/status").get("VmHWM", 0)
    return torch.accelerator.max_memory_reserved(device)


def total_device_bytes(device: torch.device) -> int:
    return total_bytes() if device.type == "cpu" else torch.accelerator.get_memory_info(device)[1]


def resolve_device_budget(budget: int | str, device: torch.device) -> int:
    """Turn ``"auto"`` or a size into bytes: resident on the CPU, else reserved by the allocator."""
    if device.type == "cpu":
        return resolve_budget(budget)
    with free_memory.real():
        free, total = torch.accelerator.get_memory_info(device)
    sharers = _ranks_per_device(device)
    if not is_auto(budget) and not is_min(budget):
        return parse_size(budget, total=total // sharers)
    reachable = torch.accelerator.memory_reserved(device) + free // sharers
    return int(min(reachable * _SAFE_SHARE, total * _present_fraction(device)))


def resolve_budgets(
    device: torch.device, budget: int | str, host_budget: int | str, *, has_disk: bool
) -> tuple[int, int]:
    """The device's budget and the host's, which may have to fit in one memory together."""
    budget = "auto" if is_min(budget) else budget
    on_device, on_host = resolve_device_budget(budget, device), resolve_host_budget(host_budget)
    if not _uses_system_memory(device):
        return on_device, on_host
    # The driver's own figure counts the page cache as used.
    room = int((torch.accelerator.memory_reserved(device) + free_share()) * _SAFE_SHARE)
    if is_auto(host_budget):
        # Swapping to the host frees nothing, so it is for when tensors have nowhere else to go.
        spare = 0 if has_disk or is_auto(budget) else min(room - on_device, on_host)
        on_host = max(min(int(room * _STAGING_SHARE), _MOST_STAGING), spare, LEAST_HOST_BUDGET)
    if is_auto(budget):
        if on_host >= room:
            raise ValueError(
                f"ebbtide: {device} shares its memory with the host, and a host budget of "
                f"{format_size(on_host)} leaves it none of the {format_size(room)} that can be "
                "used. Lower host_budget, or leave it out."
            )
        most = total_device_bytes(device) * min(_SAFE_SHARE, _present_fraction(device))
        on_device = min(room - on_host, int(most))
    return on_device, on_host


def check_allocator(device: torch.device) -> None:
    backend = getattr(_module_of(device), "get_allocator_backend", lambda: "native")()
    if backend != "native":
        raise ValueError(
            f"ebbtide: {device} uses the allocator {backend!r}, and a budget needs torch's own. "
            "Take the backend out of PYTORCH_ALLOC_CONF."
        )


def cap_switch(device: torch.device) -> Callable[[int | None], None] | None:
    """Return a function that caps the allocator at a size, or with None puts its old cap back.

    torch has no generic call for this, but the back ends that can do it agree on a name.
    """
    set_fraction = getattr(_module_of(device), "set_per_process_memory_fraction", None)
    if set_fraction is None:
        warnings.warn(
            f"ebbtide: the allocator of {device} cannot be capped, so the budget is best effort. "
            "stats().over_budget_bytes reports any excess.",
            RuntimeWarning,
            stacklevel=1,
        )
        return None
    settings = " ".join(value for name, value in os.environ.items() if name.endswith("ALLOC_CONF"))
    slack = _EXPANDABLE_PAGE if re.search(r"expandable_segments *: *True", settings) else 0
    total = total_device_bytes(device)

    def switch(size: int | None) -> None:
        old = _fractions_before_cap[device] = _present_fraction(device)
        if size is None:
            set_fraction(_fractions_before_cap.pop(device), device.index)
        else:
            # The allocator multiplies it back and rounds down.
            set_fraction(min((max(size - slack, 0) + 0.5) / total, old), device.index)

    return switch


def _accelerator() -> torch.device | None:
    """Asking starts the driver, which a program that names the CPU has no use for."""
    return torch.accelerator.current_accelerator(check_available=True)


def _ranks_per_device(device: torch.device) -> int:
    ranks, devices = torchrun_local_ranks(), torch.accelerator.device_count()
    if ranks > 1 and devices == 1 and (pool := launchers_devices()) is not None:
        devices = len(pool) or (device.type == "cuda" and gpu_counts.installed()) or ranks
    return math.ceil(ranks / devices)


def _uses_system_memory(device: torch.device) -> bool:
    """As the GPU of a DGX Spark or a Jetson does."""
    get_properties = getattr(_module_of(device), "get_device_properties", None)
    if get_properties is None:
        return False
    properties = get_properties(device.index)
    if not any(getattr(properties, name, 0) for name in ("is_integrated", "is_integrated_gpu")):
        return False
    # The firmware may set memory aside for AMD's, and the kernel then does not count it as RAM.
    return not torch.version.hip or total_device_bytes(device) <= find_limits()[0].total


def _present_fraction(device: torch.device) -> float:
    """The program's own cap on the allocator."""
    if device in _fractions_before_cap:
        return _fractions_before_cap[device]
    getter = getattr(_module_of(device), "get_per_process_memory_fraction", None)
    return 1.0 if getter is None else min(float(getter(device.index)), 1.0)


def _module_of(device: torch.device) -> Any:
    return getattr(torch, device.type, None)
