"""The manual controls under torch.compile."""

import contextlib
import functools

import pytest
import torch
from by_hand import Calls, Policy, aten, drifting, gradients, products
from support import assert_bit_identical, is_swapped_at, middle_of, pattern, soon
from torch import nn

import ebbtide

X = pattern(1).view(512, 512)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(x, scale=2):
    return torch.addmm(x[0], x.sin(), x * scale).cos()


def compiled(function, fullgraph=True):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def products_in_backward(function):
    def backward(loss):
        with calls:
            loss.backward()

    calls = Calls()
    expected = gradients(compiled(lambda x: layer(x, scale=3)), X)
    assert_bit_identical(gradients(compiled(function), X, backward=backward), expected)
    return calls.counts[aten.addmm.default]


@pytest.mark.parametrize(
    ("policy_fn", "again"),
    [
        (None, 1),
        (products(Policy.MUST_RECOMPUTE), 1),
        (products(Policy.MUST_SAVE), 0),
        ([aten.addmm.default], 0),
    ],
)
def test_checkpoint_becomes_torchs_own(policy_fn, again):
    def function(x):
        return ebbtide.checkpoint(layer, x, scale=3, policy_fn=policy_fn, use_reentrant=False)

    assert products_in_backward(function) == again


def test_so_do_the_wrappers():
    class Layer(nn.Module):
        def forward(self, x, scale):
            return layer(x, scale)

    for part in (Layer(), layer, ebbtide.checkpoint_exclude_wrapper(Layer())):
        wrapped = ebbtide.checkpoint_wrapper(part)
        assert products_in_backward(lambda x, wrapped=wrapped: wrapped(x, scale=3)) == 1


def test_selective_contexts_serve_torchs_checkpoint():
    contexts = functools.partial(ebbtide.create_selective_checkpoint_contexts, [aten.addmm.default])

    def function(x):
        return torch.utils.checkpoint.checkpoint(
            layer, x, 3, use_reentrant=False, context_fn=contexts
        )

    assert products_in_backward(function) == 0


@pytest.mark.parametrize("fullgraph", [False, True])
def test_one_error_lists_every_unsupported_option(fullgraph):
    options = {
        "swap_inputs": True,
        "context_fn": lambda: (contextlib.nullcontext(), contextlib.nullcontext()),
        "group_swap": True,
        "cpu_pool": ebbtide.PinnedMemoryPool("1MiB"),
    }
    wrapped = ebbtide.checkpoint_wrapper(nn.Tanh(), **options)
    # With fullgraph, torch reports any exception as its own, and quotes it.
    kind = torch._dynamo.exc.TorchDynamoException if fullgraph else ValueError
    for function in (lambda x: ebbtide.checkpoint(layer, x, **options), wrapped):
        with pytest.raises(kind, match=f"cannot honour {', '.join(options)}\\."):
            gradients(compiled(function, fullgraph), X)


def test_a_policy_that_swaps_is_an_error():
    policy_fn = products(Policy.MUST_SWAP)
    with pytest.raises(Exception, match=r"MUST_SWAP for aten\.addmm\.default"):
        gradients(compiled(lambda x: ebbtide.checkpoint(layer, x, policy_fn=policy_fn)), X)


@pytest.mark.parametrize("around", [False, True])
def test_what_compiled_code_saves_is_swapped(around):
    saved = []

    def policy_fn(tensor):
        saved.append(middle_of(tensor))
        return Policy.MUST_SWAP

    def backward(loss):
        soon(lambda: any(map(is_swapped_at, saved)))
        loss.backward()

    if around:
        swapped = ebbtide.swap_wrapper(compiled(layer), policy_fn)
    else:
        swapped = compiled(ebbtide.swap_wrapper(layer, policy_fn), fullgraph=False)
    assert_bit_identical(gradients(swapped, X, backward=backward), gradients(compiled(layer), X))


def test_a_compiled_function_within_a_checkpoint_takes_every_option():
    options = {"swap_inputs": True, "group_swap": True, "policy_fn": products(Policy.MUST_SWAP)}
    wrapped = ebbtide.checkpoint_wrapper(compiled(layer), **options)
    assert_bit_identical(gradients(wrapped, X), gradients(compiled(layer), X))


def test_a_compiled_function_within_a_checkpoint_is_checked_and_compiled_once():
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    graphs, norm, x = [], nn.BatchNorm1d(16), X[:8, :16].clone()
    function = torch.compile(lambda y: norm(y * 2).sin(), backend=backend)
    expected = gradients(function, x)
    assert_bit_identical(gradients(ebbtide.checkpoint_wrapper(function), x), expected)
    shift = drifting(0, 1)
    with pytest.raises(ebbtide.CheckpointError, match="CompiledFunctionBackward saved"):
        gradients(ebbtide.checkpoint_wrapper(lambda y: function(y + x.flip(0) * shift())), x)
    assert len(graphs) == 1
