"""Finding the storages behind tensors. All use of torch's private Python interface is here."""

import gc
from collections.abc import Iterable, Iterator

import torch


def storages_of(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """The storages that hold the tensors' values, inside wrapper subclasses too."""
    with torch._C.DisableTorchFunction():
        return [storage for tensor in tensors for storage in _storages(tensor)]


def live_storages() -> list[torch.UntypedStorage]:
    """The storages of every tensor that Python holds, and of their gradients."""
    # isinstance would ask each object for its __class__, which wakes lazy proxies.
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        return [each.untyped_storage() for each in tensors if _has_storage(each)]


def addresses(storages: list[torch.UntypedStorage]) -> list[int]:
    """How the engine is told of storages. The caller keeps them alive meanwhile."""
    return [storage._cdata for storage in storages]


def _storages(tensor: torch.Tensor) -> Iterator[torch.UntypedStorage]:
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        for inner in (getattr(tensor, name) for name in flatten()[0]):
            if isinstance(inner, torch.Tensor):
                yield from _storages(inner)
    elif _has_storage(tensor):
        yield tensor.untyped_storage()


def _has_storage(tensor: torch.Tensor) -> bool:
    # functorch's wrappers claim a storage and then refuse to show it.
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
