"""A session that caps its own tensors, and not the whole of the memory."""

import math
import os
from dataclasses import dataclass
from typing import Literal

from ebbtide import planning
from ebbtide._session.devices import Device, resolve_device, total_device_bytes
from ebbtide._session.session import Session
from ebbtide._session.setup import Setup
from ebbtide._system.disk import resolve_disk

_MOST_MEBIBYTES = 1 << 36


@dataclass
class OffloadConfig:
    """Caps, in MiB, on the storages that are made inside an :class:`OffloadSession`.

    Args:
        max_resident_activation_mb: How much of them may be resident at once.
        max_offload_activation_mb: How much may be swapped out: to pinned host memory from an
            accelerator, and to disk from the CPU.
        planner: As for :class:`Session`.
    """

    __module__ = "ebbtide"

    max_resident_activation_mb: float = 1024
    max_offload_activation_mb: float = 65536
    planner: planning.Planner | None = None


class OffloadSession(Session):
    """A session whose caps count only the storages made inside it. All others stay where they are.

    In its statistics, ``budget_bytes`` and ``peak_bytes`` speak of those storages alone.
    """

    __module__ = "ebbtide"

    def __init__(
        self,
        config: OffloadConfig | None = None,
        *,
        device: Device = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if config is not None and not isinstance(config, OffloadConfig):
            raise TypeError(
                f"ebbtide: OffloadSession takes an OffloadConfig, not a {type(config).__name__}. "
                "For one budget on the whole memory, use Session."
            )
        self.config = config or OffloadConfig()
        resolved = resolve_device(device)
        on_cpu = resolved.type == "cpu"
        resident = _bytes_of(self.config, "max_resident_activation_mb", least=1)
        offload = _bytes_of(self.config, "max_offload_activation_mb", least=0 if on_cpu else 1)
        self._open(
            Setup(
                device=resolved,
                budget=total_device_bytes(resolved),
                own_cap=resident,
                host_budget=0 if on_cpu else offload,
                disk=resolve_disk(spill_dir, offload if on_cpu else 0, None),
                planner=self.config.planner,
            )
        )

    @property
    def mode(self) -> Literal["warmup", "replay"]:
        """As in HyperParallel, also ``"replay"`` after a first block that had nothing to record."""
        had_nothing = self._is_open() and self.stats().steps > 0 and not self._has_record()
        return "replay" if had_nothing else super().mode


def _bytes_of(config: OffloadConfig, name: str, *, least: int) -> int:
    value = getattr(config, name)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"ebbtide: {name} is a number of MiB, not {value!r}.")
    if not least <= value <= _MOST_MEBIBYTES:
        raise ValueError(f"ebbtide: {name} is {value}. Use {least} to {_MOST_MEBIBYTES} MiB.")
    return math.floor(value * (1 << 20))
