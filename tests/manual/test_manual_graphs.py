"""Each kind of control, under the unusual things that programs do with autograd's graph."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint
from by_hand import Calls, Policy, always, aten, gradients, plainly, twice
from support import assert_bit_identical
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import ebbtide

X = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))  # Large enough to swap.


def within(outer, inner):
    return lambda function, *args: outer(lambda *given: inner(function, *given), *args)


def excluded(function, *args):
    return ebbtide.checkpoint(ebbtide.checkpoint_exclude_wrapper(function), *args)


CONTROLS = {
    "checkpoint": ebbtide.checkpoint,
    "saving": functools.partial(ebbtide.checkpoint, policy_fn=always(Policy.MUST_SAVE)),
    "swapping": functools.partial(
        ebbtide.checkpoint, policy_fn=always(Policy.MUST_SWAP), swap_inputs=True
    ),
    "swap": ebbtide.swap,
    "excluded": excluded,
    "nested": within(ebbtide.checkpoint, ebbtide.checkpoint),
    "checkpoint in swap": within(ebbtide.swap, ebbtide.checkpoint),
}


@pytest.fixture(params=CONTROLS)
def control(request):
    return CONTROLS[request.param]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def assert_plain(program, control):
    def run(call):
        torch.manual_seed(0)
        return program(call), torch.rand(2)

    assert_bit_identical(run(control), run(plainly))


class Product(torch.autograd.Function):
    """It reads its saved tensors twice, and shows them to `look`."""

    @staticmethod
    def forward(ctx, x, weight, look):
        ctx.save_for_backward(x, None, weight)
        ctx.look = look
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.look(*ctx.saved_tensors)
        x, _, weight = ctx.saved_tensors
        return gradient * weight, gradient * x, None


@pytest.mark.parametrize("frozen", [False, True])
def test_a_function_gets_back_the_parameter_itself(control, frozen):
    class Sharded(nn.Parameter):
        pass

    def function(x, weight):
        hidden = x.sin()
        hidden.scale = weight.scale
        return Product.apply(hidden, weight, look)

    def look(hidden, nothing, saved):
        seen.append((hidden.scale, nothing, saved is weight))

    weight, seen = Sharded(X.clone(), requires_grad=not frozen), []
    weight.scale = 3
    twice(control(function, X.clone().requires_grad_(), weight).sum())
    assert seen == [(3, None, True)] * 2


def test_the_hooks_of_others_still_decide_what_a_function_gets():
    weight, seen = nn.Parameter(X.clone()), []
    ebbtide.swap(torch.sin, weight)
    with torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda zeros: zeros):
        loss = Product.apply(X, weight, lambda *saved: seen.extend(saved)).sum()
    loss.backward()
    assert not seen[2].any()


def test_second_derivatives_through_a_function(control):
    def program(call):
        weight = nn.Parameter(X.clone())
        loss = call(lambda w: Product.apply(w.sin(), w, lambda *_: None), weight).sum()
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), weight)

    assert_plain(program, control)


@pytest.mark.parametrize("early_stop", [True, False])
def test_a_gradient_that_is_taken_within_the_function(early_stop):
    def function(x):
        (slope,) = torch.autograd.grad(x.sin().exp().sum(), x, create_graph=True)
        return slope.cos()

    checkpoint = functools.partial(ebbtide.checkpoint, early_stop=early_stop)
    assert_plain(lambda call: gradients(functools.partial(call, function), X), checkpoint)


def test_an_adapter_behind_frozen_layers_and_a_tensor_passed_through_a_dict(control):
    def program(call):
        frozen, adapter, unused = X.clone(), nn.Parameter(X.clone()), nn.Parameter(X.clone())
        shared = {}

        def first(x):
            shared["keys"] = (x @ frozen + x @ adapter).sin()
            return x.cos()

        hidden = call(first, X)
        call(lambda x: (x * shared["keys"]).tanh(), hidden).sum().backward()
        return frozen.grad, adapter.grad, unused.grad

    assert_plain(program, control)


@pytest.mark.parametrize("order", [1, -1])
def test_passes_of_all_kinds_before_the_backward_passes(control, order):
    def program(call):
        layer = nn.Sequential(nn.Linear(128, 128), nn.Dropout(), nn.Tanh())
        with torch.inference_mode():
            call(layer, X)
        with torch.autocast("cpu"):
            losses = [call(layer, X[:rows]).float().sum() for rows in (128, 31)]
        with torch.no_grad():
            call(layer, X)
        for loss in losses[::order]:
            loss.backward()
        return [weight.grad for weight in layer.parameters()]

    assert_plain(program, control)


def test_tied_weights_over_steps_of_one_four_and_two_backward_passes(control):
    def program(call):
        model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))
        model[2].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for passes in (1, 4, 2):
            optimizer.zero_grad()
            for _ in range(passes):
                call(model, torch.randn(128, 128)).mean().backward()
            optimizer.step()
        return dict(model.state_dict())

    assert_plain(program, control)


def test_sparse_and_jagged_tensors(control):
    def function(x):
        rows = torch.nested.nested_tensor_from_jagged(x.sin(), offsets)
        return torch.sparse.mm(X.relu().to_sparse(), rows.cos().values())

    offsets = torch.tensor([0, 3, 128])
    assert_plain(lambda call: gradients(functools.partial(call, function), X), control)


def test_two_threads_replay_at_the_same_time():
    def gradient(call, scale):
        x = (X * scale).requires_grad_()
        for _ in range(10):
            call(lambda y: Product.apply(y.sin(), y, lambda *_: None).exp(), x).sum().backward()
        return x.grad

    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(functools.partial(gradient, ebbtide.checkpoint), (1, 2)))
    assert_bit_identical(actual, [gradient(plainly, scale) for scale in (1, 2)])


def test_views_of_one_storage(control):
    def function(x):
        hidden = x * 2
        first = hidden[:5].sin().sum() + hidden[:0].sin().sum() + hidden[3, 3].sin()
        return first + hidden.cos() * hidden.t().sin() * hidden[7].expand(128, -1)

    assert_plain(lambda call: gradients(functools.partial(call, function), X), control)


def test_a_saved_tensor_can_be_read_outside_backward():
    result = ebbtide.checkpoint(lambda x: x.sin().cos(), X.clone().requires_grad_())
    for _ in range(2):
        assert_bit_identical(result.grad_fn._saved_self, X.sin())


def test_a_group_of_backward_passes_shares_one_replay():
    x, y = X.clone().requires_grad_(), X.clone().requires_grad_()
    results = ebbtide.checkpoint(lambda: (x.exp().neg(), y.exp().neg()))
    with Calls() as calls, torch.utils.checkpoint.GraphExecGroup():
        for result in results:
            result.sum().backward()
    assert calls.counts[aten.exp.default] == 2
    assert_bit_identical([x.grad, y.grad], [-X.exp()] * 2)


def test_torchs_checkpoint_and_policies_nest_with_ours():
    contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts
    options = {"use_reentrant": False, "context_fn": lambda: contexts([aten.mm.default])}
    torchs = functools.partial(torch.utils.checkpoint.checkpoint, **options)

    def program(call):
        return gradients(functools.partial(call, lambda x: (x @ x).sin()), X)

    assert_plain(program, functools.partial(ebbtide.checkpoint, **options))
    assert_plain(program, within(torchs, ebbtide.checkpoint))
    assert_plain(program, within(ebbtide.checkpoint, torchs))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_under_a_transform_a_checkpoint_warns_and_is_a_plain_call(transform):
    def program(call):
        return gradients(transform(lambda x: call(lambda y: y.sin().exp().sum(), x)), X)

    with pytest.warns(RuntimeWarning, match="nothing is checkpointed"):
        assert_plain(program, ebbtide.checkpoint)


def test_vmap_within_a_region(control):
    function = torch.func.vmap(lambda row: row.sin().exp())
    assert_plain(lambda call: gradients(functools.partial(call, function), X), control)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["dropped", "backward", "retained", "partial", "raised"])
def test_nothing_outlives_its_use(control, ending):
    storages = []

    def function(x):
        hidden = (x @ x).sin()
        results = hidden.exp(), hidden.tanh()
        storages.extend(StorageWeakRef(each.untyped_storage()) for each in (x, hidden, *results))
        if ending == "raised":
            raise LookupError
        return results

    ebbtide.checkpoint(torch.sin, X.clone().requires_grad_(), policy_fn=[]).sum().backward()
    try:
        losses = [each.sum() for each in control(function, X.clone().requires_grad_() * 2)]
    except LookupError:
        losses = []
    if ending == "backward":
        sum(losses).backward()
    elif ending in ("retained", "partial"):
        forward = {storage.cdata for storage in storages}
        (sum(losses) if ending == "retained" else losses[0]).backward(retain_graph=True)
        assert all(storage.expired() for storage in storages if storage.cdata not in forward)
    if ending != "backward":
        del losses
    assert storages and all(storage.expired() for storage in storages)


@pytest.mark.usefixtures("no_collector")
def test_a_replays_graph_that_the_program_keeps_holds_no_input():
    kept = []
    hidden = X.clone().requires_grad_() * 2
    reference = weakref.ref(hidden)
    loss = ebbtide.checkpoint(lambda x: kept.append((x * 2).sin()) or x.cos(), hidden).sum()
    del hidden, kept[0]
    loss.backward()
    assert len(kept) == 1 and reference() is None


def test_an_error_that_is_kept_leaves_no_hooks_behind(control):
    with pytest.raises(ZeroDivisionError) as kept:
        control(lambda x: x.sin() * (1 / 0), X.clone().requires_grad_())
    x = X.clone().requires_grad_()
    assert x.sin().grad_fn._saved_self is x
    assert kept.value.__traceback__ is not None


class Interrupt(TorchDispatchMode):
    def __init__(self, countdown):
        super().__init__()
        self.countdown = countdown

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not aten.detach.default:  # Autograd cannot survive an error from that one.
            self.countdown -= 1
            if self.countdown == 0:
                raise KeyboardInterrupt
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "saving" else pytest.mark.long) for name in CONTROLS],
)
def test_an_interrupt_at_each_operator_leaves_the_next_step_right(name):
    control = CONTROLS[name]

    def step(call):
        return gradients(functools.partial(call, lambda x: (x @ x).sin() * torch.rand(128)), X)

    expected = step(plainly)
    step(control)  # The first swap in a process starts the engine, which runs an operator more.
    with Interrupt(0) as counter:
        step(control)
    for position in range(1, -counter.countdown + 1):
        with pytest.raises(KeyboardInterrupt), Interrupt(position):
            step(control)
        assert_bit_identical(step(control), expected)
