"""The manual controls on a device: its memory, its streams and the program's pool."""

import contextlib
import functools
import gc

import by_hand
import pytest
import rig
import torch
from by_hand import CONTROLS, SWAPS, Policy
from rig import DEVICE, UNIT, sim, simulated, tight_session
from support import assert_bit_identical, soon

import ebbtide

ACTIVATION = UNIT // 4
DEPTH = 12
MODEL = {"shape": (16384, 64), "depth": DEPTH, "device": DEVICE}
POOL = 32 * UNIT
manager = ebbtide.SwapManager()


def train(control=None, **options):
    return rig.run(functools.partial(by_hand.train, control, **{**MODEL, **options}))


stock = functools.cache(train)


def allocated():
    torch.accelerator.synchronize()
    return torch.accelerator.memory_allocated()


def is_whole(pool):
    """A block that was never returned would leave no room for this."""
    gc.collect()
    with contextlib.suppress(ebbtide.BudgetError):
        pool.release(pool.acquire(pool.max_host_bytes))
        return True
    return False


def assert_whole(pool):
    assert pool.total_allocated > 0 and is_whole(pool)


def check_freed(control, **options):
    # The weights come to two activations.
    def is_freed():
        return allocated() <= base + (CONTROLS[control][1] * DEPTH + 6) * ACTIVATION

    expected, base = stock(), allocated()
    actual = train(control, steps=2, after_forward=lambda: soon(is_freed), **options)
    assert_bit_identical(actual, expected)


@rig.hollow
def test_stock_holds_what_the_controls_free():
    base, held = allocated(), []
    train(after_forward=lambda: held.append(allocated() - base))
    assert min(held) >= 5 * DEPTH * ACTIVATION


@rig.hollow
@pytest.mark.parametrize("control", CONTROLS)
def test_each_control_gives_the_same_bits_and_frees_memory(control):
    check_freed(control)


@rig.hollow
@pytest.mark.parametrize("control", SWAPS)
@pytest.mark.parametrize("group_swap", [False, True])
def test_so_does_each_swap_into_a_pool_which_gets_every_block_back(control, group_swap):
    pool = ebbtide.PinnedMemoryPool(POOL)
    check_freed(control, group_swap=group_swap, cpu_pool=pool)
    assert_whole(pool)


@rig.hollow
@simulated
@pytest.mark.parametrize("control", SWAPS)
def test_no_schedule_finds_a_race(control):
    pool = ebbtide.PinnedMemoryPool(POOL)
    for seed in range(4):
        rig.configure(schedule="random", seed=seed)
        route = {"group_swap": seed % 2 == 1, "cpu_pool": pool if seed % 4 > 1 else None}
        assert_bit_identical(train(control, depth=4, **route), stock(depth=4))
        assert sim.races() == [], f"seed {seed}"


@rig.hollow
@simulated
@pytest.mark.parametrize("group_swap", [False, True])
def test_the_host_never_waits_and_the_peak_is_a_few_regions(group_swap):
    stack = by_hand.Stack(64, 24).to(DEVICE).wrap(ebbtide.swap_wrapper, group_swap=group_swap)
    x = torch.randn(MODEL["shape"]).to(DEVICE)
    for _ in range(3):
        stack(x).sum().backward()
    base, before = allocated(), sim.counters()
    torch.accelerator.reset_peak_memory_stats()
    stack(x).sum().backward()
    assert sim.counters().host_waits == before.host_waits
    assert torch.accelerator.max_memory_allocated() - base < 4 * 7 * ACTIVATION


@simulated
def test_group_swap_shares_copies_and_gives_each_tensor_its_own_storage():
    def chain(x):
        for _ in range(40):
            x = x.sin()
        return x.sum()

    def copies(call):
        before = sim.counters()
        loss = call(chain, x)
        sizes = []
        hook = loss.grad_fn.next_functions[0][0].register_prehook(
            lambda _: sizes.append(
                loss.grad_fn.next_functions[0][0]._saved_self.untyped_storage().nbytes()
            )
        )
        (gradient,) = torch.autograd.grad(loss, x)
        after = sim.counters()
        hook.remove()  # It holds the graph that holds it.
        assert sizes == [x.nbytes]
        return (
            after.d2h_copies + after.h2d_copies - before.d2h_copies - before.h2d_copies,
            gradient.cpu(),
        )

    x = rig.pattern(1 / 16).to(DEVICE).requires_grad_()
    single, expected = copies(ebbtide.swap)
    grouped, actual = copies(functools.partial(ebbtide.swap, group_swap=True))
    assert 0 < 10 * grouped <= single
    assert_bit_identical(actual, expected)
    assert_bit_identical(actual, torch.autograd.grad(chain(x), x)[0].cpu())


def forward(control, pool, group_swap):
    torch.manual_seed(0)
    stack = by_hand.Stack(64, 4).to(DEVICE)
    run = (
        stack if control is None else SWAPS[control][0](stack, cpu_pool=pool, group_swap=group_swap)
    )
    return stack, lambda: run(torch.randn(MODEL["shape"]).to(DEVICE)).mean()


def fail(*_):
    raise KeyboardInterrupt


@rig.hollow
@pytest.mark.parametrize("ending", ["dropped", "fails in forward", "fails in backward"])
@pytest.mark.parametrize("control", SWAPS)
@pytest.mark.parametrize("group_swap", [False, True])
def test_blocks_return_however_the_step_ends(ending, control, group_swap):
    pool = ebbtide.PinnedMemoryPool(POOL)
    stack, loss = forward(control, pool, group_swap)
    if ending == "fails in forward":
        stack[3].down.register_forward_hook(fail)
    stack[2].down.weight.register_hook(fail)
    with contextlib.nullcontext() if ending == "dropped" else pytest.raises(KeyboardInterrupt):
        loss() if ending == "dropped" else loss().backward()
    assert pool.total_allocated > 0
    # Autograd's thread may hold the graph a little longer.
    soon(lambda: is_whole(pool))


@rig.hollow
@pytest.mark.parametrize("commands", [[], ["launch_offload"], ["wait_offload", "launch_load"]])
@pytest.mark.parametrize("group_swap", [False, True])
def test_an_aborted_group_returns_its_blocks_and_keeps_its_tensors(commands, group_swap):
    def weight_gradients(stack, loss):
        return rig.on_cpu(torch.autograd.grad(loss, list(stack.parameters())))

    stack, loss = forward(None, None, False)
    expected = weight_gradients(stack, loss())
    pool = ebbtide.PinnedMemoryPool(POOL)
    pool.release(pool.acquire(1))
    stack, run = forward("swap_wrapper", pool, group_swap)
    with manager.group_context("aborted"):
        loss = run()
    for command in [*commands, "abort_group", "abort_group"]:
        getattr(manager, command)("aborted")
    assert_whole(pool)
    assert_bit_identical(weight_gradients(stack, loss), expected)
    assert_whole(pool)


@rig.hollow
def test_a_group_leaves_the_device_when_it_is_told_to():
    _, run = forward("swap_wrapper", None, False)
    base = allocated()
    with manager.group_context("told"):
        loss = run()
    whole = allocated()
    assert whole - base >= 20 * ACTIVATION
    manager.wait_offload("told")
    assert allocated() - base <= ACTIVATION
    manager.wait_load("told")
    assert allocated() == whole
    loss.backward()


def test_another_stream_may_still_be_reading_a_swapped_input():
    expected, other = rig.pattern().sum(), torch.Stream(DEVICE)
    for _ in range(3):
        x = rig.pattern().to(DEVICE).requires_grad_() * 1
        warm = ebbtide.swap(torch.sin, x * 2)
        other.wait_stream(torch.accelerator.current_stream())
        with other, torch.no_grad():
            copy = x.clone()
        with manager.group_context("shared"):
            result = ebbtide.checkpoint(torch.sin, x, swap_inputs=True)
        manager.wait_offload("shared")
        fillers = [torch.zeros_like(result) for _ in range(8)]
        other.synchronize()
        assert_bit_identical(copy.cpu().sum(), expected)
        del warm, fillers


@rig.hollow
def test_a_full_pool_is_reported_and_nothing_is_lost():
    pool = ebbtide.PinnedMemoryPool(4 * ACTIVATION)
    with pytest.warns(RuntimeWarning, match="stays in memory"):
        assert_bit_identical(train("swap_wrapper", cpu_pool=pool), stock())
    assert_whole(pool)


def test_a_tensor_that_outlives_its_graph_returns_its_block():
    pool = ebbtide.PinnedMemoryPool(POOL)
    kept = rig.pattern().to(DEVICE).requires_grad_() * 2
    with manager.group_context("outlived"):
        result = ebbtide.swap(torch.sin, kept, cpu_pool=pool)
    manager.wait_offload("outlived")
    del result
    assert_whole(pool)
    assert_bit_identical(kept.cpu(), rig.pattern() * 2)


@rig.hollow
@simulated
def test_idle_pinned_memory_goes_back_to_the_system():
    train("swap_wrapper")
    busy = sim.counters().pinned_bytes
    soon(lambda: sim.counters().pinned_bytes < busy - 5 * DEPTH * ACTIVATION)


@rig.hollow
@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.filterwarnings("error:ebbtide. the program trains on cpu")
def test_in_a_session_the_budget_holds(control):
    expected = stock(steps=4)
    pool = ebbtide.PinnedMemoryPool(POOL)
    for route in ({}, {"group_swap": True, "cpu_pool": pool}):
        if route and control not in SWAPS:
            continue
        with tight_session(7 * UNIT, must_evict=control in SWAPS):
            assert_bit_identical(train(control, steps=4, **route), expected)
        if route:
            assert_whole(pool)


@rig.hollow
def test_the_budget_outranks_what_must_be_saved():
    def program():
        stack = by_hand.Stack(64, DEPTH).to(DEVICE)
        with ebbtide.async_save_on_cpu(lambda _: Policy.MUST_SAVE):
            loss = stack(torch.randn(MODEL["shape"]).to(DEVICE)).mean()
        return torch.autograd.grad(loss, list(stack.parameters()))

    assert rig.check_against_stock(program).dropped_bytes == 0


@rig.hollow
@pytest.mark.parametrize("pooled", [False, True])
def test_a_graph_outlives_the_start_or_the_end_of_a_session(pooled):
    stack, run = forward(None, None, False)
    expected = rig.on_cpu(torch.autograd.grad(run(), list(stack.parameters())))
    pool = ebbtide.PinnedMemoryPool(POOL) if pooled else None
    for inside in (False, True):
        stack, run = forward("swap_wrapper", pool, False)
        loss = None if inside else run()
        with tight_session(must_evict=False):
            loss = run() if inside else loss
            actual = None if inside else torch.autograd.grad(loss, list(stack.parameters()))
        actual = actual or torch.autograd.grad(loss, list(stack.parameters()))
        assert_bit_identical(rig.on_cpu(actual), expected)
        if pooled:
            assert_whole(pool)


def drifts(x):
    shift = by_hand.drifting(0.0, 1.0)
    return ebbtide.checkpoint(lambda y: (y + shift()).sin(), x)


def small_leaf():
    return torch.nn.Parameter(torch.linspace(0, 1, 4096).view(64, 64).to(DEVICE))


@rig.hollow
@simulated
@pytest.mark.parametrize(("check", "waits"), [("default", 1), ("none", 0)])
def test_the_host_waits_once_for_the_checks_of_all_replays(check, waits):
    stack = by_hand.Stack(64, 6).to(DEVICE)
    stack.wrap(ebbtide.checkpoint_wrapper, determinism_check=check)
    x = torch.randn(MODEL["shape"]).to(DEVICE)
    stack(x).sum().backward()
    before = sim.counters()
    stack(x).sum().backward()
    assert sim.counters().host_waits == before.host_waits + waits


def test_a_replay_that_differs_ends_the_backward_pass_in_an_error():
    x = small_leaf()
    loss = ebbtide.checkpoint(torch.cos, drifts(ebbtide.checkpoint(torch.exp, x))).sum()
    with pytest.raises(ebbtide.CheckpointError, match="SinBackward0 saved"):
        loss.backward()
    x.grad = None
    ebbtide.checkpoint(torch.exp, x).sum().backward()
    assert_bit_identical(x.grad.cpu(), x.exp().cpu())


def test_an_optimizer_in_a_hook_does_not_step_before_the_check():
    x = small_leaf()
    before, optimizer = x.detach().cpu(), torch.optim.SGD([x], lr=1)
    x.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(ebbtide.CheckpointError, match="SinBackward0 saved"):
        drifts(x).sum().backward()
    assert_bit_identical(x.cpu(), before)


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_right_replays_are_accepted_with_any_dtypes_layers_and_streams():
    class Scratch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.empty_like(x).fill_(next(leftovers)))
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 * len(ctx.saved_tensors)

    def function(x):
        other.wait_stream(torch.accelerator.current_stream())
        with other:
            aside = x.t().sin().exp()
        torch.accelerator.current_stream().wait_stream(other)
        aside.record_stream(torch.accelerator.current_stream())
        heads = norm(Scratch.apply(x)).bfloat16().view(1, 2, 64, 32)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        chosen = x.where(x > 0.5, 0).double().max(1).values.float()
        return torch.nn.functional.rrelu(mixed.view(64, 64) * aside - chosen, training=True)

    leftovers, other = iter(range(9)), torch.Stream(DEVICE)
    norm = torch.nn.BatchNorm1d(64).to(DEVICE)
    expected = by_hand.gradients(function, small_leaf())
    actual = by_hand.gradients(functools.partial(ebbtide.checkpoint, function), small_leaf())
    assert_bit_identical(rig.on_cpu(actual), rig.on_cpu(expected))


@pytest.mark.parametrize(
    "layout",
    [torch.t, lambda x: x[:, 16:32], lambda x: x[3].expand(5, -1), lambda x: x[7, 7]],
    ids=["transposed", "sliced", "expanded", "0-dimensional"],
)
@pytest.mark.parametrize("swap_inputs", [False, True])
def test_a_replay_is_checked_in_any_layout(layout, swap_inputs):
    def gradients(call, *scales):
        scale = by_hand.drifting(*scales)
        function = functools.partial(call, lambda x: layout(x * scale()).sin())
        return rig.on_cpu(by_hand.gradients(function, small_leaf()))

    checkpoint = functools.partial(ebbtide.checkpoint, swap_inputs=swap_inputs)
    assert_bit_identical(gradients(checkpoint, 2), gradients(by_hand.plainly, 2))
    gradients(checkpoint, 2, 2 + 1e-6)
    with pytest.raises(ebbtide.CheckpointError, match="SinBackward0 saved"):
        gradients(checkpoint, 2, 3)


def test_a_weight_that_is_freed_within_the_region_is_not_sampled():
    def function(x):
        weight = torch.full_like(x, 3)
        result = x * weight
        if not calls:  # As sharded training does after a layer's forward pass.
            weight.untyped_storage().resize_(0)
        calls.append(None)
        return result

    x, calls = small_leaf(), []
    ebbtide.checkpoint(function, x).sum().backward()
    assert_bit_identical(x.grad.cpu(), torch.full((64, 64), 3.0))
