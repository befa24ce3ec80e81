"""Tensors that live in the tier below their device."""

from collections.abc import Sequence

import torch

from ebbtide._session.devices import Device, resolve_device
from ebbtide._session.session import Session
from ebbtide._session.setup import Setup, setup_without_budget
from ebbtide._torch import storages


def empty_with_swapped_memory(
    size: int | Sequence[int], dtype: torch.dtype | None = None, device: Device = None
) -> torch.Tensor:
    """Return an uninitialised tensor that takes none of its device's memory while it is idle.

    It lives in pinned host memory for an accelerator, and on disk for the CPU. ``device`` defaults
    to the current accelerator, else the CPU. It works with or without a session.

    Raises:
        SpillError: The disk has no room for it.
    """
    resolved = resolve_device(device)
    layout = torch.empty(size, dtype=dtype, device="meta")
    tensor = torch.empty(0, dtype=layout.dtype, device=resolved)
    if layout.numel() == 0:
        return tensor.view(layout.shape)
    options = _setup_for(resolved).prepare_engine()
    from ebbtide import _engine

    (storage,) = storages.addresses(storages.storages_of([tensor]))
    _engine.allocate_below(storage, layout.nbytes, options)
    return tensor.as_strided_(layout.shape, layout.stride())


def _setup_for(device: torch.device) -> Setup:
    on_cpu = device.type == "cpu"
    session = Session.get_active()
    if session:
        session._expect_use_of(device)
    managed = session._managed_on(device) if session else None
    if managed and (managed.setup.disk.folder or not on_cpu):
        return managed.setup
    return setup_without_budget(device)
