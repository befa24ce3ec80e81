"""Giving a ``Function`` back the objects that it saved, as autograd does where there are no hooks.

Autograd wraps whatever an unpack hook returns in a new, plain tensor. Fused kernels, though, look
for ``main_grad`` on their saved weight, set flags on it, or use it as a key. No hook can undo that,
so ``ctx.saved_tensors`` does.
"""

import threading
import weakref
from typing import Any, Protocol

import torch

from ebbtide._torch import autograd, compiler, tensor_info

# A leaf, or the attributes of any other tensor.
Original = weakref.ref[torch.Tensor] | dict[str, Any] | None


class Packed(Protocol):
    """What the controls' pack hooks return."""

    @property
    def original(self) -> Original: ...

    def unpack(self) -> torch.Tensor: ...


class _Reading(threading.local):
    originals: list[Original] | None = None  # Of what one ``ctx.saved_tensors`` has unpacked.


_reading = _Reading()


def original_of(tensor: torch.Tensor) -> Original:
    original: Original = None
    if tensor_info.is_parameter_itself(tensor) or (tensor.is_leaf and tensor.requires_grad):
        original = weakref.ref(tensor)
    elif type(tensor) is torch.Tensor and tensor.__dict__:
        # A copy, since what is added later may refer to the graph, which would then never be freed.
        original = dict(tensor.__dict__)
    if original is not None:
        autograd.wrap_saved_tensors(_saved_tensors)
    return original


@compiler.not_compiled
def unpack(packed: Packed) -> torch.Tensor:
    """The unpack hook of every control."""
    if (originals := _reading.originals) is None:
        return packed.unpack()
    _reading.originals = None  # A replay unpacks tensors of its own.
    try:
        tensor = packed.unpack()
    finally:
        _reading.originals = originals
    originals.append(packed.original)
    return tensor


@compiler.never_traced
def _saved_tensors(context: Any) -> tuple[torch.Tensor | None, ...]:
    originals: list[Original] = []
    outer, _reading.originals = _reading.originals, originals
    try:
        tensors = autograd.saved_tensors(context)
    finally:
        _reading.originals = outer
    # The counts differ if the hooks are someone else's, or there are none.
    if not any(originals) or len(originals) != sum(tensor is not None for tensor in tensors):
        return tensors
    remaining = iter(originals)
    return tuple(None if each is None else _restore(each, next(remaining)) for each in tensors)


def _restore(tensor: torch.Tensor, original: Original) -> torch.Tensor:
    if isinstance(original, dict):
        tensor.__dict__.update(original)
    elif original is not None and (leaf := original()) is not None:
        if leaf.shape == tensor.shape:
            return leaf
        tensor.__dict__ = leaf.__dict__  # Sharded training has taken the leaf's data away.
    return tensor
