"""The accelerator of this process, real or emulated, and its clock."""

import gc
import os
from collections.abc import Callable

import torch

GiB = 1 << 30
_SMALLEST_H100 = 70 * GiB


def open_card() -> torch.device:
    """Select deterministic kernels, without which two stock runs would differ."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
    torch.use_deterministic_algorithms(True)
    # Filling would add an operator to every allocation.
    torch.utils.deterministic.fill_uninitialized_memory = False
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        raise SystemExit(
            f"torch {torch.__version__} finds no GPU or other accelerator here. "
            "`make bench-simulated` and `make test-device` run on an emulator."
        )
    return torch.device(accelerator.type, 0)


def is_emulated() -> bool:
    return "emulated" in torch.get_device_module().get_device_name().lower()


def profile() -> str:
    """The emulator's profile that is nearest to this card."""
    return "h100" if torch.accelerator.get_memory_info()[1] >= _SMALLEST_H100 else "pcie4"


def label() -> str:
    name = torch.get_device_module().get_device_name()
    return f"{f'EMULATED {profile()}' if is_emulated() else name}, torch {torch.__version__}"


def take_workspaces(device: torch.device) -> None:
    """Else the libraries would cut theirs from a large segment, which they would keep."""
    weight = torch.ones(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    (weight @ weight).sum().backward()
    del weight
    release_memory()


def release_memory() -> None:
    gc.collect()
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()


def timestamp() -> torch.Event:
    """When the current stream gets here. An idle stream does so at once, and so times the host."""
    event = torch.Event(torch.accelerator.current_accelerator(), enable_timing=True)
    event.record()
    return event


def seconds_between(start: torch.Event, end: torch.Event) -> float:
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def seconds_of(action: Callable[[], object]) -> float:
    """From an idle device until the host and the current stream have both finished `action`."""
    torch.accelerator.synchronize()
    start = timestamp()
    action()
    return seconds_between(start, timestamp())
