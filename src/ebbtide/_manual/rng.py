"""Keeping a replay's random state right when it skips code that used a generator."""

from collections.abc import Iterable

import torch


class RngAdvance:
    """How some code advanced the default generators. Make it before that code, then ``finish``."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        devices = {torch.device("cpu"), *(t.device for t in tensors if not t.is_meta)}
        accelerator = torch.accelerator.current_accelerator()
        module = None if accelerator is None else torch.get_device_module(accelerator)
        if accelerator is not None and getattr(module, "is_initialized", bool)():
            devices.add(torch.device(accelerator.type, torch.accelerator.current_device_index()))
        self._before = {device: _state(device) for device in devices}
        self._after: dict[torch.device, torch.Tensor] = {}

    def finish(self) -> None:
        for device in list(self._before):
            if torch.equal(state := _state(device), self._before[device]):
                del self._before[device]
            else:
                self._after[device] = state

    def skip(self) -> None:
        """Advance them as that code did, but only those that the replay has rewound."""
        for device, after in self._after.items():
            if not torch.equal(_state(device), self._before[device]):
                continue
            if device.type == "cpu":
                torch.set_rng_state(after)
            else:
                torch.get_device_module(device).set_rng_state(after, device)


def _state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
