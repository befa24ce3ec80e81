"""A dropped tensor that the program can still reach reads and writes correctly, by any route."""

import contextlib
import copy
import io
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    MiB,
    array_at,
    assert_bit_identical,
    check_recomputed,
    is_dropped,
    pattern,
    run_python,
    tight_session,
    unannounced_address,
)
from torch.utils.data import DataLoader

from ebbtide import _adapter

ROOM = 40 * MiB
stress = _adapter.load().stress


def activation(source=None):
    return (pattern().requires_grad_() if source is None else source).exp().sin().detach()


def push_out(tensor):
    """Fills the room with what cannot be dropped."""
    filling = []
    while not is_dropped(tensor):
        filling.append(torch.zeros(MiB, dtype=torch.uint8))


@contextlib.contextmanager
def dropped_tensor():
    with tight_session(ROOM, disk_budget=0):
        push_out(tensor := activation())
        yield tensor


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "numpy": lambda x: x.numpy().sum(),
    "dlpack": lambda x: np.from_dlpack(x).sum(),
    "data_ptr": lambda x: array_at(x.data_ptr(), x).sum(),
    "const_data_ptr": lambda x: array_at(getattr(x, "const_data_ptr", x.data_ptr)(), x).sum(),
    "tolist": lambda x: x[::1000].tolist(),
    "print": repr,
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
    "share_memory": lambda x: x.share_memory_()[::9].clone(),
    "lazy_clone": lambda x: x._lazy_clone().add_(1),
    "thread": lambda x: ThreadPoolExecutor().submit(x.sum).result(),
}


@pytest.mark.parametrize("reader", READERS)
def test_it_reads_correctly(reader):
    expected = READERS[reader](activation())
    with dropped_tensor() as tensor:
        actual = READERS[reader](tensor)
    assert_bit_identical(actual, expected)


@pytest.mark.parametrize("write", [lambda x: x[5:].add_(1), lambda x: x.numpy().put(7, 3)])
def test_a_write_is_kept_and_leaves_what_was_made_from_it_alone(write):
    expected = activation()
    expected_child = activation(expected.requires_grad_())
    write(expected := expected.detach())
    with tight_session(ROOM, disk_budget=0):
        tensor = activation()
        child = activation(tensor.detach().requires_grad_())
        push_out(child)
        write(tensor)
        push_out(activation())
        assert_bit_identical([tensor, child], [expected, expected_child])


def test_a_system_call_can_write_it_to_a_file(tmp_path):
    with dropped_tensor() as tensor:
        (tmp_path / "values").write_bytes(tensor.numpy().data)
    assert (tmp_path / "values").read_bytes() == activation().numpy().tobytes()


def test_closing_the_session_rebuilds_it():
    with dropped_tensor() as tensor:
        assert is_dropped(tensor)
    assert not is_dropped(tensor)
    assert_bit_identical(tensor, activation())


@pytest.mark.parametrize("reader", ["numpy", "const_data_ptr", "tolist", "print"])
def test_a_forked_child_rebuilds_its_own_copy(reader):
    expected = READERS[reader](activation())
    with dropped_tensor() as tensor:
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                os._exit(0 if READERS[reader](tensor) == expected else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert is_dropped(tensor)


def test_native_code_reads_it_with_no_notice():
    with dropped_tensor() as tensor:
        actual = array_at(unannounced_address(tensor), tensor).sum()
    assert actual == activation().numpy().sum()


def test_it_reads_correctly_whatever_the_program_does_to_signals():
    script = """
        import ctypes, faulthandler, signal, threading, numpy, torch
        from support import array_at, is_dropped, unannounced_address
        from test_dropped_access import READERS, activation, push_out, tight_session, ROOM

        READERS["native"] = lambda x: array_at(unannounced_address(x), x).sum()
        libc = ctypes.CDLL(None)

        def block_in_python():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

        def block_in_c():
            libc.sigfillset(signals := ctypes.create_string_buffer(128))
            libc.pthread_sigmask(signal.SIG_BLOCK, signals, None)

        def check(reader, *disturbances):
            expected, found = READERS[reader](activation()), []
            for disturb in disturbances:
                push_out(tensor := activation())
                work = lambda: (disturb(), found.append(READERS[reader](tensor)))
                thread = threading.Thread(target=work)
                thread.start()
                thread.join()
                assert found.pop() == expected

        with tight_session(ROOM, disk_budget=0):
            for reader in ("tolist", "print", "numpy", "const_data_ptr"):
                check(reader, block_in_c, lambda: libc.signal(signal.SIGSEGV, None))
            check("native", block_in_python, faulthandler.enable, faulthandler.disable)
    """
    run_python(script)


@pytest.mark.parametrize("reader", ["tolist", "native"])
def test_a_loader_worker_reads_it(reader):
    def read(batch):
        if reader == "native":
            return float(array_at(unannounced_address(tensor), tensor)[5])
        return tensor[5:6].tolist()[0]

    with dropped_tensor() as tensor:
        (value,) = DataLoader([0], num_workers=1, collate_fn=read, multiprocessing_context="fork")
        assert is_dropped(tensor)
    assert value == activation()[5].item()


def test_replacing_a_kernel_rebuilds_it_and_nothing_is_replayed_meanwhile():
    calls = []

    def fickle_exp(x):
        calls.append(1)
        return x + len(calls)

    expected, source = activation(), pattern().requires_grad_()
    with tight_session(ROOM) as session, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tensor = activation(source)
        stress.push_out(drop=True)
        assert is_dropped(tensor)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("exp", fickle_exp, "CPU")
            assert not is_dropped(tensor)
            dropped, other = session.stats().dropped_bytes, activation(source)
            stress.push_out(drop=True)
            assert other[:9].tolist() == (pattern() + 1).sin()[:9].tolist()
            assert (session.stats().dropped_bytes, len(calls)) == (dropped, 1)
        assert_bit_identical(tensor, expected)
    assert sum("aten::exp has a Python kernel" in str(each.message) for each in caught) == 1


def test_threads_that_train_at_once_rebuild_in_turn():
    together = threading.Barrier(3, timeout=60)  # One thread's activations fit by themselves.

    def work(seed):
        leaf = pattern(1, seed).requires_grad_()
        for _ in range(5):
            x = leaf
            for _ in range(30):
                x = (x * 1.5).sin()
            together.wait()
            x.sum().backward()
        return leaf.grad

    def program():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, range(3)))

    check_recomputed(program, 56 * MiB)


def test_compiled_code_reads_dropped_tensors():
    block = torch.compile(lambda x: (x.sin() * x).tanh())

    def program():
        x = leaf = pattern(1).requires_grad_()
        for _ in range(3):
            x = block(x.cos().exp().sin())
            for _ in range(24):
                x = (x * 1.5).sin()
        x.sum().backward()
        return leaf.grad

    check_recomputed(program)
