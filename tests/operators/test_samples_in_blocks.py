"""PyTorch's own samples of the operators that can run in blocks, with blocks forced.

Each sample is also stretched to odd sizes that several threads share. EBBTIDE_TEST_SHARE=1 runs
them all. The default is a seeded share, and always the operators of a language model's loss.
"""

import contextlib
import functools
import gc
import itertools
import random

import pytest
import torch
from forcing import stress, tensors_in
from samples import functional, in_place
from support import assert_bit_identical, blocks_forced, seeded_share
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import ebbtide

SAMPLES = 6  # For each operator and type.
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# With the operator that must then have ended a chain.
OF_A_LOSS = {
    "log_softmax": "_log_softmax",
    "softmax": "_softmax",
    "nn.functional.nll_loss": "nll_loss_forward",
    "nn.functional.cross_entropy": "nll_loss_forward",
    "logsumexp": "logsumexp",
    "gather": "gather",
    "argmax": "argmax",
    "sum": "sum",
    "nn.functional.silu": "silu",
    "nn.functional.gelu": "gelu",
    "tanh": "tanh",
    "cat": "cat",
}
OTHERS = """
    addcdiv addcmul clamp clone contiguous double float half bfloat16 lerp masked_fill max min
    narrow nn.functional.kl_div nn.functional.leaky_relu nn.functional.hardswish
    nn.functional.normalize nn.functional.rms_norm nn.functional.softmin scatter scatter_add select
    slice stack to unbind where _softmax_backward_data
""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def every_storage_is_managed():
    threads = torch.get_num_threads()
    stress.set_smallest(1)
    gc.freeze()  # Each session searches the heap for tensors.
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


def stretched(sample, chance):
    """Its tensors are repeated along their first and last dimensions, and perhaps get gaps."""
    shape = tensors_in(sample.input)[0].shape
    last = chance.choice([1, 27, 67])
    first = 120_001 // max(shape.numel() * last, 1) | 1
    gaps = chance.choice([None, None, 0, -1])

    def stretch(tensor):
        if tensor.dim() == 0 or tensor.layout != torch.strided or tensor.numel() == 0:
            return tensor
        times = [1] * tensor.dim()
        if tensor.size(0) == shape[0] and (
            tensor.dim() == len(shape) or not tensor.is_floating_point()
        ):
            times[0] = first
        if tensor.size(-1) == shape[-1] and tensor.is_floating_point() and len(shape) > 1:
            times[-1] *= last
        result = tensor.detach().repeat(times)
        if result.is_floating_point():
            result = result * (1 - torch.rand_like(result) / 8)
        if gaps is not None:
            length = result.size(gaps)
            result = torch.cat([result, result.narrow(gaps, 0, 1)], gaps).narrow(gaps, 0, length)
        return result.requires_grad_(tensor.requires_grad)

    return sample.transform(lambda value: tree_map_only(torch.Tensor, stretch, value))


def outcome(program):
    """What the program returns, with its strides, or the kind of error that torch raises."""
    torch.manual_seed(0)
    try:
        leaves = tree_leaves(program())
        for tensor in tensors_in(leaves):
            tensor.detach().count_nonzero()  # So that each ends a chain.
    except Exception as error:
        if "ebbtide" in str(error):
            raise
        return type(error)
    return [
        (each, each.stride()) if isinstance(each, torch.Tensor) else repr(each) for each in leaves
    ]


def alike_nans(value):
    """Vector and scalar code give them other payloads, so stock's depend on its thread count."""

    def canonical(x):
        return x.detach().masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, canonical, value)


def has_rows(tensor):
    return tensor.dim() > 1 and tensor.numel() > 0


def check_in_blocks(op, dtype, tmp_path):
    """Returns the names of the operators that ended a chain."""
    chance = random.Random(f"{op.full_name} {dtype}")
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=gradients), 200))
    samples = [each for each in samples if tensors_in(each.input)]
    with_rows = [each for each in samples if has_rows(tensors_in(each.input)[0])] or samples
    everything = op.name in OF_A_LOSS
    samples = with_rows if everything else chance.sample(with_rows, min(len(with_rows), SAMPLES))
    ended = set()
    for sample in samples:
        for variant, block in (
            (sample, 64),
            (stretched(sample, chance), chance.choice([50_000, 190_000])),
        ):
            torch.set_num_threads(threads := chance.choice([1, 2, 3, 5]))
            forms = [functional] + [in_place] * bool(op.inplace_variant)
            programs = [functools.partial(form, op, variant) for form in forms]
            expected = [outcome(program) for program in programs]
            session = ebbtide.Session("64GiB", device="cpu")
            with contextlib.closing(session), session:
                with blocks_forced(block):
                    actual = [outcome(program) for program in programs]
                session.step()
                with contextlib.suppress(RuntimeError):  # No operator touched a tensor.
                    session.save_trace(tmp_path / "step.json")
                    trace = ebbtide.planning.load_trace(tmp_path / "step.json").trace
                    ended |= {each.name for each in trace.operators if each.in_blocks}
            try:
                assert session.stats().unproved == ()
                assert_bit_identical(alike_nans(actual), alike_nans(expected))
            except AssertionError as error:
                error.add_note(f"{variant.summary()}, on {threads} threads")
                raise
    return ended


def cases(ops, dtypes):
    return [
        pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype).removeprefix('torch.')}")
        for op in ops
        for dtype in dtypes
        if dtype in op.supported_dtypes("cpu")
    ]


ROW_WISE = [
    op
    for op in op_db
    if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo)
    or op.name in (*OTHERS, *OF_A_LOSS)
]


@pytest.mark.parametrize(("op", "dtype"), seeded_share(cases(ROW_WISE, DTYPES), 0.015))
def test_an_operator_gives_the_same_bits_and_strides(op, dtype, tmp_path):
    check_in_blocks(op, dtype, tmp_path)


@pytest.mark.parametrize(
    ("op", "dtype"), cases([op for op in op_db if op.full_name in OF_A_LOSS], [torch.float32])
)
def test_the_operators_of_a_loss_do_run_in_blocks(op, dtype, tmp_path):
    assert f"aten::{OF_A_LOSS[op.name]}" in check_in_blocks(op, dtype, tmp_path)
