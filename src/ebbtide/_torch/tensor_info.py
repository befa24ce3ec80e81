"""What kind of tensor this is, where torch's public interface does not say."""

from typing import Any

import torch

_torch: Any = torch
_dispatch_keys = _torch._C._dispatch_keys
_ordinary: dict[int, bool] = {}  # By the tensor's dispatch keys.


def is_parameter(tensor: torch.Tensor) -> bool:
    """A view of a parameter counts too."""
    return is_parameter_itself(tensor) or (
        (base := tensor._base) is not None and is_parameter_itself(base)
    )


def is_parameter_itself(tensor: torch.Tensor) -> bool:
    # Parameter's isinstance runs in Python, which the hooks cannot afford for every tensor.
    return type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if (base := tensor._base) is None else base


def handles_operators(tensor: torch.Tensor) -> bool:
    return bool(_torch._C._dispatch_keys(tensor).has(_torch._C.DispatchKey.Python))


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A strided tensor with bytes of its own. Its dispatch keys decide that."""
    keys = _dispatch_keys(tensor).raw_repr()
    if (known := _ordinary.get(keys)) is None:
        special = tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided
        wrapped = _torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        empty = tensor.is_meta or tensor._is_zerotensor() or not _torch._C._has_storage(tensor)
        known = _ordinary[keys] = not (special or wrapped or empty or handles_operators(tensor))
    return known


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values that a sparse or nested tensor stores."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def with_bits(tensor: torch.Tensor, *, conjugate: bool, negative: bool) -> torch.Tensor:
    _torch._C._set_conj(tensor, conjugate)
    _torch._C._set_neg(tensor, negative)
    return tensor
