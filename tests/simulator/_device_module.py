"""`torch.sim`: what torch asks of a backend's Python module."""

import contextlib
import ctypes
import struct

import torch

from simulator._private_use import library

# Checkpointing keeps the random state only of a backend that says so.
_initialized = True

Stream = torch.Stream
Event = torch.Event
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without one, torch 2.11 never counts the device as started, and does not synchronise it."""


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise ValueError(f"there is no sim:{index}; use sim:0")


@contextlib.contextmanager
def device(device):
    set_device(device)
    yield


def stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def is_current_stream_capturing():
    return library().sim_capturing()


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def manual_seed(seed):
    library().sim_set_random_state(seed, 0)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    set_device(device)
    seed, offset = ctypes.c_uint64(), ctypes.c_uint64()
    library().sim_get_random_state(ctypes.byref(seed), ctypes.byref(offset))
    return torch.tensor(list(bytes(seed) + bytes(offset)), dtype=torch.uint8, device="cpu")


def set_rng_state(new_state, device=None):
    set_device(device)
    library().sim_set_random_state(*struct.unpack("QQ", bytes(new_state.tolist())))


def set_per_process_memory_fraction(fraction, device=None):
    set_device(device)
    if not isinstance(fraction, float):
        raise TypeError(f"the fraction is {fraction!r}; as on CUDA, it must be a float")
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction is {fraction}; use 0 to 1")
    library().sim_set_memory_fraction(fraction)


def get_per_process_memory_fraction(device=None):
    set_device(device)
    return library().sim_memory_fraction()
