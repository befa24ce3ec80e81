"""Naming and hashing what a training step has changed."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ebbtide._torch.digest import digest
from ebbtide._torch.modules import live_modules


def describe(
    parameters: Sequence[torch.Tensor], optimizer_state: Mapping[Any, Any], device: torch.device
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
        state = optimizer_state.get(each)
        for key, value in state.items() if isinstance(state, Mapping) else ():
            tensors += [(f"the optimizer's {key} for {name}", part) for part in _tensors_in(value)]
    tensors += [*named, ("the CPU's random state", torch.get_rng_state())]
    if device.type != "cpu":
        generator = torch.get_device_module(device).get_rng_state(device)
        tensors.append((f"{device}'s random state", generator))
    # Such as frozen weights and an average of the weights. They are found in no fixed order.
    known = {id(tensor) for _, tensor in tensors}
    others = {
        (name, digest([tensor]))
        for root in roots
        for kind in (root.named_parameters, root.named_buffers)
        for name, tensor in kind(type(root).__name__)
        if id(tensor) not in known
    }
    return [*((name, digest([tensor])) for name, tensor in tensors), *sorted(others)]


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


def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _root_modules() -> list[torch.nn.Module]:
    """Those of the whole process that are inside no other, the smallest first."""
    gc.collect()
    modules = live_modules()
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
