"""The C functions of torch/controls.cpp."""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p

from simulator._build import build_library

# The result, then the arguments.
_SIGNATURES = {
    "sim_install": [None],
    "sim_configure": [None, c_size_t, c_int, c_uint64, c_size_t, c_bool, c_void_p],
    "sim_races": [c_char_p],
    "sim_counters": [None, c_void_p],
    "sim_workspace_failures": [c_uint64],
    "sim_now": [c_double],
    "sim_advance": [None, c_double],
    "sim_host_access": [None, c_void_p, c_size_t, c_bool],
    "sim_take_memory": [c_size_t, c_size_t],
    "sim_give_back_memory": [None],
    "sim_fail_allocation": [None, c_uint64, c_uint64],
    "sim_fail_pinning_after": [None, c_size_t],
    "sim_set_capturing": [None, c_bool],
    "sim_capturing": [c_bool],
    "sim_set_memory_fraction": [None, c_double],
    "sim_memory_fraction": [c_double],
    "sim_empty_pinned_cache": [None],
    "sim_get_random_state": [None, c_void_p, c_void_p],
    "sim_set_random_state": [None, c_uint64, c_uint64],
}


@functools.cache
def library():
    loaded = ctypes.CDLL(str(build_library()))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
