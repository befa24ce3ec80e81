"""A simulated accelerator for torch, named "sim", that is harsher than a real one.

It becomes the process's accelerator for good, so install it only in a process of its own, before
the first backward pass and before anything that hooks torch's operators.
"""

import functools

import torch

from simulator import _device_module
from simulator._controls import SCHEDULES, Counters, Simulator
from simulator._library import library
from simulator._speeds import Speeds, h100

__all__ = ["SCHEDULES", "Counters", "Simulator", "Speeds", "h100", "install"]


@functools.cache
def install():
    """Build the backend if need be, register it, and return its controls."""
    loaded = library()
    torch.utils.rename_privateuse1_backend("sim")
    loaded.sim_install()
    torch._register_device_module("sim", _device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    return Simulator()
