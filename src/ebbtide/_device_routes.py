"""torch's own ways to a device's memory that pass no operator.

A storage that is away has no address on the device, so each of these must tell the engine first.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack

from ebbtide import _adapter, _storages

_Method = Callable[..., Any]


@functools.cache
def watch() -> None:
    """Wrap them, for the rest of the process. Storages on the CPU are not affected."""
    engine = _adapter.load()
    storage, tensor = torch.UntypedStorage, torch.Tensor
    for name in ("resize_", "_write_file", "_set_from_file"):
        _call_first(storage, name, engine.lend_address)
    # These hand the address out for good.
    _call_first(storage, "_share_cuda_", lambda address: engine.keep([address]))
    for owner, name in [
        (tensor, "__dlpack__"),
        (tensor, "__cuda_array_interface__"),
        (torch, "to_dlpack"),
        (torch.utils.dlpack, "to_dlpack"),
    ]:
        _call_first(owner, name, lambda address: engine.keep([address]))
    _call_first(tensor, "const_data_ptr", engine.lend_address)
    if not engine.watches_addresses:
        _call_first(storage, "data_ptr", engine.lend_address)
        _call_first(tensor, "data_ptr", engine.lend_address)
    _make_room_for_storages()
    _spare_saving()
    if not engine.sees_capture:
        _refuse_capture(engine.manages_device)


def _call_first(owner: object, name: str, action: Callable[[int], None]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return
    method: _Method = original.__get__ if isinstance(original, property) else original

    @functools.wraps(original.fget if isinstance(original, property) else original)  # type: ignore[arg-type]
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, torch.Tensor | torch.UntypedStorage):
            storages = _storages.storages_of([self]) if isinstance(self, torch.Tensor) else [self]
            for address in _storages.addresses([each for each in storages if _on_device(each)]):
                action(address)
        return method(self, *args, **kwargs)

    setattr(owner, name, property(watched) if isinstance(original, property) else watched)


def _make_room_for_storages() -> None:
    """A bare storage, as torch.load and deepcopy make, comes straight from the allocator."""
    make: _Method = torch.UntypedStorage.__new__
    resize: _Method = torch.UntypedStorage.resize_

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        size = args[0] if args else None
        return _with_room(lambda: make(kind, *args, **kwargs), size, kwargs.get("device"))

    @functools.wraps(resize)
    def resize_(self: torch.UntypedStorage, size: int) -> Any:
        result = _with_room(lambda: resize(self, size), size, self.device)
        if _on_device(self) and _adapter.load().manages_device():
            _adapter.load().take_over(*_storages.addresses([self]))
        return result

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]
    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment, method-assign]


def _with_room(allocate: Callable[[], Any], size: object, device: Any) -> Any:
    try:
        return allocate()
    except torch.OutOfMemoryError:
        if not isinstance(size, int) or device is None:
            raise
    # An operator gets its room made, and leaves it in the allocator's cache.
    torch.empty(size, dtype=torch.uint8, device=device)
    return allocate()


def _spare_saving() -> None:
    """torch.save asks for every address, only to tell storages apart. That would load them all."""
    original: _Method = torch.UntypedStorage.data_ptr

    @functools.wraps(original)
    def data_ptr(self: torch.UntypedStorage) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__")
        if asker == "torch.serialization" and _on_device(self) and self.nbytes() > 0:
            return _storages.addresses([self])[0]
        return original(self)

    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[assignment, method-assign]


def _refuse_capture(manages_device: Callable[[], bool]) -> None:
    """Where the engine cannot ask a stream whether it is capturing."""
    original: _Method = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(original)
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        if manages_device():
            raise RuntimeError(
                "ebbtide: a graph cannot be captured while a session manages the device: it would "
                "keep addresses that change. Close the session first, or turn graph capture off."
            )
        return original(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


def _on_device(storage: torch.UntypedStorage) -> bool:
    return storage.device.type not in ("cpu", "meta")
