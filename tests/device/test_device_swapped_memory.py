"""Tensors of an accelerator that live in host memory."""

import contextlib
import copy
import io
import time
import weakref

import pytest
import rig
import torch
from rig import DEVICE, UNIT, pattern, sim, simulated
from support import assert_bit_identical

import ebbtide


@pytest.fixture
def at_rest():
    rig.reserved_at_rest()
    return torch.accelerator.memory_allocated()


@pytest.fixture(autouse=True, params=["no session", "session"])
def session(request, at_rest):
    if request.param == "no session":
        yield None
        return
    made = ebbtide.Session(rig.reserved_at_rest() + rig.ROOM, host_budget=16 * UNIT)
    with contextlib.closing(made), made:
        yield made


def swapped(values):
    return ebbtide.empty_with_swapped_memory(values.shape, values.dtype).copy_(values)


def test_it_is_a_tensor_of_the_device_that_takes_none_of_it_while_idle():
    before = torch.accelerator.memory_allocated()
    tensors = [swapped(pattern(1, seed)) for seed in range(12)]
    assert torch.accelerator.memory_allocated() == before
    assert (tensors[0].device, type(tensors[0])) == (DEVICE, torch.Tensor)
    assert_bit_identical(rig.on_cpu(tensors), [pattern(1, seed) for seed in range(12)])
    assert torch.accelerator.memory_allocated() == before


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5,), (300, 301)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_shapes_and_types(shape, dtype):
    tensor = ebbtide.empty_with_swapped_memory(shape, dtype, DEVICE.type).fill_(1)
    assert_bit_identical(tensor.cpu(), torch.ones(shape, dtype=dtype))


def test_chains_of_in_place_and_out_of_place_operators():
    def chain(x, y):
        x.mul_(3).add_(y).sin_()
        z = (x * y).cos() + x
        y[::3].copy_(z[::3])
        torch.sub(z, y, out=x)
        torch._foreach_mul_([x, y], 2)
        return rig.on_cpu([x, y, z])

    expected = chain(pattern().to(DEVICE), pattern(seed=1).to(DEVICE))
    assert_bit_identical(chain(swapped(pattern()), swapped(pattern(seed=1))), expected)


def test_printing_copying_and_saving():
    tensor, plain = swapped(pattern()), pattern().to(DEVICE)
    assert str(tensor) == str(plain)
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for result in (torch.load(file), copy.deepcopy(tensor), tensor.clone()):
        assert_bit_identical(result.cpu(), pattern())


def test_it_serves_as_a_parameter_and_as_optimizer_state():
    def train(place):
        weight = torch.nn.Parameter(place(pattern()))
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
        optimizer.state[weight]["momentum_buffer"] = place(pattern(seed=1))
        for _ in range(3):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
        return rig.on_cpu([weight, optimizer.state[weight]["momentum_buffer"]])

    assert_bit_identical(train(swapped), train(lambda values: values.to(DEVICE)))


def test_allocation_and_release_in_a_loop_with_work_still_queued(session):
    before = torch.accelerator.memory_allocated()
    sums, counters = [], []
    for number in range(200):
        tensor = ebbtide.empty_with_swapped_memory([UNIT // 4]).fill_(number)
        sums.append(tensor.add_(1)[-1:].clone())
        reference = weakref.ref(tensor)
        del tensor
        assert reference() is None
        counters.append(sim and sim.counters())
    assert torch.cat(sums).tolist() == list(range(1, 201))
    assert rig.HARDWARE or counters[-1].pinned_mallocs == counters[3].pinned_mallocs
    waits_for_checksums = session is not None and torch.__version__ < "2.13"  # In a first step.
    assert rig.HARDWARE or waits_for_checksums or counters[-1].host_waits == counters[3].host_waits
    del sums
    assert torch.accelerator.memory_allocated() == before
    assert session is None or session.stats().written_bytes == 0


@simulated
def test_releasing_it_does_not_wait_for_the_device_and_its_bytes_return(session):
    tensor = ebbtide.empty_with_swapped_memory([UNIT // 4]).fill_(2)
    result = tensor.sum()
    waits = sim.counters().host_waits
    del tensor
    assert sim.counters().host_waits == waits
    assert result.item() == UNIT // 2
    if session is None:
        time.sleep(1.1)
        result.zero_()
        assert sim.counters().pinned_bytes == 0


def test_it_outlives_a_session_and_enters_the_next(at_rest, session):
    tensor = swapped(pattern())
    if session is not None:
        session.close()
    assert torch.accelerator.memory_allocated() == at_rest
    with rig.tight_session(must_evict=False):
        tensor.add_(1)
    with contextlib.closing(ebbtide.OffloadSession()) as other, other:
        tensor.add_(1)
    assert_bit_identical(tensor.cpu(), pattern() + 1 + 1)
    assert torch.accelerator.memory_allocated() == at_rest


@pytest.mark.parametrize("filled", ["here", "in a roomier session"])
def test_one_that_does_not_fit_is_used_in_place(at_rest, session, filled):
    if session is None:
        pytest.skip("the whole device is its room")
    values, picks = pattern(8).view(-1, 512), torch.arange(0, 60_000, 997)
    session.__exit__(None, None, None)
    if filled == "here":
        table = ebbtide.empty_with_swapped_memory(values.shape)
    else:
        with rig.tight_session(16 * UNIT, must_evict=False):
            table = swapped(values)
    with rig.tight_session(must_evict=False) as tight:
        if filled == "here":
            table.copy_(values)
        table.mul_(2)
        table.index_add_(0, picks.to(DEVICE), torch.ones(len(picks), 512, device=DEVICE))
        address = table.data_ptr()
        assert_bit_identical(table[picks.to(DEVICE)].cpu(), values[picks] * 2 + 1)
        assert tight.stats().swapped_in_bytes == 0
    assert table.data_ptr() == address
    assert_bit_identical(table[1].cpu(), values[1] * 2)
    assert torch.accelerator.memory_allocated() < at_rest + table.nbytes / 8
    session.__enter__()
