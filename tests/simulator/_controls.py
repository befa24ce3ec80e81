"""What a test can set, break and observe on the device."""

import ctypes
import dataclasses
import gc
from typing import NamedTuple

import torch

from simulator._library import library
from simulator._speeds import Speeds

SCHEDULES = ("eager", "latest", "random", "timed")


class Counters(NamedTuple):
    """Since `configure`. All but the last are in the order of the C++ struct."""

    host_waits: int
    kernels: int
    h2d_copies: int
    h2d_bytes: int
    d2h_copies: int
    d2h_bytes: int
    d2d_copies: int
    d2d_bytes: int
    device_mallocs: int
    device_frees: int
    pinned_mallocs: int
    pinned_bytes: int
    peak_pinned_bytes: int
    workspace_failures: int


class Simulator:
    device = property(lambda _: torch.device("sim", 0))

    def configure(
        self,
        *,
        capacity=1 << 30,
        schedule="latest",
        seed=0,
        scale=1,
        hollow=False,
        speeds=None,
        **speed_changes,
    ):
        """Start afresh: what is not given takes its default.

        Finishes all work, empties the caches, and resets the time, counters, statistics, cap and
        faults. Live tensors and unread races stay. `scale` divides the allocator's segment sizes.
        """
        if schedule not in SCHEDULES:
            raise ValueError(f"the schedule is {schedule!r}; use one of {SCHEDULES}")
        if scale not in [1 << power for power in range(11)]:
            raise ValueError(f"the scale is {scale}; use a power of two up to 1024")
        figures = dataclasses.astuple(dataclasses.replace(speeds or Speeds(), **speed_changes))
        if torch.accelerator.memory_allocated() > 0:
            gc.collect()
        packed = (ctypes.c_double * len(figures))(*figures)
        library().sim_configure(capacity, SCHEDULES.index(schedule), seed, scale, hollow, packed)

    def races(self):
        """Return the reports, and forget them."""
        return library().sim_races().decode().splitlines()

    def counters(self):
        values = (ctypes.c_uint64 * (len(Counters._fields) - 1))()
        library().sim_counters(values)
        return Counters(*values, library().sim_workspace_failures())

    def now(self):
        """The host's virtual time, in seconds. Synchronise first to get the device's."""
        return library().sim_now()

    def advance(self, seconds):
        """Let the host spend virtual time."""
        library().sim_advance(seconds)

    def host_access(self, tensor, *, write=False):
        """Declare that the host touches a contiguous pinned tensor. CPU operators go unseen."""
        library().sim_host_access(tensor.data_ptr(), tensor.nbytes, write)

    def empty_pinned_cache(self):
        library().sim_empty_pinned_cache()

    def take_memory(self, nbytes):
        """Another process takes up to this much of what is free. Returns how much."""
        return library().sim_take_memory(nbytes)

    def give_back_memory(self):
        library().sim_give_back_memory()

    def fail_allocation(self, nth=1, count=1):
        """Fail `count` device allocations, from the nth from now, cached or not. 0 cancels."""
        library().sim_fail_allocation(nth, count)

    def fail_pinning_after(self, nbytes):
        """Pinning fails if more than this would then be held from the system."""
        library().sim_fail_pinning_after(nbytes)

    def set_capturing(self, capturing):
        """Make every stream say that it is capturing a graph."""
        library().sim_set_capturing(capturing)
