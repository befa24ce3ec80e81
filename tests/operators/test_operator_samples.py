"""PyTorch's own samples of its operators and modules, forward and backward, under force.

EBBTIDE_TEST_SHARE=1 runs them all. The default is a seeded share.
"""

import functools
import gc
import itertools
import random

import pytest
import torch
from forcing import check_forced, stress, tensors_in
from samples import copies, functional, in_place, into_out, with_gradients
from support import seeded_share
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

SAMPLES = 4  # For each operator and type.
DTYPES = [torch.float32, torch.bfloat16, torch.complex64, torch.int64]
# Their results hold bytes that nothing has written.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def every_storage_is_managed():
    stress.set_smallest(1)
    gc.freeze()  # Each session searches the heap for tensors.
    yield
    gc.unfreeze()


def some(samples, seed):
    samples = list(itertools.islice(samples, 200))
    return random.Random(seed).sample(samples, min(len(samples), SAMPLES))


OPERATORS = [
    pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype).removeprefix('torch.')}")
    for op in op_db
    for dtype in DTYPES
    if dtype in op.supported_dtypes("cpu") and not op.name.startswith(UNINITIALISED)
]


@pytest.mark.parametrize(("op", "dtype"), seeded_share(OPERATORS, 0.05))
def test_an_operator_gives_the_same_bits(op, dtype):
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = some(op.sample_inputs("cpu", dtype, requires_grad=gradients), op.full_name)
    forms = [functional] + [in_place] * bool(op.inplace_variant) + [into_out] * op.supports_out
    programs = {
        f"{form.__name__} on {sample.summary()}": functools.partial(form, op, sample)
        for sample in samples
        for form in forms
    }
    swapped, replayed = check_forced(programs)
    if any(each.numel() for sample in samples for each in tensors_in(sample.input)):
        assert swapped.swapped_out_bytes > 0
        assert replayed.dropped_bytes > 0


def train_module(info, sample, training):
    made, given = sample.constructor_input, sample.forward_input
    args, kwargs = copies((made.args, made.kwargs))
    module = info.module_cls(*args, **kwargs).train(training)
    args, kwargs = copies((given.args, given.kwargs))
    result = module(*args, **kwargs)
    return with_gradients(result, (args, kwargs, list(module.parameters()))), list(module.buffers())


MODULES = [
    pytest.param(info, training, id=f"{info.name}-{'train' if training else 'eval'}")
    for info in module_db
    for training in ([True, False] if info.train_and_eval_differ else [True])
]


@pytest.mark.parametrize(("info", "training"), seeded_share(MODULES, 0.1))
def test_a_module_gives_the_same_bits(info, training):
    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
    )
    programs = {
        f"sample {number}, {sample.desc}": functools.partial(train_module, info, sample, training)
        for number, sample in enumerate(some(samples, info.name))
    }
    swapped, replayed = check_forced(programs)
    assert swapped.swapped_out_bytes > 0
    assert replayed.recomputed_bytes > 0
