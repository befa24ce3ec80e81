"""Whatever a policy answers, the values, the gradients and the collectives are the plain ones."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from by_hand import Calls, Policy, always, aten, gradients, twice
from support import assert_bit_identical
from torch.distributed import _functional_collectives as collectives

import ebbtide

X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
ANSWERS = [Policy.MUST_SAVE, Policy.MUST_SWAP, Policy.MUST_RECOMPUTE]


def selective(function, policy, checkpoint=torch.utils.checkpoint.checkpoint):
    """By default under torch's checkpoint, which has no check of values to fall back on."""
    contexts = functools.partial(ebbtide.create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def assert_plain(function, answer, x=X):
    expected = gradients(function, x, backward=twice)
    for checkpoint in (torch.utils.checkpoint.checkpoint, ebbtide.checkpoint):
        actual = gradients(selective(function, always(answer), checkpoint), x, backward=twice)
        assert_bit_identical(actual, expected)


LINEAR_ALGEBRA = {
    "pinv": torch.linalg.pinv,
    "lstsq": lambda a: torch.linalg.lstsq(a, a[:, :2] * 1j + 1, driver="gels").solution,
    "solve": lambda a: torch.linalg.solve(a.mH @ a, a[:3], left=False),
    "svdvals": lambda a: torch.linalg.svdvals(a.detach()) * a,
    "eigvalsh": lambda a: torch.linalg.eigvalsh((a.mH @ a).detach()) * a,
    "nuclear norm": lambda a: torch.linalg.matrix_norm(a.detach(), "nuc") * a,
    "broadcast": lambda a: torch.stack([a[:3], a[3:6]]) @ a.detach()[None, 4:],
}


@pytest.mark.parametrize("answer", [Policy.MUST_SAVE, Policy.MUST_RECOMPUTE])
@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_complex_linear_algebra(name, answer):
    def function(x):
        return LINEAR_ALGEBRA[name](x).abs().sin()

    a = torch.complex(X[:7, :3], X[7:14, :3])
    assert_bit_identical(gradients(selective(function, always(answer)), a), gradients(function, a))


def test_other_modes_and_subclasses_see_those_operators_as_before():
    gradients(selective(torch.sin, []), X)
    with Calls() as calls:
        X[None].expand(2, -1, -1) @ X[None]
        with torch.inference_mode():
            X @ X
    assert calls.counts[aten.bmm.default] == calls.counts[aten.matmul.default] == 1
    rows = torch.nested.nested_tensor([X[:3], X[3:]], layout=torch.jagged)
    assert_bit_identical((rows @ X).values(), X @ X)


def product(first, second):
    return first @ second


def missing_once(cache, x):
    if not cache:
        cache["table"] = product(X, X.t())
    return (product(x, X) + cache["table"]).sin()


def missing_in_a_loop(cache, x):
    for name, left in (("table", X), (None, x)):
        if name not in cache:
            result = product(left, X)
            if name:
                cache[name] = result
    return (result + cache["table"]).sin()


def only_in_the_replay(cache, x):
    if cache:
        cache["statistic"] = product(X, X)
    cache["seen"] = True
    return product(x, X).sin()


@pytest.mark.parametrize("function", [missing_once, missing_in_a_loop, only_in_the_replay])
def test_a_call_that_one_pass_makes_does_not_shift_the_others(function):
    actual = gradients(selective(functools.partial(function, {}), [aten.mm.default]), X)
    assert_bit_identical(actual, gradients(functools.partial(function, {}), X))


def test_the_others_are_still_skipped():
    def backward(loss):
        with calls:
            loss.backward()

    def function(x):
        x = missing_once(cache, x)
        for _ in range(3):
            x = product(x, X).sin()
        return x

    calls, cache = Calls(), {}
    gradients(selective(function, [aten.mm.default]), X, backward=backward)
    assert calls.counts[aten.mm.default] == 4  # The gradients' own.


@pytest.fixture(scope="module")
def library():
    library = torch.library.Library("undeclared", "DEF")
    library.define("add_to(Tensor x, Tensor out) -> ()")
    library.define("add_and_count(Tensor x, Tensor out) -> Tensor")

    def add_to(x, out):
        out.numpy()[:] += x.detach().numpy()

    library.impl("add_to", add_to, "CPU")
    library.impl("add_and_count", lambda x, out: add_to(x, out) or torch.ones(()), "CPU")
    yield torch.ops.undeclared
    library._destroy()


def filled(fill, buffer):
    def function(x):
        out = buffer()
        fill(x.detach().cos(), out)
        return (x * out).sin()

    return function


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_buffer_is_filled_once_by_whatever_means(library, answer):
    def raw(x, out):
        out.numpy()[:] += x.numpy()

    zeros = functools.partial(torch.zeros, X.shape)
    assert_plain(filled(library.add_to, zeros), answer)
    assert_plain(filled(library.add_to, X.exp), answer)
    assert_plain(filled(library.add_and_count, zeros), answer)
    assert_plain(filled(raw, zeros), answer)
    assert_plain(filled(lambda x, out: torch.mm(x, x, out=out), lambda: torch.empty(0)), answer)


def test_a_saved_result_that_is_changed_through_data_is_an_error():
    def function(x):
        hidden = x @ X
        hidden.data.mul_(2)
        return hidden.sin()

    with pytest.raises(ebbtide.CheckpointError, match=r"the result of aten\.mm"):
        gradients(selective(function, [aten.mm.default]), X)


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def gathered(x, group):
    dist.all_gather([out := torch.empty_like(x)], x, async_op=True).wait()
    return out


def exchanged(x, group):
    dist.all_to_all_single(out := x.new_empty(x.shape), x)
    return out


def reduced(x, group):
    dist.all_reduce(x)
    x.numpy()[:] *= 2  # As a second rank would make it.
    return x


def reduced_functionally(x, group):
    return collectives.all_reduce(x, "sum", group)


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("collective", [gathered, exchanged, reduced, reduced_functionally])
def test_a_collective_runs_in_every_pass(group, collective, answer):
    def function(x):
        return (x * collective(x.detach() @ X, group)).sin()

    assert_plain(function, answer)
    with Calls() as calls:
        gradients(selective(function, always(answer), ebbtide.checkpoint), X)
    launched = [op for op in calls.counts.elements() if "c10d" in op.namespace and "all" in str(op)]
    assert len(launched) == 2


def test_ddp_with_a_layer_used_twice_and_an_unused_head(group):
    class Model(torch.nn.Module):
        def __init__(self, wrap):
            super().__init__()
            self.layer, self.unused = wrap(torch.nn.Linear(16, 16)), torch.nn.Linear(16, 16)

        def forward(self, x):
            return self.layer(self.layer(x).sin())

    def run(wrap):
        torch.manual_seed(0)
        model, fired = Model(wrap), []
        model.layer.weight.register_hook(lambda _: fired.append(None))
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for _ in range(2):
            parallel(X).sum().backward()
        return [weight.grad for weight in model.parameters()], len(fired)

    expected = run(lambda layer: layer)
    saving = functools.partial(ebbtide.checkpoint_wrapper, policy_fn=always(True))
    for wrap in (ebbtide.checkpoint_wrapper, saving, ebbtide.swap_wrapper):
        assert_bit_identical(run(wrap), expected)
