"""What a test can set, break and observe on the machine."""

import ctypes
import gc
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from typing import NamedTuple

from simulator._profiles import PROFILES

SCHEDULES = ("eager", "latest", "random", "timed")
_QUIRKS = ("every other call", "larger than", "not aligned to")
# In seconds, or bytes a second. The link's bandwidth is the profile's.
_SPEEDS = {
    "link_bandwidth": None,
    "link_latency": 5e-6,
    "pinning_bandwidth": 2e9,
    "launch_cost": 4e-6,
    "query_cost": 1e-6,
}
# The functions of core/controls.cpp: the result, then the arguments.
_SIGNATURES = {
    "sim_configure": [None, c_void_p],
    "sim_races": [c_char_p],
    "sim_counters": [None, c_void_p],
    "sim_now": [c_double],
    "sim_host_access": [None, c_void_p, c_size_t, c_bool],
    "sim_take_memory": [c_size_t, c_size_t, c_int],
    "sim_fail_malloc": [None, c_uint64, c_uint64, c_int],
    "sim_fail_pinning_after": [None, c_size_t],
    "sim_fail_copy": [None, c_uint64, c_uint64],
    "sim_corrupt": [None, c_char_p, c_uint64],
    "sim_set_quirk": [None, c_char_p, c_int, c_size_t],
    "sim_set_capturing": [None, c_bool],
    "sim_capturing": [c_bool],
}


class _Config(ctypes.Structure):
    _fields_ = (
        ("devices", c_int),
        ("card", c_uint8),
        ("total", c_size_t),
        ("capacity", c_size_t),
        ("host_memory", c_size_t),
        ("schedule", c_int),
        ("seed", c_uint64),
        ("hollow", c_bool),
        ("counts_host_time", c_bool),
        *((name, c_double) for name in _SPEEDS),
    )


class Counters(NamedTuple):
    """Since `configure`, in the order of the C++ struct."""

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


class Controls:
    """The devices and the profile last for the process. `defaults` are those of `configure`."""

    def __init__(self, library, *, devices=1, profile="h100", **defaults):
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        self._library, self._devices, self._defaults = library, devices, defaults
        self.profile = PROFILES[profile]
        self._apply(**defaults)

    def configure(self, **options):
        """Start afresh: what is not given takes the value that the process started with.

        Finishes all work, empties torch's caches, and resets the time, counters and faults. Live
        tensors and unread races stay, but large ones lose their values if `hollow` changes.

        The options are `schedule` and its `seed`; `hollow`; `host_time`; `capacity`, the bytes of
        each device that no other process holds, which may exceed the card's; `host_memory`, the
        bytes that can be pinned; and the speeds listed above.
        """
        import torch

        # The program may see fewer devices than there are.
        devices = range(torch.accelerator.device_count())
        if sum(map(torch.accelerator.memory_allocated, devices)) > self._allocated_at_rest:
            gc.collect()
            self._allocated_at_rest = sum(map(torch.accelerator.memory_allocated, devices))
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        self.empty_pinned_cache()
        for device in devices:
            torch.accelerator.reset_peak_memory_stats(device)
        self._apply(**{**self._defaults, **options})

    _allocated_at_rest = 0

    def _apply(
        self,
        *,
        schedule="latest",
        seed=0,
        hollow=False,
        host_time=False,
        capacity=None,
        host_memory=None,
        **speeds,
    ):
        if schedule not in SCHEDULES:
            raise ValueError(f"the schedule is {schedule!r}; use one of {SCHEDULES}")
        if unknown := speeds.keys() - _SPEEDS.keys():
            raise TypeError(f"there is no option {unknown.pop()!r}")
        profile = self.profile
        config = _Config(
            devices=self._devices,
            card=profile.card,
            total=max(profile.total, capacity or 0),
            capacity=capacity or profile.total,
            host_memory=host_memory or profile.host_memory,
            schedule=SCHEDULES.index(schedule),
            seed=seed,
            hollow=hollow,
            counts_host_time=host_time,
            **{**_SPEEDS, "link_bandwidth": profile.link_bandwidth, **speeds},
        )
        self._library.sim_configure(ctypes.byref(config))
        self.hollow = hollow

    def races(self):
        """Return the reports, and forget them."""
        return self._library.sim_races().decode().splitlines()

    def counters(self):
        values = (c_uint64 * len(Counters._fields))()
        self._library.sim_counters(values)
        return Counters(*values)

    def now(self):
        """The host's virtual time, in seconds. Synchronise first to get the device's."""
        return self._library.sim_now()

    def host_access(self, tensor, *, write=False):
        """Declare that the host touches a contiguous pinned tensor. CPU operators go unseen."""
        self._library.sim_host_access(tensor.data_ptr(), tensor.nbytes, write)

    def empty_pinned_cache(self):
        """Unpin what torch keeps for reuse, where it keeps any."""

    def take_memory(self, nbytes, *, device=0):
        """Another process takes up to this much of what is free on a device. Returns how much."""
        return self._library.sim_take_memory(nbytes, self._checked(device))

    def fail_malloc(self, nth=1, count=2, *, device=0):
        """Refuse `count` requests that pass a device's cache, from the nth from now.

        After one refusal an allocator empties its cache and asks again. 0 cancels.
        """
        self._library.sim_fail_malloc(nth, count, self._checked(device))

    def _checked(self, device):
        if device not in range(self._devices):
            raise ValueError(f"the device is {device!r}; use an index under {self._devices}")
        return device

    def fail_pinning_after(self, nbytes):
        """Pinning fails if more than this would then be held from the system."""
        self._library.sim_fail_pinning_after(nbytes)

    def fail_copy(self, nth=1, count=1):
        """Fail `count` copies to or from the host, from the nth from now. 0 cancels."""
        self._library.sim_fail_copy(nth, count)

    def corrupt(self, operator, nth=1):
        """Change the last bit of the results of an operator, such as "aten::sin", once."""
        self._library.sim_corrupt(operator.encode(), nth)

    def set_quirk(self, operator, when, nbytes=0):
        """Change the last bit of an operator's results in some of its calls.

        `when` is "every other call", or else about its first argument: "larger than" `nbytes`, or
        "not aligned to" that many within its allocation.
        """
        self._library.sim_set_quirk(operator.encode(), 1 + _QUIRKS.index(when), nbytes)

    def set_capturing(self, capturing):
        """Make every stream say that it is capturing a graph."""
        self._library.sim_set_capturing(capturing)
