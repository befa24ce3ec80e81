"""PyTorch's own samples of its operators, under a checkpoint with and without a policy."""

import functools
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ebbtide

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

SAMPLES = 4
CHECKPOINTS = {
    "no policy": ebbtide.checkpoint,
    "nothing saved": functools.partial(ebbtide.checkpoint, policy_fn=[]),
    "all saved": functools.partial(
        ebbtide.checkpoint,
        context_fn=lambda: ebbtide.create_selective_checkpoint_contexts(
            lambda *args, **kwargs: True, allow_cache_entry_mutation=True
        ),
    ),
}


def tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


def outcome(call, op, sample):
    torch.default_generator.manual_seed(0)
    results = tensors(call(lambda: op(sample.input, *sample.args, **sample.kwargs)))
    leaves = [t for t in tensors((sample.input, sample.args, sample.kwargs)) if t.requires_grad]
    outputs = [each for each in results if each.requires_grad]
    found = []
    if leaves and outputs:
        seeds = [torch.ones_like(each) for each in outputs]
        found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [bits(each) for each in (*results, *tensors(found))]


def faults(op, sample):
    try:
        expected = outcome(lambda function: function(), op, sample)
        if outcome(lambda function: function(), op, sample) != expected:
            return
    except (AssertionError, RuntimeError, TypeError):  # torch cannot do it either.
        return
    for name, checkpoint in CHECKPOINTS.items():
        try:
            if outcome(checkpoint, op, sample) != expected:
                yield f"{name}: other values"
        except RuntimeError as error:
            yield f"{name}: {str(error)[:200]}"


@pytest.mark.parametrize("needs_gradients", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_values_and_gradients_are_the_plain_ones(dtype, needs_gradients):
    # It takes seconds to import, which a run without the long tests need not spend.
    from torch.testing._internal.common_methods_invocations import op_db

    found = set()
    for op in op_db:
        if "empty" in op.name or dtype not in op.supported_dtypes("cpu"):
            continue
        if needs_gradients and not op.supports_autograd:
            continue
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype, needs_gradients), 40))
        for sample in samples[:: -(-len(samples) // SAMPLES) or 1]:
            found.update(f"{op.full_name}, {fault}" for fault in faults(op, sample))
    assert not found, "\n".join(sorted(found))
