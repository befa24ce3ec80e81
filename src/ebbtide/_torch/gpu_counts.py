"""Counting GPUs through the vendor's management library, which starts no driver."""

import contextlib
import warnings
from typing import Any

import torch

_cuda: Any = torch.cuda


def visible() -> int | None:
    """``None`` if the library fails. ``torch.cuda.device_count`` would then ask the driver."""
    count = _cuda._device_count_amdsmi if torch.version.hip else _cuda._device_count_nvml
    with warnings.catch_warnings(action="ignore"):
        return int(found) if (found := count()) >= 0 else None


def installed() -> int | None:
    """With those that are hidden from this process. ``None`` if the library finds none."""
    count = _cuda._raw_device_count_amdsmi if torch.version.hip else _cuda._raw_device_count_nvml
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
        return max(int(count()), 0) or None
    return None
