"""Overriding when swaps happen."""

import itertools
import threading
import time

import pytest
import torch
from by_hand import gradients
from support import assert_bit_identical, is_swapped, pattern, soon
from torch import nn

import ebbtide

manager = ebbtide.SwapManager()


class Noting(nn.Module):
    """It keeps what it saves where a test can see it."""

    def forward(self, x):
        self.saved = x * 2
        return self.saved.sin().neg()


def grouped(name, x):
    layer = Noting()
    with manager.group_context(name):
        return ebbtide.swap(layer, x).sum(), layer.saved


def check_gradient(loss, x):
    expected = torch.autograd.grad(Noting()(x).sum(), x)
    assert_bit_identical(torch.autograd.grad(loss, x), expected)


def test_a_group_moves_when_it_is_told_to():
    x = pattern().requires_grad_()
    (loss, saved), (other_loss, other) = grouped("one", x), grouped("other", x)
    time.sleep(0.6)
    assert not is_swapped(saved)
    for _ in range(2):
        manager.launch_offload("one")
        manager.wait_offload("one")
        assert is_swapped(saved) and not is_swapped(other)
        manager.launch_load("one")
        manager.wait_load("one")
        time.sleep(0.6)
        assert not is_swapped(saved)
    check_gradient(loss, x)
    check_gradient(other_loss, x)


COMMANDS = ["launch_offload", "wait_offload", "launch_load", "wait_load", "abort_group"]


def test_commands_in_any_order_keep_the_numbers():
    x = pattern(1).requires_grad_()
    for commands in itertools.product(COMMANDS, repeat=3):
        loss, _ = grouped("any", x)
        for command in commands:
            getattr(manager, command)("any")
        check_gradient(loss, x)
        getattr(manager, commands[0])("any")


def test_an_aborted_group_no_longer_leaves():
    x = pattern().requires_grad_()
    loss, saved = grouped("aborted", x)
    manager.abort_group("aborted")
    manager.wait_offload("aborted")
    assert not is_swapped(saved)
    check_gradient(loss, x)


def test_the_current_group_nests_and_belongs_to_its_thread():
    seen = []
    with manager.group_context("outer"):
        with pytest.raises(KeyError), ebbtide.SwapManager().group_context("inner"):
            seen.append(manager.get_current_group_name())
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(manager.get_current_group_name()))
        thread.start()
        thread.join()
        seen.append(manager.get_current_group_name())
    assert [*seen, manager.get_current_group_name()] == ["inner", "", "outer", ""]
    assert ebbtide.SwapManager() is manager


def test_bad_names_and_layers_are_refused():
    for command in COMMANDS[:-1]:
        with pytest.raises(RuntimeError, match="'never made' does not exist"):
            getattr(manager, command)("never made")
    manager.abort_group("never made")
    with pytest.raises(TypeError, match="name is text"):
        manager.group_context(3)
    with pytest.raises(ValueError, match="empty"):
        manager.group_context("")
    layer = Noting()
    with pytest.raises(ValueError, match="itself"):
        manager.set_forward_prefetch_layer(layer, layer)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        manager.set_forward_prefetch_layer(layer, torch.sin)


def loaded_within(layers, watched, reached, seconds=0.5):
    """Whether layer `watched` comes back while backward is held up in layer `reached`."""
    seen = []

    def look(gradient):
        gradient.sin()
        deadline = time.monotonic() + seconds
        while is_swapped(layers[watched].saved) and time.monotonic() < deadline:
            time.sleep(0.02)
        seen.append(not is_swapped(layers[watched].saved))

    def forward(x):
        for layer in layers:
            x = layer(x)
        return x

    def backward(loss):
        soon(lambda: all(is_swapped(layer.saved) for layer in layers))
        layers[reached].saved.register_hook(look)
        loss.backward()

    expected = gradients(nn.Sequential(*(Noting() for _ in layers)), pattern())
    assert_bit_identical(gradients(forward, pattern(), backward=backward), expected)
    return seen == [True]


def test_loads_run_one_region_ahead_unless_they_are_wired():
    layers = [ebbtide.swap_wrapper(Noting()) for _ in range(5)]
    assert loaded_within(layers, watched=2, reached=3, seconds=20)
    assert not loaded_within(layers, watched=0, reached=3)
    manager.set_forward_prefetch_layer(layers[0], layers[3])
    assert loaded_within(layers, watched=0, reached=3, seconds=20)
    assert not loaded_within(layers, watched=0, reached=4)
    manager.unregister_forward_prefetch_layer(layers[3])
    assert not loaded_within(layers, watched=0, reached=3)
    assert not layers[3]._forward_hooks and not layers[3]._forward_pre_hooks
    manager.unregister_forward_prefetch_layer(layers[3])
