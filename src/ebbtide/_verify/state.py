"""Naming and hashing what a training step has changed."""

import ctypes
import gc
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ebbtide._torch import storages

_PIECE_BYTES = 4 << 20


def describe(
    parameters: Sequence[torch.Tensor], moments: Mapping[Any, Any], device: torch.device
) -> list[tuple[str, str]]:
    """Names and digests, in the order in which a step makes the tensors."""
    roots = _root_modules()
    models = _models_with(parameters, roots)
    names = {
        id(each): name for model, prefix in models for name, each in model.named_parameters(prefix)
    }
    named = [(names.get(id(each), f"parameter {i}"), each) for i, each in enumerate(parameters)]
    tensors = [
        (f"buffer {name}", buffer)
        for model, prefix in models
        for name, buffer in model.named_buffers(prefix)
    ]
    tensors += [
        (f"the gradient of {name}", each.grad)
        for name, each in reversed(named)
        if each.grad is not None
    ]
    for name, each in named:
        state = moments.get(each)
        for key, value in state.items() if isinstance(state, Mapping) else ():
            tensors += [(f"the optimizer's {key} for {name}", part) for part in _tensors_in(value)]
    tensors += [*named, ("the CPU's random state", torch.get_rng_state())]
    if device.type != "cpu":
        generator = torch.get_device_module(device).get_rng_state(device)
        tensors.append((f"{device}'s random state", generator))
    # Such as frozen weights and an average of the weights. They are found in no fixed order.
    known = {id(tensor) for _, tensor in tensors}
    others = {
        (name, digest(tensor))
        for root in roots
        for kind in (root.named_parameters, root.named_buffers)
        for name, tensor in kind(type(root).__name__)
        if id(tensor) not in known
    }
    return [*((name, digest(tensor)) for name, tensor in tensors), *sorted(others)]


def leaves_of(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward pass from ``outputs`` gives gradients, in a fixed order."""
    waiting = [each.grad_fn for each in outputs if each.grad_fn is not None]
    seen, leaves = set(waiting), []
    while waiting:
        node = waiting.pop()
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)
    return leaves[::-1]


def digest(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "not made yet"
    if tensor.is_nested and tensor.layout == torch.strided:
        return " ".join(map(digest, tensor.detach().unbind()))
    total = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    # Only copies are read. Taking the tensor's own address would change how it is managed.
    with torch.no_grad():
        for part in _dense_parts(tensor.detach()):
            for piece in _pieces(part):
                copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
                total.update(ctypes.string_at(copy.data_ptr(), copy.nbytes))
    return total.hexdigest()


def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout not in (torch.strided, torch.jagged):
        return [tensor.to_dense()]
    storages.await_collectives(tensor)
    return [part for part in storages.parts_of(tensor) if not part.is_meta]


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover it in order, small enough for their copies to fit any budget."""
    if tensor.nbytes <= _PIECE_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        yield from _pieces(tensor[: len(tensor) // 2])
        yield from _pieces(tensor[len(tensor) // 2 :])


def _root_modules() -> list[torch.nn.Module]:
    """Those of the whole process that are inside no other, the smallest first."""
    gc.collect()
    # isinstance would ask each object for its __class__, which wakes lazy proxies.
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    modules = [each for each in modules if "_modules" in vars(each)]
    inner = {id(child) for each in modules for child in each.children()}
    roots = [each for each in modules if id(each) not in inner]
    return sorted(roots, key=lambda root: (sum(1 for _ in root.modules()), type(root).__name__))


def _models_with(
    parameters: Sequence[torch.Tensor], roots: Sequence[torch.nn.Module]
) -> list[tuple[torch.nn.Module, str]]:
    """The largest module around each parameter, in their order, with a prefix for its names."""
    owners = {id(each): root for root in roots for each in root.parameters()}
    models = {id(root): root for each in parameters if (root := owners.get(id(each))) is not None}
    if len(models) == 1:
        return [(model, "") for model in models.values()]
    return [(model, f"{type(model).__name__}#{i}") for i, model in enumerate(models.values(), 1)]
