"""torch's own ways to a device storage's address that pass no operator.

A storage that is away has no address on the device, so each of these must tell the engine first.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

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
    for name in ("__dlpack__", "__cuda_array_interface__"):
        _call_first(tensor, name, lambda address: engine.keep([address]))
    if not engine.watches_addresses:
        for owner in (storage, tensor):
            _call_first(owner, "data_ptr", engine.lend_address)
    _spare_saving()
    if not engine.sees_capture:
        _refuse_capture(engine.manages_device)


def _call_first(owner: type, name: str, action: Callable[[int], None]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return
    method: _Method = original.__get__ if isinstance(original, property) else original

    @functools.wraps(original.fget if isinstance(original, property) else original)  # type: ignore[arg-type]
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            storages = _storages.storages_of([self]) if isinstance(self, torch.Tensor) else [self]
            for address in _storages.addresses([each for each in storages if _on_device(each)]):
                action(address)
        return method(self, *args, **kwargs)

    setattr(owner, name, property(watched) if isinstance(original, property) else watched)


def _spare_saving() -> None:
    """torch.save asks for every address, only to tell storages apart. That would load them all."""
    original: _Method = torch.UntypedStorage.data_ptr

    @functools.wraps(original)
    def data_ptr(self: torch.UntypedStorage) -> Any:
        asker = sys._getframe(1).f_globals.get("__name__")
        if asker == "torch.serialization" and _on_device(self) and self.nbytes() > 0:
            return _storages.addresses([self])[0]
        return original(self)

    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[method-assign]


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
