"""torch's own ways to a device's memory that pass no operator.

A storage that is away has no address on the device, so each of these must tell the engine first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch.utils import _pytree

from ebbtide import _adapter
from ebbtide._torch import storages
from ebbtide._torch.address import Address
from ebbtide._torch.install import attributes

_Method = Callable[..., Any]

_NCCL_CALLS = ("all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter")


@functools.cache
def watch() -> None:
    """Wrap them, for the rest of the process. Storages on the CPU are not affected."""
    engine = _adapter.load()
    storage, tensor, native = torch.UntypedStorage, torch.Tensor, torch._C
    engine.watch_data_ptr(
        attributes(native.TensorBase, "data_ptr", "const_data_ptr"),
        native.StorageBase.data_ptr,  # type: ignore[attr-defined]
        Address,
    )
    for table in attributes(native, "_dlpack_exchange_api", "_const_dlpack_exchange_api"):
        engine.watch_dlpack_exchange(table())
    for name in ("resize_", "_write_file", "_set_from_file"):
        _call_first(storage, name, engine.lend_address)
    # These hand the address out for good. Tensor.__dlpack__ calls the first two. It stays as it is,
    # since subclasses know it by its identity.
    for owner, name in [
        (native, "_to_dlpack"),
        (native, "_to_dlpack_versioned"),
        (torch, "to_dlpack"),
        (torch.utils.dlpack, "to_dlpack"),
        (tensor, "__cuda_array_interface__"),
        (storage, "_share_cuda_"),
    ]:
        _call_first(owner, name, lambda address: engine.keep([address]))
    for name in _NCCL_CALLS:
        _run_as_collective(native, f"_nccl_{name}")
    if not engine.watches_addresses:
        # nn.DataParallel's. Where torch reports addresses, they need only one bucket at a time.
        for name in ("_broadcast", "_broadcast_out", "_broadcast_coalesced"):
            _run_as_collective(native, name)
    _make_room_for_storages()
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
            used = storages.storages_of([self]) if isinstance(self, torch.Tensor) else [self]
            for address in storages.addresses([each for each in used if _on_device(each)]):
                action(address)
        return method(self, *args, **kwargs)

    setattr(owner, name, property(watched) if isinstance(original, property) else watched)


def _run_as_collective(owner: object, name: str) -> None:
    """The function hands its tensors' addresses to NCCL, in C++."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        engine, values = _adapter.load(), _pytree.tree_leaves((args, kwargs))
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        used = [each for each in storages.storages_of(tensors) if _on_device(each)]
        # The engine orders its copies only behind the current stream.
        if any(isinstance(value, torch.Stream) for value in values):
            engine.keep(storages.addresses(used))
        call = functools.partial(original, *args, **kwargs)
        return engine.run_collective(storages.addresses(used), call)

    setattr(owner, name, watched)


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
            _adapter.load().take_over(*storages.addresses([self]))
        return result

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]
    torch.UntypedStorage.resize_ = resize_  # type: ignore[assignment, method-assign]


def _with_room(allocate: Callable[[], Any], size: object, device: Any) -> Any:
    try:
        return allocate()
    except torch.OutOfMemoryError:
        if not isinstance(size, int) or device is None:
            raise
    # An operator gets its room made, and leaves it in the allocator's cache. A large `empty` would
    # not be allocated until it was used.
    torch.zeros(size, dtype=torch.uint8, device=device)
    return allocate()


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
