"""The functions of torch that reach a device's memory without calling an operator.

An evicted storage has no address on the device, so each of these must tell the engine first.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.dlpack
from torch.utils import _pytree

from ebbtide import _adapter
from ebbtide._torch import free_memory, patch, storages, triton_launches
from ebbtide._torch.address import Address

_Function = Callable[..., Any]

_NCCL_CALLS = ("all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter")


@patch.once
def watch() -> None:
    """Wrap them, for the rest of the process. Storages on the CPU are not affected."""
    engine = _adapter.load()
    storage, tensor, native = torch.UntypedStorage, torch.Tensor, torch._C
    engine.watch_data_ptr(
        storages.data_ptr_methods(), patch.find(native.StorageBase, "data_ptr"), Address
    )
    engine.watch_dlpack_exchange(patch.find(native, "_dlpack_exchange_api")())
    if const_api := patch.find_recent(native, "_const_dlpack_exchange_api"):
        engine.watch_dlpack_exchange(const_api())
    for name in ("resize_", "_write_file", "_set_from_file"):
        _call_first(storage, name, engine.lend_address)
    # These hand the address out for good. Tensor.__dlpack__ calls the first two, and is not wrapped
    # itself, since subclasses recognise it by its identity.
    for owner, name in [
        (native, "_to_dlpack"),
        (native, "_to_dlpack_versioned"),
        (torch, "to_dlpack"),
        (torch.utils.dlpack, "to_dlpack"),
        (tensor, "__cuda_array_interface__"),
        (storage, "_share_cuda_"),
    ]:
        _call_first(owner, name, lambda address: engine.keep([address]))
    collectives = _collectives()
    for name in collectives:
        patch.wrap(native, name, _run_collective)
    if "_broadcast_coalesced" in collectives:
        patch.wrap(native, "_broadcast_coalesced", _broadcast_in_buckets)
    # A bare storage, as torch.load and deepcopy make, comes straight from the allocator.
    patch.wrap(storage, "__new__", _new_storage)
    patch.wrap(storage, "resize_", _resize_storage)
    triton_launches.watch()
    free_memory.watch()
    if not engine.sees_capture:
        patch.wrap(torch.cuda.CUDAGraph, "capture_begin", _refuse_capture)


def _call_first(owner: object, name: str, action: Callable[[int], None]) -> None:
    """Call ``action`` for each device storage of the function's first argument."""

    def call(original: _Function, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(first, torch.Tensor | torch.UntypedStorage):
            used = storages.storages_of([first]) if isinstance(first, torch.Tensor) else [first]
            for address in storages.addresses([each for each in used if _on_device(each)]):
                action(address)
        return original(first, *args, **kwargs)

    patch.wrap(owner, name, call)


def _collectives() -> list[str]:
    """The functions that hand tensors' addresses to NCCL, as far as this build has them."""
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return []
    has_nccl = hasattr(torch._C, "_nccl_version") or (
        torch.distributed.is_available() and torch.distributed.is_nccl_available()
    )
    names = [f"_nccl_{name}" for name in _NCCL_CALLS] if has_nccl else []
    # nn.DataParallel's. Its thread then waits for the replicas, and runs no operator that would
    # let go of the last addresses that it took.
    return [*names, "_broadcast", "_broadcast_out", "_broadcast_coalesced"]


def _run_collective(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    engine, values = _adapter.load(), _pytree.tree_leaves((args, kwargs))
    used = _device_storages(values)
    # The engine orders its copies only behind the current stream.
    if any(isinstance(value, torch.Stream) for value in values):
        engine.keep(storages.addresses(used))
    call = functools.partial(original, *args, **kwargs)
    result = engine.run_collective(storages.addresses(used), call)
    if engine.manages_device():
        for address in storages.addresses(_device_storages(_pytree.tree_leaves(result))):
            engine.take_over(address)
    return result


def _device_storages(values: list[object]) -> list[torch.UntypedStorage]:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return [each for each in storages.storages_of(tensors) if _on_device(each)]


def _broadcast_in_buckets(
    broadcast: _Function, tensors: Sequence[torch.Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[torch.Tensor]]:
    """One call for each bucket, so that the weights need not all be resident at once.

    The buckets are those that torch would make. A replica's weight then has the same alignment as
    in stock, and kernels are chosen by that.
    """
    buckets: list[list[int]] = []
    filling: dict[torch.dtype, list[int]] = collections.defaultdict(list)
    filled: collections.Counter[torch.dtype] = collections.Counter()
    for index, tensor in enumerate(tensors):
        if tensor.layout == torch.strided:
            filling[tensor.dtype].append(index)
            filled[tensor.dtype] += tensor.nbytes
            if filled[tensor.dtype] >= buffer_size:
                buckets.append(filling.pop(tensor.dtype))
                del filled[tensor.dtype]
    # torch itself sorts the rest by type.
    buckets.append(sorted(set(range(len(tensors))).difference(*buckets)))

    copies = [list(tensors) for _ in devices]
    for bucket in buckets:
        results = broadcast([tensors[index] for index in bucket], devices, buffer_size)
        for on_device, result in zip(copies, results, strict=True):
            for index, copy in zip(bucket, result, strict=True):
                on_device[index] = copy
    return copies


def _new_storage(new: _Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    size = args[0] if args else None
    return _retry_on_oom(lambda: new(kind, *args, **kwargs), size, kwargs.get("device"))


def _resize_storage(resize: _Function, storage: torch.UntypedStorage, size: int) -> Any:
    result = _retry_on_oom(lambda: resize(storage, size), size, storage.device)
    if _on_device(storage) and _adapter.load().manages_device():
        _adapter.load().take_over(*storages.addresses([storage]))
    return result


def _retry_on_oom(allocate: Callable[[], Any], size: object, device: Any) -> Any:
    try:
        return allocate()
    except torch.OutOfMemoryError:
        if not isinstance(size, int) or device is None:
            raise
    # The engine evicts to make room for an operator's result, and freeing that result leaves the
    # memory in the allocator's cache. Not `empty`: a large one is allocated only when it is used.
    torch.zeros(size, dtype=torch.uint8, device=device)
    return allocate()


def _refuse_capture(begin: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a torch in which the engine cannot ask a stream whether it is capturing."""
    if _adapter.load().manages_device():
        raise RuntimeError(
            "ebbtide: a graph cannot be captured while a session manages the device: it would "
            "keep addresses that change. Close the session first, or turn graph capture off."
        )
    return begin(*args, **kwargs)


def _on_device(storage: torch.UntypedStorage) -> bool:
    return storage.device.type not in ("cpu", "meta")
