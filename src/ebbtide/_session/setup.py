"""A session's options, checked and turned into what the engine takes."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ebbtide import _adapter, planning
from ebbtide._base.sizes import parse_size
from ebbtide._session.devices import check_allocator, resolve_budgets, total_device_bytes
from ebbtide._system.disk import Disk, resolve_disk
from ebbtide._system.limits import is_min, resolve_host_budget
from ebbtide._system.options import SMALLEST_STORAGE, parse_min_size
from ebbtide._system.ranks import torchrun_local_ranks
from ebbtide._torch import (
    device_routes,
    extensions,
    frames,
    inductor,
    new_operators,
    ram_routes,
    replaced_kernels,
    storages,
)

if TYPE_CHECKING:
    from ebbtide import _engine


_FIRST_OF_MIN = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Setup:
    device: torch.device
    budget: int  # For the whole top tier.
    most: int = 0  # If not 0, the budget grows up to this where an operator would be refused.
    min_size: int = 0
    own_cap: int | None = None  # With one, only the storages made in the session count.
    host_budget: int
    disk: Disk
    recompute: bool = True
    planner: planning.Planner | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.recompute, bool):
            raise TypeError(f"ebbtide: recompute is True or False, not {self.recompute!r}.")
        if self.planner is not None and not callable(self.planner):
            raise TypeError(
                "ebbtide: a planner is a function from a trace and limits to a plan, "
                f"not a {type(self.planner).__name__}."
            )

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def with_budget(self, budget: int | str) -> "Setup":
        if self.own_cap is not None:
            return replace(self, own_cap=parse_size(budget, total=self.budget))
        host = "auto" if self.on_cpu else self.host_budget
        size, _ = resolve_budgets(self.device, budget, host, has_disk=bool(self.disk.folder))
        return replace(self, **_sizes(budget, size))

    def prepare_engine(self) -> "_engine.Options":
        """Load the engine, make it ready for the device, and return these options in its form."""
        prepare_process()
        from ebbtide import _engine

        threads = torch.get_num_threads()
        if not self.on_cpu:
            check_allocator(self.device)
            device_routes.watch()
        return _engine.Options(
            budget=self.budget,
            most=self.most,
            min_size=self.min_size if self.min_size > SMALLEST_STORAGE else 0,  # The engine's own.
            own_cap=self.own_cap,
            host_budget=self.host_budget,
            spill_folder=os.fsencode(self.disk.folder or ""),
            disk_cap=self.disk.cap,
            disk_room=self.disk.room,
            disk_bandwidth=self.disk.bandwidth,
            threads=threads,
            busy_cores=threads * torchrun_local_ranks() >= len(os.sched_getaffinity(0)),
            recompute=self.recompute and (self.on_cpu or _can_check_replays(self.device)),
            plans_itself=self.planner is None,
        )


def resolve_setup(
    device: torch.device,
    budget: int | str = "auto",
    *,
    host_budget: int | str = "auto",
    spill_dir: str | os.PathLike[str] | None = None,
    disk_budget: int | str = "auto",
    disk_bandwidth: float | str | None = None,
    recompute: bool = True,
    planner: planning.Planner | None = None,
    min_size: int | str = SMALLEST_STORAGE,
    needs_disk: bool = True,
) -> Setup:
    """From a session's arguments. An accelerator has the host to swap to, and needs no disk."""
    needs_disk = needs_disk and device.type == "cpu"
    disk = resolve_disk(spill_dir, disk_budget, disk_bandwidth, needed=needs_disk)
    size, host_budget = resolve_budgets(device, budget, host_budget, has_disk=bool(disk.folder))
    return Setup(
        device=device,
        **_sizes(budget, size),
        min_size=parse_min_size(min_size),
        host_budget=host_budget,
        disk=disk,
        recompute=recompute,
        planner=planner,
    )


def _sizes(budget: int | str, size: int) -> dict[str, Any]:
    if is_min(budget):
        return {"budget": min(size, _FIRST_OF_MIN), "most": size}
    return {"budget": size, "most": 0}


def prepare_process() -> None:
    """Load the engine, and show it what it must know of torch on any device."""
    engine = _adapter.load()
    example = torch.empty(2, device="cpu").untyped_storage()[1:]
    engine.learn_slices(*storages.addresses([example]))
    inductor.watch()
    new_operators.watch()
    ram_routes.watch()
    extensions.watch()
    frames.watch()


def setup_without_budget(device: torch.device) -> Setup:
    """For swaps outside any session: from the CPU to disk, or from a device to host memory."""
    return Setup(
        device=device,
        budget=total_device_bytes(device),
        host_budget=resolve_host_budget("auto"),
        disk=resolve_disk(None, "auto" if device.type == "cpu" else 0, None),
        recompute=False,
    )


def _can_check_replays(device: torch.device) -> bool:
    """The check calls ``sum`` under the engine's lock, where waiting for the GIL could deadlock."""
    if not replaced_kernels.has_python_sum(device):
        return True
    warnings.warn(
        f"ebbtide: `sum` has a Python kernel on {device}, so replays cannot be checked, and this "
        "session only swaps. Unset PYTORCH_SUM_INNER_TREE, or pass recompute=False.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False
