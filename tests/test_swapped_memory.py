"""Tensors of the CPU that live on disk."""

import collections
import contextlib
import copy
import io
import os
import weakref
from pathlib import Path

import pytest
import torch
from support import MiB, assert_bit_identical, is_swapped, pattern, status_bytes, tight_session

import ebbtide


@pytest.fixture(autouse=True, params=["no session", "session"])
def _in_a_session_or_not(request):
    inside = request.param == "session"
    with tight_session(64 * MiB, must_evict=False) if inside else contextlib.nullcontext():
        yield


def swapped(values):
    return ebbtide.empty_with_swapped_memory(values.shape, values.dtype, "cpu").copy_(values)


def disk_bytes():
    """In each of this process's unnamed files."""
    sizes = collections.Counter()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).endswith("(deleted)"):
                sizes[link] = link.stat().st_blocks * 512
    return sizes


def test_it_takes_no_memory_while_idle():
    values = pattern(8)
    before = status_bytes("VmRSS")
    tensors = [swapped(values).add_(number) for number in range(32)]
    assert status_bytes("VmRSS") - before < 16 * MiB
    for number, tensor in enumerate(tensors):
        assert is_swapped(tensor)
        assert torch.equal(tensor, values + number)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), 5, (300, 301)])
def test_shapes(shape):
    tensor = ebbtide.empty_with_swapped_memory(shape, torch.int16, "cpu").fill_(1)
    assert_bit_identical(tensor, torch.ones(shape, dtype=torch.int16))


def test_a_negative_size_is_refused():
    with pytest.raises(RuntimeError, match="negative"):
        ebbtide.empty_with_swapped_memory([-1])


def test_chains_of_in_place_and_out_of_place_operators():
    def chain(x, y):
        x.mul_(3).add_(y).sin_()
        z = (x * y).cos() + x
        y[::3].copy_(z[::3])
        torch.sub(z, y, out=x)
        return x, y, z

    expected = chain(pattern(1), pattern(1, 1))
    assert_bit_identical(chain(swapped(pattern(1)), swapped(pattern(1, 1))), expected)


def test_printing_copying_saving_and_numpy():
    tensor = swapped(pattern(1))
    assert str(tensor) == str(pattern(1))
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for result in (torch.load(file), copy.deepcopy(tensor), torch.tensor(tensor.numpy())):
        assert_bit_identical(result, pattern(1))


def test_it_trains_as_a_parameter():
    def train(values):
        weight = torch.nn.Parameter(values)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(3):
            weight.sin().sum().backward()
            optimizer.step()
        return weight

    trained = train(swapped(pattern(1)))
    assert_bit_identical(trained, train(pattern(1)))
    assert is_swapped(trained)


@pytest.mark.parametrize("neighbours", [0, 2])
def test_in_a_loop_its_weak_reference_dies_and_its_bytes_return(neighbours):
    others = [swapped(pattern(1, number)) for number in range(neighbours)]
    for number in range(100):
        tensor = ebbtide.empty_with_swapped_memory([MiB], device="cpu").fill_(number)
        assert tensor[-1] == number
        before = disk_bytes()
        reference = weakref.ref(tensor)
        del tensor
        assert reference() is None
        # Only files that shrank count, since the session may be writing to its own.
        assert (before - disk_bytes()).total() >= 4 * MiB
    for number, other in enumerate(others):
        assert_bit_identical(other, pattern(1, number))
