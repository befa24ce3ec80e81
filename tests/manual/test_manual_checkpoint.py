"""Checkpointing by hand, and its policies for single operators."""

import collections
import contextlib
import functools

import pytest
import torch
import torch.utils.checkpoint
from by_hand import Calls, Policy, always, aten, gradients, products, twice
from support import assert_bit_identical, is_swapped, pattern, soon
from torch import nn

import ebbtide
from ebbtide import CheckpointError

X = pattern(1).view(512, 512)
TorchPolicy = torch.utils.checkpoint.CheckpointPolicy


def with_contexts(function, policy, **options):
    contexts = functools.partial(ebbtide.create_selective_checkpoint_contexts, policy, **options)
    return functools.partial(ebbtide.checkpoint, function, context_fn=contexts)


def layer(x):
    hidden = torch.addmm(x[0], x, x).sin()
    return torch.addmm(x[1], nn.functional.dropout(hidden, 0.5), x).cos() * torch.rand_like(x)


def check(function, *inputs, backward=lambda loss: loss.backward(), **options):
    """Returns how often each operator ran beyond a stock run."""
    checkpointed = functools.partial(ebbtide.checkpoint, function, **options)
    with Calls() as stock:
        expected = gradients(function, *inputs, backward=backward)
    with Calls() as ours:
        actual = gradients(checkpointed, *inputs, backward=backward)
    assert_bit_identical(actual, expected)
    return ours.counts - stock.counts


@pytest.mark.parametrize("answer", [*Policy, *TorchPolicy, True, False], ids=str)
def test_the_policy_decides_what_runs_again(answer):
    again = check(layer, X, policy_fn=products(answer))
    recomputes = answer is False or "RECOMPUTE" in str(answer)
    assert again[aten.addmm.default] == (2 if recomputes else 0)
    assert again[aten.sin.default] == 1


@pytest.mark.parametrize("answer", [Policy.MUST_SAVE, Policy.MUST_SWAP])
def test_a_policy_may_keep_every_operator(answer):
    again = check(layer, X, policy_fn=always(answer))
    assert not any(
        again[op] for op in (aten.addmm.default, aten.sin.default, aten.rand_like.default)
    )


@pytest.mark.parametrize("kept", [aten.normal_.default, aten.rand_like.default])
def test_random_operators_after_a_kept_one_draw_the_same(kept):
    def noisy(x):
        return x * torch.empty_like(x).normal_()

    def function(x):
        return layer(noisy(layer(noisy(x)))).sin()

    seen = collections.Counter()

    def first_only(_, op, *args, **kwargs):
        seen[op] += 1
        return op is kept and seen[op] == 1

    assert check(function, X, policy_fn=first_only)[kept] == 1


def test_a_swapped_result_leaves_memory():
    results = []

    def policy(context, op, *args, **kwargs):
        if op is aten.addmm.default:
            results.append(context.op_output)
        return products(Policy.MUST_SWAP)(context, op)

    def backward(loss):
        soon(lambda: all(map(is_swapped, results)))
        loss.backward()

    check(layer, X, policy_fn=policy, backward=backward)
    assert len(results) == 2


def test_inputs_are_swapped_wherever_they_are_passed():
    def function(first, *, more):
        return (first * more["second"][0]).sin()

    x, weight = pattern().requires_grad_(), nn.Parameter(pattern(seed=1))
    first, second = x * 2, x * 3
    more = {"second": [second], "weight": weight}
    loss = ebbtide.checkpoint(function, first, more=more, swap_inputs=True).sum()
    soon(lambda: is_swapped(first) and is_swapped(second))
    assert not is_swapped(weight)
    expected = function(x * 2, more={"second": [x * 3]}).sum()
    assert_bit_identical(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("early_stop", [True, False])
def test_early_stop(early_stop):
    again = check(lambda x: x.sin().neg(), X, early_stop=early_stop)
    assert again[aten.neg.default] == (0 if early_stop else 1)


def test_a_context_fn_composes_with_the_policy():
    entered = []

    @contextlib.contextmanager
    def noting(name):
        entered.append(name)
        yield

    def contexts():
        return noting("forward"), noting("replay")

    again = check(layer, X, context_fn=contexts, policy_fn=[aten.addmm.default])
    assert entered == ["forward", "replay"]
    assert again[aten.addmm.default] == 0


def test_two_policies_are_an_error():
    with pytest.raises(ValueError, match="two policies"):
        with_contexts(layer, [])(X.clone().requires_grad_(), policy_fn=[aten.mm.default])


def test_torchs_options_are_consumed_and_the_rest_passed_on():
    options = {"use_reentrant": False, "determinism_check": "none", "debug": False}
    result = ebbtide.checkpoint(
        lambda **given: given, **options, function=1, preserve_rng_state=True
    )
    assert result == {"function": 1}
    with pytest.raises(ValueError, match="use_reentrant=True"):
        ebbtide.checkpoint(torch.sin, X, use_reentrant=True)

    def gradient(checkpoint):
        return gradients(
            functools.partial(checkpoint, layer, preserve_rng_state=False, **options), X
        )

    assert_bit_identical(gradient(ebbtide.checkpoint), gradient(torch.utils.checkpoint.checkpoint))


@pytest.mark.parametrize("answer", [None, "save", 1, 0.5, torch.ones(1)], ids=repr)
def test_a_policy_that_returns_nonsense_is_an_error(answer):
    x = X.clone().requires_grad_()
    with pytest.raises(ValueError, match=r"policy_fn returned .* for aten\.sin\.default"):
        ebbtide.checkpoint(torch.sin, x, policy_fn=always(answer))
    check(layer, X, policy_fn=products(Policy.MUST_SWAP))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match=r"aten\.mm .* not one overload"):
        ebbtide.create_selective_checkpoint_contexts([aten.mm])
    with pytest.raises(TypeError, match="a function or a list"):
        ebbtide.create_selective_checkpoint_contexts("mm")
    for name in ("swap_inputs", "early_stop", "context_fn", "group_swap", "cpu_pool"):
        with pytest.raises(TypeError, match=name):
            ebbtide.checkpoint(torch.sin, X, **{name: "yes"})
    with pytest.raises(TypeError, match="no option swap_input"):
        ebbtide.checkpoint_wrapper(nn.ReLU(), swap_input=True)


def residual(x):
    return torch.addmm(x[0], x, x).add_(x).relu_().sin()


def batched_residual(x):
    return torch.matmul(x.view(2, 256, 512), x).add_(1).relu_().sin()


@pytest.mark.parametrize("answer", [Policy.MUST_SAVE, Policy.PREFER_SAVE, Policy.MUST_SWAP])
@pytest.mark.parametrize("function", [residual, batched_residual])
def test_a_cached_tensor_that_is_changed_in_place(function, answer):
    def policy(_, op, *args, **kwargs):
        return answer if op in (aten.addmm.default, aten.mm.default) else Policy.MUST_RECOMPUTE

    with pytest.raises(CheckpointError, match=r"has been mutated: the result of aten\.(add)?mm"):
        gradients(with_contexts(function, policy), X)
    allowed = with_contexts(function, policy, allow_cache_entry_mutation=True)
    assert_bit_identical(
        gradients(allowed, X, backward=twice), gradients(function, X, backward=twice)
    )


@pytest.mark.parametrize("answer", [Policy.MUST_SAVE, Policy.MUST_SWAP, Policy.MUST_RECOMPUTE])
def test_two_backward_passes(answer):
    again = check(layer, X, policy_fn=products(answer), backward=twice)
    assert again[aten.addmm.default] == (4 if answer is Policy.MUST_RECOMPUTE else 0)


def test_a_replay_that_takes_another_path_is_an_error():
    rows = iter([512, 256])

    def function(x):
        return torch.addmm(x[0], x[: next(rows)], x).sin()

    with pytest.raises(CheckpointError, match="the same operators"):
        gradients(
            functools.partial(ebbtide.checkpoint, function, policy_fn=[aten.addmm.default]), X
        )


@pytest.mark.parametrize("answer", [Policy.MUST_SAVE, Policy.MUST_SWAP, Policy.MUST_RECOMPUTE])
def test_autocast_with_a_weight_that_was_cast_before(answer):
    def function(call, x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            first = x.sin() @ weight
            return call(lambda y: (y.float().cos() @ weight).sin(), first).float()

    checkpoint = functools.partial(ebbtide.checkpoint, policy_fn=always(answer))
    assert_bit_identical(
        gradients(functools.partial(function, checkpoint), X, X),
        gradients(functools.partial(function, lambda part, y: part(y)), X, X),
    )


@pytest.mark.parametrize("outer", [None, Policy.MUST_SAVE, Policy.MUST_SWAP])
@pytest.mark.parametrize("inner", [None, Policy.MUST_SAVE, Policy.MUST_SWAP])
def test_checkpoints_nest(outer, inner):
    def checkpointed(function, answer):
        policy = answer and products(answer)
        return functools.partial(ebbtide.checkpoint, function, policy_fn=policy, swap_inputs=True)

    nested = checkpointed(lambda x: layer(checkpointed(layer, inner)(layer(x))), outer)
    assert_bit_identical(gradients(nested, X), gradients(lambda x: layer(layer(layer(x))), X))


def test_swapping_and_checkpointing_nest():
    expected = gradients(lambda x: layer(layer(x)), X)
    for outer, inner in ((ebbtide.swap, ebbtide.checkpoint), (ebbtide.checkpoint, ebbtide.swap)):
        nested = functools.partial(outer, lambda x, inner=inner: layer(inner(layer, x)))
        assert_bit_identical(gradients(nested, X), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_graph_it_is_a_plain_call(mode):
    with mode():
        result = ebbtide.checkpoint(torch.sin, X, swap_inputs=True, policy_fn=always(None))
    assert_bit_identical(result, X.sin())
