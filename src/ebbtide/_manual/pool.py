"""A bounded pool of pinned host memory, for programs that make their own copies."""

import threading
import warnings
from typing import Protocol

import torch

from ebbtide import _adapter
from ebbtide._base.sizes import format_size, parse_size
from ebbtide._torch.storages import addresses, storages_of


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class PinnedMemoryPool:
    """Reusable blocks of pinned host memory; pageable, if there is no accelerator. Thread-safe.

    Args:
        max_host_bytes: The most that the pool ever holds, in bytes or as text such as ``"8GiB"``.
        align_limit: The largest slab that blocks share. A larger block gets a slab of its own.
    """

    __module__ = "ebbtide"

    def __init__(self, max_host_bytes: int | str, align_limit: int | str = 2 << 30) -> None:
        self._max_host_bytes = parse_size(max_host_bytes)
        self._align_limit = parse_size(align_limit)
        self._pool = _adapter.load().Pool(
            cap=self._max_host_bytes, largest_slab=self._align_limit, device_type=_accelerator()
        )
        self._warned = threading.Lock()  # Taken once, by the thread that warns.

    def __deepcopy__(self, memo: object) -> "PinnedMemoryPool":
        """A copy of a model that swaps into this pool does so too."""
        return self

    @property
    def max_host_bytes(self) -> int:
        return self._max_host_bytes

    @property
    def align_limit(self) -> int:
        return self._align_limit

    @property
    def total_allocated(self) -> int:
        """The bytes that the pool holds, whether in use, pending or idle."""
        return int(self._pool.held())

    def acquire(self, size: int | str) -> torch.Tensor:
        """Return an uninitialised ``uint8`` tensor of exactly ``size`` bytes, which is at least 1.

        A full pool waits for blocks that were released with an event. A block whose tensors die
        without a release returns to the pool too, but reusing it waits for the whole device.

        Raises:
            BudgetError: There is no room, even after waiting.
        """
        size = parse_size(size)
        storage = torch.UntypedStorage(0, device="cpu")  # type: ignore[no-untyped-call]
        self._pool.acquire(*addresses([storage]), size)
        if (pageable := self._pool.pageable()) and self._warned.acquire(blocking=False):
            warnings.warn(
                f"ebbtide: {format_size(pageable)} of the pinned host tier is pageable, so copies "
                "to and from it are slower. The system refused to pin it, or its size, which torch "
                "rounds up to a power of two, did not fit under max_host_bytes "
                f"({format_size(self._max_host_bytes)}). Raise that, or the system's limit.",
                RuntimeWarning,
                stacklevel=2,
            )
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    def release(self, tensor: torch.Tensor, event: Event | None = None) -> None:
        """Give a block back, to be reused once ``event`` (such as a ``torch.Event``) has passed.

        ``tensor`` is the one that ``acquire`` returned, or any view that starts where it does.

        Raises:
            ValueError: It is released already, is not this pool's, or starts within its block.
        """
        methods = (getattr(event, name, None) for name in ("query", "synchronize"))
        if event is not None and not all(map(callable, methods)):
            raise TypeError(
                "ebbtide: an event has query() and synchronize(), as torch.Event does, "
                f"but this is a {type(event).__name__}."
            )
        storages = storages_of([tensor]) if isinstance(tensor, torch.Tensor) else []
        if len(storages) != 1:
            raise ValueError(
                f"ebbtide: this {type(tensor).__name__} does not belong to this pool. "
                "Release a tensor that its acquire() returned, or a view of one."
            )
        offset = tensor.storage_offset() * tensor.element_size()
        self._pool.release(*addresses(storages), offset, event)

    def reset_after_device_restart(self) -> None:
        """Wait for the device, and then free the released blocks without asking their events.

        Events from before a restart may never pass. Blocks that are in use stay valid.
        """
        self._pool.reset()

    def trim(self) -> None:
        """Give idle slabs back to the system. It does not wait for pending blocks.

        A released tensor that is still referred to keeps its slab's memory until it dies.
        """
        self._pool.trim()


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type
