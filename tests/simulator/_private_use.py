"""Registering the simulator as torch's PrivateUse1 back end."""

import ctypes
import functools
from ctypes import c_double, c_uint64

from simulator._controls import Controls


@functools.cache
def library():
    from simulator._build import build

    loaded = ctypes.CDLL(build("private_use") / "libprivate-use.so")
    loaded.sim_set_memory_fraction.argtypes = [c_double]
    loaded.sim_memory_fraction.restype = c_double
    loaded.sim_set_random_state.argtypes = [c_uint64, c_uint64]
    return loaded


@functools.cache
def install_private_use():
    """Build the back end if need be, register it, and return its controls."""
    import torch

    from simulator import _device_module

    controls = Controls(library())
    torch.utils.rename_privateuse1_backend("sim")
    library().sim_install()
    torch._register_device_module("sim", _device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    return controls
