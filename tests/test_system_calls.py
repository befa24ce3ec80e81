"""A system call that stores to a tensor succeeds, on any thread, however the tensor moves."""

import contextlib
import io
import os
import signal
import socket
import threading

import pytest
import torch
from support import (
    MiB,
    assert_bit_identical,
    is_swapped,
    pattern,
    soon,
    squeeze,
    status_bytes,
    swapped_out,
    tight_session,
)
from test_raw_access import ROUTES


@contextlib.contextmanager
def filling(view):
    """Another thread reads zeros into it, over and over. Yields the calls' outcomes."""
    outcomes, stop = set(), threading.Event()

    def fill():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with io.FileIO("/dev/zero") as zeros:
            while not stop.wait(0.0002):
                try:
                    outcomes.add(zeros.readinto(view))
                except OSError as error:
                    outcomes.add(error.errno)

    (thread := threading.Thread(target=fill)).start()
    try:
        soon(lambda: outcomes)
        yield outcomes
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("route", ROUTES)
def test_a_prefetch_thread_fills_a_tensor_while_it_moves(route):
    with tight_session():
        tensor, places = pattern(), set()
        with filling(ROUTES[route](tensor)) as outcomes:
            for _ in range(8):
                squeeze()
                places.add(is_swapped(tensor))
                tensor.sum()
                places.add(is_swapped(tensor))
        assert not tensor.any()
    assert outcomes == {4 * MiB}
    assert places == {False, True}


def test_a_prefetch_thread_fills_a_mapped_weight(tmp_path):
    torch.save(pattern(), tmp_path / "weight.pt")
    with tight_session():
        weight = torch.load(tmp_path / "weight.pt", mmap=True)
        with filling(weight.numpy()) as outcomes:
            for _ in range(8):
                weight.sum()
                squeeze()
        assert not weight.any()
        swapped_out(weight)
    assert outcomes == {4 * MiB}


@pytest.mark.parametrize("call", ["recv_into", "recvmsg_into"])
def test_a_tensor_stays_in_place_while_a_call_waits_to_fill_it(call):
    sender, receiver = socket.socketpair()
    with tight_session(), sender, receiver:
        tensor, other = pattern(), pattern()
        view, _ = tensor.numpy(), other.numpy()
        thread = threading.Thread(
            target=getattr(receiver, call), args=([view] if call == "recvmsg_into" else view,)
        )
        thread.start()
        try:
            swapped_out(other)
            assert not is_swapped(tensor)
        finally:
            sender.send(bytes(400))
            thread.join()
        swapped_out(tensor)
        assert_bit_identical(tensor, pattern().index_fill(0, torch.arange(100), 0))


@contextlib.contextmanager
def child_that_expects(views, expected):
    """It checks its snapshot once the block has ended."""
    wait, proceed = os.pipe()
    if (child := os.fork()) == 0:
        os.close(proceed)
        os.read(wait, 1)
        os._exit(int([view[::999].sum() for view in views] != expected))
    try:
        yield
    finally:
        os.close(wait), os.close(proceed)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("child", ["has ended", "lives"])
@pytest.mark.parametrize("store", ["numpy", "system call"])
def test_stores_to_swapped_tensors_after_a_fork_do_not_stay_in_ram(child, store):
    with tight_session() as session, io.FileIO("/dev/zero") as zeros:
        tensors = [pattern(2, seed) for seed in range(64)]
        views = [tensor.numpy() for tensor in tensors]
        squeeze()
        with contextlib.ExitStack() as stack:
            stack.enter_context(child_that_expects(views, [view[::999].sum() for view in views]))
            if child == "has ended":
                stack.close()
            before = status_bytes("RssAnon")
            for view in views:
                view.fill(0) if store == "numpy" else zeros.readinto(view)
                soon(lambda: status_bytes("RssAnon") < before + 16 * MiB)
        assert not any(tensor.any() for tensor in tensors)
        assert session.stats().swapped_in_bytes > 100 * MiB


def test_a_fork_does_not_make_unchanged_tensors_be_written_again():
    with tight_session(recompute=False) as session:

        def lap():
            return [tensor.sum().item() for tensor in tensors]

        tensors = [pattern(4, seed) for seed in range(24)]
        sums = lap()
        lap()
        written = session.stats().written_bytes
        with child_that_expects([], []):
            assert lap() == sums
        assert lap() == sums
        assert session.stats().written_bytes == written
