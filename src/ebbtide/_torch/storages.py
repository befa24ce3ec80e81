"""Finding the storages behind tensors."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ebbtide._torch import patch

_T = TypeVar("_T")


def storages_of(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """The storages that hold the tensors' values, inside wrapper subclasses too."""
    with torch._C.DisableTorchFunction():
        return [part.untyped_storage() for tensor in tensors for part in parts_of(tensor)]


def live_storages() -> list[torch.UntypedStorage]:
    """The storages of every tensor that Python holds, and of their gradients."""
    tensors = live_instances(torch.Tensor)
    with torch._C.DisableTorchFunction():
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        return [each.untyped_storage() for each in tensors if _has_storage(each)]


def exported_storages() -> list[torch.UntypedStorage]:
    """Those in RAM that DLPack may have handed out: an export holds its tensor in C++."""
    with torch._C.DisableTorchFunction():
        tensors = [
            each for each in live_instances(torch.Tensor) if each.is_cpu and _has_storage(each)
        ]
        held = [each._base for each in tensors] + [each.grad for each in tensors if each.is_leaf]
        known = Counter(each._cdata for each in held if each is not None)
        return [
            each.untyped_storage()
            for each in tensors
            if not each.requires_grad and each._use_count() > 1 + known[each._cdata]
        ]


def live_instances(kind: type[_T]) -> list[_T]:
    # isinstance would ask each object for its __class__, which wakes lazy proxies.
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]


def addresses(storages: list[torch.UntypedStorage]) -> list[int]:
    """Their C++ objects' addresses, which the engine takes. The caller keeps them alive."""
    return [storage._cdata for storage in storages]


def data_ptr_methods() -> list[Any]:
    """The methods of a tensor that return its address."""
    const = patch.find_recent(torch._C.TensorBase, "const_data_ptr")
    return [patch.find(torch._C.TensorBase, "data_ptr"), *([const] if const else [])]


def tensor_address(tensor: torch.Tensor) -> int:
    """The address of its C++ object, which the engine takes."""
    return tensor._cdata


def identity(tensor: torch.Tensor) -> int:
    """The same for tensors with one storage, while it lives."""
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]


def weak_storage(tensor: torch.Tensor) -> object:
    """Equal for tensors with one storage, even after that is freed. It holds no memory."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def parts_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors with storages that hold its values: itself, or those that it wraps."""
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in take_apart(tensor)[0].values():
            yield from parts_of(inner)
    elif _has_storage(tensor):
        yield tensor


def take_apart(
    wrapper: Any,
) -> tuple[dict[str, torch.Tensor], Callable[[dict[str, torch.Tensor]], torch.Tensor]]:
    """The tensors in a wrapper subclass, and a function that wraps others like them."""
    names, context = wrapper.__tensor_flatten__()
    values = {name: getattr(wrapper, name) for name in names}
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    others = {name: value for name, value in values.items() if name not in tensors}
    unflatten, layout = type(wrapper).__tensor_unflatten__, (wrapper.size(), wrapper.stride())
    return tensors, lambda parts: unflatten({**others, **parts}, context, *layout)


def await_collectives(tensor: Any) -> None:
    """A functional collective's result is waited for by the first operator that uses it."""
    if hasattr(tensor, "trigger_wait"):
        tensor.trigger_wait()
    elif hasattr(tensor, "__tensor_flatten__"):
        for inner in take_apart(tensor)[0].values():
            await_collectives(inner)


def _has_storage(tensor: torch.Tensor) -> bool:
    # functorch's wrappers claim a storage and then refuse to show it.
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
