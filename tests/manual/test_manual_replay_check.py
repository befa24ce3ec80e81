"""A replay that computes something else is refused, and one that does not never is."""

import contextlib
import functools
import random

import pytest
import torch
import torch.utils.checkpoint
from by_hand import Calls, aten, drifting, gradients, plainly, twice
from support import assert_bit_identical
from torch import nn
from torch.nn import functional

import ebbtide
from ebbtide import CheckpointError
from ebbtide._manual.sampler import Sampler

X = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))


def checkpointed(function, **options):
    return functools.partial(ebbtide.checkpoint, function, **options)


def assert_plain(function, x=X, backward=torch.Tensor.backward, **options):
    actual = gradients(checkpointed(function, **options), x, backward=backward)
    assert_bit_identical(actual, gradients(function, x, backward=backward))


def assert_refused(function, x=X, match="other values", **options):
    leaf = x.clone().requires_grad_()
    loss = ebbtide.checkpoint(function, leaf, **options).sum()
    with pytest.raises(CheckpointError, match=match):
        loss.backward()
    assert leaf.grad is None


class Saves(torch.autograd.Function):
    """It saves whatever `make` returns, and does not use it."""

    @staticmethod
    def forward(ctx, x, make):
        ctx.save_for_backward(make())
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        assert len(ctx.saved_tensors) == 1
        return gradient * 2, None


def test_the_error_is_torchs_and_names_the_reader_and_the_first_to_differ():
    shift = drifting(0.0, 1.0)
    assert CheckpointError is torch.utils.checkpoint.CheckpointError
    message = r"SinBackward0 saved .*\[48, 32\].* first to differ is .* from ExpBackward0"
    assert_refused(lambda x: ((x + shift()).exp() * 2).sin(), match=message)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        (torch.float64, 1e-7),
        (torch.float32, 1e-3),
        (torch.float16, 0.05),
        (torch.bfloat16, 0.1),
        (torch.complex64, 1e-3j),
    ],
    ids=str,
)
def test_more_than_rounding_is_refused_and_rounding_is_not(dtype, change):
    scale = drifting(1, 1 + change)
    assert_refused(lambda x: (x * scale()).sin().real, X.to(dtype))

    def gradient(call):
        scale = drifting(1, 1 + 2 * torch.finfo(dtype).eps)
        return gradients(lambda x: call(lambda y: (y * scale()).sin().real, x), X.to(dtype))

    torchs = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    assert_bit_identical(gradient(ebbtide.checkpoint), gradient(torchs))


def test_rounding_is_that_of_the_coarsest_dtype_and_may_flip_a_few_choices():
    noise = drifting(0, torch.randn(X.shape, generator=torch.Generator().manual_seed(1)) / 200)

    def function(x):
        hidden = (x + noise()).bfloat16().tanh().float()
        return hidden.sin() * (hidden > 0) + hidden.round(decimals=1).argmax()

    assert gradients(checkpointed(function), X)[1][0].isfinite().all()


def test_rounding_that_a_softmax_magnifies_or_that_crosses_zero_is_accepted():
    scale = drifting(1, 1 + 2**-7)
    peaked = checkpointed(lambda x: (x * scale()).sin().mul(8).exp().square())
    assert gradients(peaked, X.bfloat16())[1][0].isfinite().all()
    make = drifting(torch.tensor([1.0, 0.0]), torch.tensor([1.0, 1e-8]))
    assert_plain(lambda x: Saves.apply(x, make))


def test_a_weight_that_each_pass_normalises_again_is_accepted():
    def function(x):
        with torch.no_grad():
            weight.copy_(weight / weight.norm(dim=1, keepdim=True) * 3)
        return x * weight

    weight = nn.Parameter(X.clone())
    _, (gradient,), _ = gradients(checkpointed(function), X)
    assert_bit_identical(gradient, weight)


CHANGES = {
    "mask": (X > 0, X > 0.5),
    "integers": (X.long(), X.long() + 1),
    "one column": (X, X.index_fill(1, torch.tensor([5]), 9)),
    "the last rows": (X, X.index_fill(0, torch.tensor([46, 47]), 9)),
    "transposed": (X.t().contiguous().t(), (X + 1).t().contiguous().t()),
    "0-dimensional": (torch.tensor(1.0), torch.tensor(2.0)),
    "tiny": (X * 1e-30, X * 2e-30),
    "NaN": (X, X.where(X > -1, torch.nan)),
    "beside infinities": (X.where(X > 0, -torch.inf), (X * 2).where(X > 0, -torch.inf)),
    "beside a mask's fill": (X.where(X > 0, -1e9), (X * 2).where(X > 0, -1e9)),
    "conjugate": (X * 1j, (X * 1j).conj()),
    "float8": (X.to(torch.float8_e4m3fn), (X * 2).to(torch.float8_e4m3fn)),
    "sparse": (X.to_sparse(), (X * 2).to_sparse()),
    "jagged": tuple(
        torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged) for x in (X, X * 2)
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_in_any_kind_of_tensor_is_refused(kind):
    make = drifting(*CHANGES[kind])
    assert_refused(lambda x: Saves.apply(x, make), match="SavesBackward saved")


SAME = {
    **{kind: lambda kind=kind: CHANGES[kind][1].clone() for kind in CHANGES},
    "empty": lambda: X[:0].clone(),
    "expanded": lambda: X[0].clone().expand(7, -1),
    "negated": lambda: (X * 1j).conj().imag,
    "meta": lambda: X.to("meta"),
    "compressed": X.to_sparse_csr,
    "nested": lambda: torch.nested.nested_tensor([X[:3], X[3:]]),
    "mkldnn": X.to_mkldnn,
    "uint16": lambda: X.abs().to(torch.uint16),
    "subclass": lambda: X.clone().as_subclass(type("Tagged", (torch.Tensor,), {})),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("kind", SAME)
def test_any_kind_of_tensor_that_stays_the_same_is_accepted(kind):
    assert_plain(lambda x: Saves.apply(x.sin(), SAME[kind]).cos())


def test_the_same_values_with_other_strides_are_accepted():
    def gradient(call):
        factor = drifting(X, X.t().contiguous().t())
        return gradients(lambda x: call(lambda y: y * factor(), x), X)

    assert_bit_identical(gradient(ebbtide.checkpoint), gradient(plainly))


@pytest.mark.parametrize("options", [{"determinism_check": "none"}, {"preserve_rng_state": False}])
def test_the_check_can_be_turned_off(options):
    shift = drifting(0.0, 1.0)
    _, (gradient,), _ = gradients(checkpointed(lambda x: (x + shift()).sin(), **options), X)
    assert_bit_identical(gradient, (X + 1).cos())


def test_debug_adds_the_operators_of_both_passes():
    shift = drifting(0.0, 1.0)
    with pytest.raises(CheckpointError, match="Operations executed during recomputation"):
        gradients(checkpointed(lambda x: x[int(shift()) :].sin(), debug=True), X)


@pytest.mark.parametrize(
    ("counts", "message"), [((2, 1), "saves 1 tensors"), ((1, 2), "more than")]
)
def test_another_number_of_saved_tensors_is_refused(counts, message):
    count = drifting(*counts)
    function = lambda x: x.sin().sin() if count() == 2 else x.sin()  # noqa: E731
    assert_refused(function, match=message, early_stop=False)


def test_a_branch_on_pythons_random_numbers_is_refused():
    generator = random.Random(0)  # It draws 0.84, and then 0.76.
    assert_refused(lambda x: (x * 2 if generator.random() > 0.8 else x * 3).sin())


def test_a_generator_of_the_programs_own_is_refused():
    generator = torch.Generator().manual_seed(0)
    assert_refused(lambda x: x * torch.rand(x.shape, generator=generator), match="MulBackward0")


def test_routing_that_breaks_ties_differently_is_refused():
    order = drifting(torch.arange(48), torch.arange(48).flip(0))
    assert_refused(lambda x: x[order()[:8]], match="IndexBackward0")


def test_a_growing_cache_is_refused_unless_it_is_excluded():
    cache = []

    def append(x):
        cache.append(x.detach())
        return torch.cat(cache)

    assert_refused(lambda x: x @ append(x).t(), match=r"\[32, 96\].*\[32, 48\]")
    cache.clear()
    once = ebbtide.checkpoint_exclude_wrapper(append)
    actual = gradients(checkpointed(lambda x: x @ once(x).t()), X)
    assert len(cache) == 1
    assert_bit_identical(actual, gradients(lambda x: x @ x.detach().clone().t(), X))


@pytest.mark.parametrize("change", ["adapter", "eval", "small step", "counter"])
def test_a_module_that_has_changed_is_refused(change):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Linear(32, 32), nn.Tanh())
    count = torch.ones(())
    if change == "counter":
        model.register_forward_hook(lambda _, __, result: result * count.add_(1))
    loss = ebbtide.checkpoint_wrapper(model)(X.clone().requires_grad_()).sum()
    if change == "adapter":
        model[2] = nn.Linear(32, 32)
    elif change == "eval":
        model.eval()
    elif change == "small step":
        model[2].weight.detach().add_(1e-6)
    with pytest.raises(CheckpointError, match="the same operators on the same values"):
        loss.backward()


def test_no_optimizer_in_a_hook_gets_a_wrong_gradient():
    first, second = nn.Parameter(X.clone()), nn.Parameter(X.clone())
    shift, seen = drifting(0.0, 1.0), []
    for weight in (first, second):
        weight.register_post_accumulate_grad_hook(seen.append)
    loss = ebbtide.checkpoint(lambda: (first + shift()).sin() * second).sum()
    with pytest.raises(CheckpointError, match="MulBackward0"):
        loss.backward()
    assert seen == []


def test_a_difference_that_backward_does_not_read_is_accepted():
    def gradient(call):
        shift = drifting(0.0, 1.0)
        return gradients(lambda x: call(lambda y: ((y + shift()).sin(), y.cos()), x)[1], X)

    assert_bit_identical(gradient(ebbtide.checkpoint), gradient(plainly))


def test_changes_in_place_that_plain_autograd_refuses_are_refused():
    assert_refused(lambda x: x.exp().add_(1).sin(), match="inplace operation: ExpBackward0")
    hidden = X.clone().requires_grad_() * 2
    loss = ebbtide.checkpoint(torch.sin, hidden).sum()
    hidden.add_(1)
    with pytest.raises(CheckpointError, match="an input of a checkpoint was changed"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_a_saved_workspace_is_accepted_and_probed_once(dtype, request):
    # This fills new memory. A huge value left in it would make the rest differ as if by rounding.
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    calls = []
    fills = iter(range(1, 80))

    def workspace():
        buffer = torch.empty(64, dtype=dtype)
        buffer[:32] = next(fills)  # What an earlier owner of the memory left.
        return buffer

    def function(x):
        calls.append(None)
        return Saves.apply(x.sin(), workspace).cos()

    assert_plain(function)
    calls.clear()
    gradients(checkpointed(function), X)
    assert len(calls) == 2


def test_what_is_computed_from_unwritten_padding_is_accepted():
    fills = iter(range(80))

    def function(x):
        padded = torch.empty(64, 32)
        padded[56:] = next(fills)
        padded[:48] = x
        return (padded.sin() * (padded > 0.5))[:48]

    assert_plain(function)


def test_a_workspace_that_lasts_is_read_as_plain_autograd_would():
    workspace = torch.zeros(64)

    def backward(loss):
        workspace.numpy()[:] += 1
        loss.backward()

    assert_plain(lambda x: Saves.apply(x, lambda: workspace).sin(), backward=backward)


def filled_later(x):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(factor)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    factor = torch.zeros(x.shape)
    result = Scale.apply(x, factor).sin()
    factor.numpy()[:] = 3
    return result


def rounded_through_data(x):
    result = x.tanh()
    result.data.round_()
    return result


LATE_WRITES = {
    "rrelu": lambda x: functional.rrelu(x.exp() - 2, training=True),
    "rrelu in place": lambda x: functional.rrelu(x * 2, training=True, inplace=True),
    "rrelu on a view": lambda x: functional.rrelu((x * 2)[1:], training=True, inplace=True),
    "rrelu first": lambda x: functional.rrelu(x, training=True).sin(),
    "numpy": filled_later,
    "data": rounded_through_data,
}


@pytest.mark.parametrize("kind", LATE_WRITES)
def test_a_tensor_that_is_written_after_it_is_saved_is_not_cut_short(kind):
    assert_plain(LATE_WRITES[kind], backward=twice)


def test_a_constant_or_a_frozen_weight_does_not_delay_the_stop():
    weight = nn.Parameter(X.t().clone(), requires_grad=False)
    loss = ebbtide.checkpoint(lambda x: (x * X) @ weight, X.clone().requires_grad_()).sum()
    with Calls() as calls:
        loss.backward()
    assert calls.counts[aten.mm.default] == 1


def ctc(x):
    lengths = torch.tensor([12, 5, 7, 9]), torch.tensor([3, 1, 2, 3])
    return functional.ctc_loss(x.view(12, 4, 32).log_softmax(2), torch.ones(4, 3).long(), *lengths)


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(32),
    "instance norm": lambda: nn.InstanceNorm1d(48, track_running_stats=True),
    "lstm": lambda: nn.LSTM(32, 32, 2, dropout=0.5),
    "attention": lambda: nn.TransformerEncoderLayer(32, 4, 32),
    "ctc": lambda: ctc,
    "bag": lambda: lambda x: functional.embedding_bag(torch.arange(12).view(3, 4), x, mode="sum"),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_with_statistics_or_workspaces_are_accepted_without_a_probe(kind, autocast):
    layer, calls = LAYERS[kind](), []

    def function(x):
        calls.append(None)
        result = layer(x)
        return (result[0] if isinstance(result, tuple) else result).float().sin()

    def run(call, x):
        with torch.autocast("cpu") if autocast and kind != "lstm" else contextlib.nullcontext():
            return call(function, x)

    actual = gradients(functools.partial(run, ebbtide.checkpoint), X)
    assert len(calls) == 2
    assert_bit_identical(actual, gradients(functools.partial(run, plainly), X))


def test_the_samples_of_a_pass_share_a_few_allocations():
    """Small ones that last until backward would fragment the heap, and raise the process's peak."""
    sampler = Sampler(may_wait=False)
    dtypes = (torch.float32, torch.bfloat16, torch.int64)
    tensors = [torch.full((255,), place, dtype=dtypes[place % 3]) for place in range(150)]
    for place, tensor in enumerate(tensors):
        sampler.add(place, tensor)
    taken = list(sampler.samples.values())
    assert_bit_identical(taken, tensors)
    assert len({each.untyped_storage().data_ptr() for each in taken}) <= 8
