"""Parts of a checkpointed region that run once."""

import collections
import dataclasses
import functools

import pytest
import torch
from by_hand import Policy, gradients, products
from support import assert_bit_identical, is_swapped, pattern, run_python, soon
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointError

import ebbtide

X = pattern(1).view(512, 512)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor
    name: str = "box"


def watched(tensor, storages):
    storages.append(StorageWeakRef(tensor.untyped_storage()))
    return tensor


def check(region, *, calls=1, keeps_input=False, passes=1, **options):
    """`region(exclude, fresh, x)` passes to `fresh` the tensors that are not to outlive it."""
    runs, storages = [], []

    def exclude(part):
        def counted(*args, **kwargs):
            runs.append(part)
            return part(*args, **kwargs)

        return ebbtide.checkpoint_exclude_wrapper(counted)

    def backward(loss):
        assert keeps_input or all(storage.expired() for storage in storages)
        for _ in range(passes - 1):
            loss.backward(retain_graph=True)
        loss.backward()

    stock = functools.partial(region, lambda part: part, lambda tensor: tensor)
    expected = gradients(stock, X, backward=backward)
    ours = functools.partial(region, exclude, functools.partial(watched, storages=storages))
    actual = gradients(functools.partial(ebbtide.checkpoint, ours, **options), X, backward=backward)
    assert_bit_identical(actual, expected)
    assert len(runs) == calls


def plain(exclude, fresh, x):
    return exclude(torch.mm)(fresh(x.sin()), fresh(x.cos())).sin()


def at_the_end(exclude, fresh, x):
    return exclude(torch.sin)(fresh(x * 2))


def nested_arguments(exclude, fresh, x):
    def part(items, table):
        return items[0] * items[1][0].second * table["a"]["b"].value

    items = [fresh(x.sin()), (Pair(None, fresh(x + 1)),)]
    return exclude(part)(items, {"a": {"b": Box(fresh(x * 3))}}).sin()


def keyword_arguments(exclude, fresh, x):
    def part(*, left, right, scale):
        return left @ right * scale

    return exclude(part)(right=fresh(x.sin()), scale=2, left=fresh(x.cos())).sin()


def the_same_tensor_twice(exclude, fresh, x):
    y = fresh(x.sin())
    return exclude(lambda a, b, c: (a * b) @ c.t() * a)(y, y, c=y).sin()


def empty_tensors(exclude, fresh, x):
    def part(none, whole):
        return none.sin().sum() + whole[:0].cos().sum() + whole.sin()

    return exclude(part)(fresh(x * 2)[:0], fresh(x * 3)).sin()


def not_contiguous(exclude, fresh, x):
    def part(turned, stepped, expanded):
        return turned.sin().sum() + stepped[3:].cos().sum() + (expanded * expanded).sum()

    return exclude(part)(fresh(x * 2).t(), fresh(x * 3)[5::3, 1::2], fresh(x * 4)[7].expand(9, -1))


def views_of_inputs(exclude, fresh, x):
    def part(y):
        pairs = torch.view_as_complex(y.view(-1, 2))
        views = [y.t(), y[9:], y[::2, 3], y[4, 4], y.view(8, -1), pairs.conj(), pairs.conj().imag]
        return sum(view.sin().abs().sum() for view in views)

    return exclude(part)(fresh(x * 2)[100:]).sin()


def tuple_and_dict_results(exclude, fresh, x):
    def part(y):
        return Pair(y.sin(), {"more": [y.cos(), 3], "box": Box(y * y), "max": y.max(0), 0: None})

    result = exclude(part)(fresh(x * 2))
    table = result.second
    assert type(result) is Pair and table[0] is None and table["box"].name == "box"
    return (
        result.first
        * table["more"][0]
        * table["more"][1]
        * table["box"].value
        * table["max"].values
    )


def results_that_are_inputs(exclude, fresh, x):
    same, view, new = exclude(lambda y: (y, y.t()[2:], y.sin()))(fresh(x * 2))
    return (same * new).sum() + view.sin().sum()


def results_with_no_gradient(exclude, fresh, x):
    mask, constant = exclude(lambda y: (y > 1, y.detach().cos()))(fresh(x * 2))
    return (x * mask * constant).sin()


def random_all_around(exclude, fresh, x):
    dropout = functools.partial(nn.functional.dropout, p=0.5)
    return dropout(exclude(lambda y: dropout(y.sin()))(fresh(dropout(x)))).sin()


def a_custom_function(exclude, fresh, x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return y * y

        @staticmethod
        def backward(ctx, gradient):
            (y,) = ctx.saved_tensors
            return gradient * 2 * y

    return exclude(Square.apply)(fresh(x.sin())).sin()


REGIONS = [
    plain,
    at_the_end,
    nested_arguments,
    keyword_arguments,
    the_same_tensor_twice,
    empty_tensors,
    not_contiguous,
    views_of_inputs,
    tuple_and_dict_results,
    results_that_are_inputs,
    results_with_no_gradient,
    random_all_around,
    a_custom_function,
]


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    "options",
    [{}, {"early_stop": False}, {"passes": 2}, {"policy_fn": products(Policy.MUST_SWAP)}],
    ids=lambda options: "".join(options),
)
def test_it_runs_once_and_does_not_keep_its_inputs(region, options):
    check(region, **options)


def test_stock_keeps_those_inputs():
    storages = []
    result = plain(lambda part: part, lambda t: watched(t, storages), X.clone().requires_grad_())
    assert result.requires_grad and not any(storage.expired() for storage in storages)


def test_several_calls_are_replayed_in_order():
    def region(exclude, fresh, x):
        noisy = exclude(lambda y: y.sin() * torch.rand_like(y))
        for scale in range(1, 4):
            x = noisy(fresh(x * scale)).cos() * torch.rand_like(x)
        return exclude(torch.mm)(fresh(x + 1), fresh(x + 2))

    check(region, calls=4)


def test_one_excluded_part_within_another():
    def region(exclude, fresh, x):
        inner = exclude(torch.sin)
        return exclude(lambda y: inner(y) * inner(y * 2))(fresh(x * 2)).sin() + inner(fresh(x * 3))

    check(region, calls=4)


def test_within_nested_checkpoints():
    def region(exclude, fresh, x):
        inner = functools.partial(random_all_around, exclude, fresh)
        return plain(exclude, fresh, ebbtide.checkpoint(inner, x.cos()))

    check(region, calls=2)


def test_a_checkpoint_within_an_excluded_part():
    def region(exclude, fresh, x):
        return exclude(lambda y: ebbtide.checkpoint(torch.sin, y).cos())(fresh(x * 2)).sin()

    check(region)


def test_a_part_that_changes_its_input():
    def region(exclude, fresh, x):
        y = x * 2
        exclude(torch.Tensor.mul_)(y, 3)
        return y.sin()

    check(region)


def test_a_module_keeps_its_statistics_and_hooks_to_one_a_step():
    def train(wrap):
        torch.manual_seed(0)
        norm, hooked = nn.BatchNorm1d(512), []
        norm.register_forward_hook(lambda *_: hooked.append(1))
        model = nn.Sequential(nn.Linear(512, 512), norm, nn.Tanh(), nn.Linear(512, 8))
        if wrap:
            model[1] = ebbtide.checkpoint_exclude_wrapper(norm)
            model = ebbtide.checkpoint_wrapper(model)
        model(X).square().sum().backward()
        return hooked, dict(model.state_dict()), [weight.grad for weight in model.parameters()]

    assert_bit_identical(train(True), train(False))


def test_what_it_saves_is_swapped_by_a_swap_around_the_checkpoint():
    saved = []

    def part(y):
        saved.append(y * 2)
        return saved[-1].sin()

    def swapped(x):
        result = ebbtide.swap(ebbtide.checkpoint, ebbtide.checkpoint_exclude_wrapper(part), x)
        soon(lambda: is_swapped(saved[0]))
        return result

    assert_bit_identical(gradients(swapped, X), gradients(part, X))


def test_outside_a_checkpoint_it_is_a_plain_call():
    x = X.clone().requires_grad_()
    assert ebbtide.checkpoint_exclude_wrapper(torch.sin)(x).grad_fn._saved_self is x


def in_replay(change):
    runs = []

    def region(x):
        runs.append(1)
        y = change(x * 2) if len(runs) > 1 else x * 2
        return ebbtide.checkpoint_exclude_wrapper(lambda a: a["y"].sin())(a={"y": y}).sin()

    return functools.partial(ebbtide.checkpoint, region)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.t, r"another dtype or layout .* strides \[1, 512\]"),
        (lambda y: y[1:], r"another dtype or layout .* shape \[511, 512\]"),
        (torch.Tensor.double, r"another dtype or layout .* torch\.float64"),
        (torch.Tensor.neg_, "at version 1 in the replay"),
        (lambda y: None, "not in the replay"),
    ],
)
def test_a_replayed_input_that_differs_is_an_error(change, message):
    with pytest.raises(CheckpointError, match=rf"input kwargs\['a'\]\['y'\] .*{message}"):
        gradients(in_replay(change), X)


def test_a_replay_that_makes_other_calls_is_an_error():
    parts = iter(map(ebbtide.checkpoint_exclude_wrapper, (torch.sin, torch.cos)))
    with pytest.raises(CheckpointError, match="excluded cos where the forward pass called sin"):
        gradients(functools.partial(ebbtide.checkpoint, lambda x: next(parts)(x * 2).sin()), X)


def test_a_result_that_is_changed_in_place_is_an_error():
    def region(exclude, fresh, x):
        return exclude(torch.sin)(x * 2).mul_(2).sin()

    with pytest.raises(CheckpointError, match="changed in place"):
        check(region)


def test_a_saved_input_that_is_changed_in_place_is_an_error_as_in_stock():
    def region(x):
        y = x * 2
        return ebbtide.checkpoint_exclude_wrapper(torch.sin)(y) + y.mul_(2).cos()

    for function in (region, functools.partial(ebbtide.checkpoint, region)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(function, X)


def test_a_dtensor_stands_for_its_local_shard():
    run_python("""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from manual.test_manual_exclude import check, watched

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))

        def sharded(local):
            return DTensor.from_local(local, mesh, [Shard(0)])

        def saves_the_shard(exclude, fresh, x):
            return exclude(lambda y: y.to_local().t().sin())(sharded(fresh(x * 2))).sin()

        def saves_the_dtensor(exclude, fresh, x):
            return exclude(lambda y: y.t().sin())(sharded(fresh(x * 2))).sin().to_local()

        def wraps_its_input(exclude, fresh, x):
            return exclude(lambda y: sharded(y).sin())(fresh(x * 2)).sin().to_local()

        for region in (saves_the_shard, saves_the_dtensor, wraps_its_input):
            check(region)
        dist.destroy_process_group()
    """)
