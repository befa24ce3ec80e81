"""A session's options, checked and turned into what the engine takes."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ebbtide import _adapter, _compiled, _device_routes, _storages, planning
from ebbtide._devices import check_allocator, total_device_bytes
from ebbtide._disk import Disk, resolve_disk
from ebbtide._limits import local_ranks, resolve_host_budget

if TYPE_CHECKING:
    from ebbtide import _engine


@dataclass(frozen=True, kw_only=True)
class Setup:
    device: torch.device
    budget: int  # For the whole top tier.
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

    def prepare_engine(self) -> "_engine.Options":
        """Load the engine, make it ready for the device, and return these options in its form."""
        _adapter.load()
        from ebbtide import _engine

        example = torch.empty(2, device="cpu").untyped_storage()[1:]
        _engine.learn_slices(*_storages.addresses([example]))
        _compiled.watch()
        _watch_frames()
        if not self.on_cpu:
            check_allocator(self.device)
            _device_routes.watch()
        return _engine.Options(
            budget=self.budget,
            own_cap=self.own_cap,
            host_budget=self.host_budget,
            spill_folder=os.fsencode(self.disk.folder or ""),
            disk_cap=self.disk.cap,
            disk_room=self.disk.room,
            disk_bandwidth=self.disk.bandwidth,
            threads=torch.get_num_threads(),
            busy_cores=torch.get_num_threads() * local_ranks() >= len(os.sched_getaffinity(0)),
            recompute=self.recompute,
            plans_itself=self.planner is None,
        )


def setup_without_budget(device: torch.device) -> Setup:
    """For what is swapped outside any session: to disk from the CPU, else to host memory."""
    return Setup(
        device=device,
        budget=total_device_bytes(device),
        host_budget=resolve_host_budget("auto"),
        disk=resolve_disk(None, "auto" if device.type == "cpu" else 0, None),
        recompute=False,
    )


def _watch_frames() -> None:
    """Tell the engine how to find modules, optimizers and users' lines. It uses private names."""
    from ebbtide import _engine

    folders = [os.path.dirname(file) + os.sep for file in (torch.__file__, __file__)]
    _engine.watch_frames(
        torch.nn.Module._wrapped_call_impl.__code__,
        torch.optim.Optimizer.profile_hook_step(_watch_frames).__code__,
        [*folders, "torchinductor_", "<frozen ", f"{os.sep}contextlib.py"],
    )
