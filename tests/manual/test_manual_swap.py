"""The manual controls with no session: what they free, and swapping's own rules."""

import ctypes
import functools
import gc
import os
import threading
import time
from pathlib import Path

import by_hand
import pytest
import torch
from by_hand import Policy, gradients
from support import (
    MiB,
    assert_bit_identical,
    is_swapped,
    pattern,
    reset_kernel_peak,
    run_python,
    soon,
    status_bytes,
)
from torch import nn

import ebbtide

ACTIVATION = 4 * MiB
MODEL = {"shape": (8192, 128), "depth": 12}
IDLE_SECONDS = 1


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


@functools.cache
def stock():
    return by_hand.train(**MODEL)


@pytest.mark.parametrize("control", by_hand.CONTROLS)
def test_each_control_gives_the_same_bits_and_frees_memory(control):
    expected = stock()
    time.sleep(IDLE_SECONDS)
    most = resident() + (by_hand.CONTROLS[control][1] * MODEL["depth"] + 6) * ACTIVATION
    actual = by_hand.train(control, **MODEL, after_forward=lambda: soon(lambda: resident() < most))
    assert_bit_identical(actual, expected)


def test_stock_holds_what_the_controls_free():
    stock()
    held = []
    by_hand.train(**MODEL, steps=1, after_forward=lambda: held.append(resident()))
    soon(lambda: held[0] - resident() > 5.5 * MODEL["depth"] * ACTIVATION)


@pytest.mark.parametrize("control", ["swap_wrapper", "async_save_on_cpu", "wired", "scheduled"])
def test_the_peak_of_a_whole_step_is_a_few_regions(control):
    model = {**MODEL, "depth": 24, "steps": 1}
    by_hand.train(control, **{**model, "depth": 2})
    base = resident()
    reset_kernel_peak()
    by_hand.train(control, **model)
    assert status_bytes("VmHWM") - base < 2 * 24 * ACTIVATION


def test_idle_memory_goes_back_to_the_system():
    by_hand.train("swap_wrapper", **{**MODEL, "depth": 1})
    time.sleep(IDLE_SECONDS)
    base = resident()
    by_hand.train("swap_wrapper", **MODEL)
    soon(lambda: resident() - base < 2 * ACTIVATION)


def test_it_goes_back_while_the_program_keeps_busy():
    by_hand.train("swap_wrapper", **{**MODEL, "depth": 1})
    time.sleep(IDLE_SECONDS)
    base, small = resident(), pattern(1)
    torch.ones(128 * MiB, dtype=torch.uint8)
    deadline = time.monotonic() + 20
    while status_bytes("VmRSS") - base > 4 * ACTIVATION:
        assert time.monotonic() < deadline
        small.sin()


def layouts(x):
    x = x * 1
    square = x[:1024].clone()
    complex_ = torch.view_as_complex(x.view(-1, 2) * 2)
    views = [square, square.t(), x[5:], x[::3, 1::2], x[:1].expand(900, -1), x[:0], x[0, 0]]
    views += [x.view(4, 8, 32, -1).contiguous(memory_format=torch.channels_last), complex_.conj()]
    return sum(view.sin().abs().sum() for view in views)


def test_saved_views_of_any_layout_come_back():
    x = pattern().view(1024, 1024)

    def backward(loss):
        time.sleep(0.5)
        loss.backward(retain_graph=True)
        loss.backward()

    for group_swap in (False, True):
        swapped = functools.partial(ebbtide.swap, layouts, group_swap=group_swap)
        assert_bit_identical(
            gradients(swapped, x, backward=backward), gradients(layouts, x, backward=backward)
        )


def test_a_tensor_that_others_hold_stays_intact():
    x = pattern().requires_grad_()
    held = x * 2
    loss = ebbtide.swap(torch.sin, held).sum()
    soon(lambda: is_swapped(held))
    assert_bit_identical(held, x * 2)
    loss.backward()
    assert_bit_identical(x.grad, (x * 2).cos() * 2)


def test_parameters_their_views_and_what_the_policy_saves_stay():
    weight = nn.Parameter(pattern().view(1024, 1024))
    saved, swapped = (weight * 2, weight * 3)
    asked = []

    def policy(tensor):
        asked.append(tensor.untyped_storage().nbytes())
        return Policy.MUST_SAVE if tensor is saved else Policy.MUST_SWAP

    with ebbtide.async_save_on_cpu(policy):
        loss = (saved * weight.t() + swapped * weight + swapped * weight.detach()).sum()
    ebbtide.swap_tensor_wrapper([weight, weight[1:]])
    soon(lambda: is_swapped(swapped))
    assert not is_swapped(weight) and not is_swapped(saved)
    assert len(asked) == 3
    loss.backward()


def test_marked_tensors_are_returned_as_they_came():
    target = {"a": [pattern(), (pattern(seed=1), None)], "b": "text"}
    assert ebbtide.swap_tensor_wrapper(target) is target
    soon(lambda: is_swapped(target["a"][0]) and is_swapped(target["a"][1][0]))
    assert_bit_identical(target["a"][1][0] + 0, pattern(seed=1))


def test_a_container_that_contains_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="more than 64 deep"):
        ebbtide.swap_tensor_wrapper(endless)


def test_a_saved_tensor_that_is_changed_in_place_is_an_error_as_in_stock():
    for x in (pattern().requires_grad_() * 1, nn.Parameter(pattern())):
        loss = ebbtide.swap(torch.sin, x).sum()
        with torch.no_grad():
            x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("answer", [None, "swap", 4, True, Policy.MUST_RECOMPUTE])
def test_a_policy_that_returns_nonsense_is_an_error(answer):
    x = pattern().requires_grad_()
    with pytest.raises(ValueError, match=r"policy_fn returned .*MUST_SWAP or MUST_SAVE"):
        ebbtide.swap(torch.sin, x, policy_fn=lambda _: answer)
    assert x.sin().grad_fn._saved_self is x  # No hook is left behind.


def test_bad_options_are_refused():
    for options in ({"policy_fn": 3}, {"group_swap": "yes"}, {"cpu_pool": "1GiB"}):
        with pytest.raises(TypeError, match=next(iter(options))):
            ebbtide.swap_wrapper(nn.ReLU(), **options)
        with pytest.raises(TypeError, match=next(iter(options))):
            ebbtide.async_save_on_cpu(**options)
    with pytest.raises(TypeError, match="module or a function"):
        ebbtide.swap(pattern())


def test_a_pool_is_left_unused_on_the_cpu():
    pool = ebbtide.PinnedMemoryPool("1MiB")
    assert_bit_identical(by_hand.train("swap", **MODEL, cpu_pool=pool, group_swap=True), stock())
    assert pool.total_allocated == 0


def test_second_derivatives_and_torch_func_work():
    def penalty(call, x):
        (slope,) = torch.autograd.grad(
            call(lambda: (x * 2).sin().exp()).sum(), x, create_graph=True
        )
        return slope.square()

    assert_bit_identical(
        gradients(functools.partial(penalty, ebbtide.swap), pattern()),
        gradients(functools.partial(penalty, lambda function: function()), pattern()),
    )
    with pytest.warns(RuntimeWarning, match=r"torch\.func"):
        slope = torch.func.grad(lambda x: ebbtide.swap(torch.sin, x).sum())(pattern())
    assert_bit_identical(slope, pattern().cos())


def spill_mappings():
    return Path("/proc/self/maps").read_text().count("(deleted)\n")


def test_dropped_graphs_leave_nothing_behind():
    stack = by_hand.Stack(128, 2).wrap(ebbtide.swap_wrapper)
    x = torch.randn(MODEL["shape"])
    stack(x)
    time.sleep(IDLE_SECONDS)
    base, descriptors = resident(), len(os.listdir("/proc/self/fd"))
    mappings = spill_mappings()
    gc.disable()
    try:
        for _ in range(50):
            stack(x)
        soon(lambda: status_bytes("VmRSS") - base < 4 * ACTIVATION)
        assert spill_mappings() <= mappings
    finally:
        gc.enable()
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_threads_swap_at_the_same_time():
    def chain(x):
        for _ in range(8):
            x = ebbtide.swap(lambda y: y.sin().cos(), x)
        return x

    def work(seed):
        x = pattern(seed=seed).requires_grad_()
        results[seed] = [torch.autograd.grad(chain(x).sum(), x)[0] for _ in range(3)]

    results = {}
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(3):
        x = y = pattern(seed=seed).requires_grad_()
        for _ in range(8):
            y = y.sin().cos()
        assert_bit_identical(results[seed], [torch.autograd.grad(y.sum(), x)[0]] * 3)


def test_a_forked_child_reads_swapped_tensors_and_swaps_its_own():
    run_python("""
        import os, time, torch, ebbtide
        from support import *
        torch.set_num_threads(1)
        x = pattern().requires_grad_()
        loss = ebbtide.swap(lambda: (x * 2).sin()).sum()
        time.sleep(0.6)
        if (child := os.fork()) == 0:
            y = ebbtide.swap_tensor_wrapper(pattern(seed=1))
            try:
                soon(lambda: is_swapped(y))
                saved = loss.grad_fn.next_functions[0][0]._saved_self
                os._exit(0 if torch.equal(saved, x * 2) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        loss.backward()
        assert_bit_identical(x.grad, (x * 2).cos() * 2)
    """)


def test_a_disk_that_fails_is_reported_and_nothing_is_lost():
    run_python("""
        import resource, signal, pytest, torch, ebbtide
        from support import *
        x = pattern().requires_grad_()
        ebbtide.swap(lambda: (x * 2).sin())
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        manager = ebbtide.SwapManager()
        with manager.group_context("full"):
            loss = ebbtide.swap(lambda: (x * 2).sin().sin().sin()).sum()
        with pytest.raises(ebbtide.SpillError):
            manager.wait_offload("full")
        with pytest.warns(RuntimeWarning, match="stays in memory"):
            losses = [ebbtide.swap(lambda: (x * 2).sin().sin()) for _ in range(20)]
        expected = torch.autograd.grad((x * 2).sin().sin().sin().sum(), x)
        assert_bit_identical(torch.autograd.grad(loss, x), expected)
    """)
