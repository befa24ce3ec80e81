"""The ways to call one of PyTorch's samples of an operator, forward and backward."""

import torch
from forcing import tensors_in
from torch.utils._pytree import tree_map_only


def copies(value):
    """Tensors of the same layout, which share storages as these do, in newly allocated memory."""
    storages = {}

    def copy(tensor):
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone().clone().requires_grad_(tensor.requires_grad)
        old = tensor.untyped_storage()
        if old._cdata not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(old)
            # Twice, since no replay reads the sample, which is older than the session.
            storages[old._cdata] = whole.clone().clone().untyped_storage()
        place = (storages[old._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype).set_(*place).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, value)


def with_gradients(result, inputs):
    outputs = [each for each in tensors_in(result) if each.requires_grad]
    leaves = [each for each in tensors_in(inputs) if each.requires_grad]
    if not outputs or not leaves:
        return result, inputs
    seeds = [torch.randn(each.shape, dtype=each.dtype) for each in outputs]
    try:
        return result, inputs, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    except NotImplementedError:
        return result, inputs


def functional(op, sample):
    first, args, kwargs = inputs = copies((sample.input, sample.args, sample.kwargs))
    return with_gradients(op(first, *args, **kwargs), inputs)


def in_place(op, sample):
    first, args, kwargs = inputs = copies((sample.input, sample.args, sample.kwargs))
    target = tree_map_only(torch.Tensor, torch.clone, first)
    return with_gradients(op.inplace_variant(target, *args, **kwargs), inputs)


@torch.no_grad()
def into_out(op, sample):
    first, args, kwargs = inputs = copies((sample.input, sample.args, sample.kwargs))
    out = tree_map_only(torch.Tensor, torch.zeros_like, op(first, *args, **kwargs))
    return op(first, *args, **kwargs, out=out), inputs
