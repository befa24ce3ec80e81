"""A dropped tensor that the program can still reach reads and writes correctly, by any route."""

import contextlib
import copy
import ctypes
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    MiB,
    assert_bit_identical,
    check_recomputed,
    is_dropped,
    needs_address_watching,
    pattern,
    tight_session,
)

pytestmark = needs_address_watching

ROOM = 40 * MiB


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


def at(address, tensor):
    return np.ctypeslib.as_array((ctypes.c_float * len(tensor)).from_address(address))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "numpy": lambda x: x.numpy().sum(),
    "dlpack": lambda x: np.from_dlpack(x).sum(),
    "data_ptr": lambda x: at(x.data_ptr(), x).sum(),
    "const_data_ptr": lambda x: at(x.const_data_ptr(), x).sum(),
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


def test_an_input_changed_through_a_kept_address_is_an_error_and_never_a_wrong_number():
    with tight_session(ROOM, disk_budget=0):
        source = pattern().requires_grad_()
        values = at(source.data_ptr(), source)
        push_out(tensor := activation(source))
        values[12345] += 1
        with pytest.raises(RuntimeError, match=r"aten::exp was changed through its address"):
            tensor.sum()
        del tensor
        assert activation(source).isfinite().all()


def test_threads_that_train_at_once_rebuild_in_turn():
    def work(seed):
        leaf = pattern(1, seed).requires_grad_()
        for _ in range(5):
            x = leaf
            for _ in range(30):
                x = (x * 1.5).sin()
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
