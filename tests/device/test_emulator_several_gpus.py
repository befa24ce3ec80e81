"""Stock torch trains on several emulated GPUs, and the emulator catches faults between them."""

import functools
import threading

import pytest
import rig
import simulator
import torch
from rig import DEVICES, sim
from spread_models import WAYS, Size, train_spread
from support import MiB, assert_bit_identical
from torch.cuda import comm, nccl

pytestmark = rig.simulated
SMALL = Size(layers=6, width=32, rows=48)
SGD = functools.partial(torch.optim.SGD, lr=0.1)


def filled(*values, size=100):
    """One tensor on each device, from the first on."""
    return [torch.full([size], float(value), device=index) for index, value in enumerate(values)]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("way", WAYS)
def test_it_trains_as_the_cpu_does(way, count):
    expected = train_spread(way, [torch.device("cpu")], SMALL, SGD)
    torch.testing.assert_close(train_spread(way, DEVICES[:count], SMALL, SGD), expected)
    assert sim.counters().d2d_copies > 0


@pytest.mark.parametrize("way", WAYS)
def test_every_schedule_trains_to_the_same_bits(way):
    size = SMALL._replace(dropout=0.1)
    expected = train_spread(way, DEVICES[:2], size)
    for schedule in simulator.SCHEDULES:
        rig.configure(schedule=schedule, seed=1)
        assert_bit_identical(train_spread(way, DEVICES[:2], size), expected)


def test_each_device_has_an_autograd_thread():
    threads = []
    leaves = [each.requires_grad_() for each in filled(1, 2, 3)]
    for leaf in leaves:
        leaf.register_hook(lambda _: threads.append(threading.get_native_id()))
    sum(leaf.square().to(0) for leaf in leaves).sum().backward()
    assert len({*threads, threading.get_native_id()}) == 4
    assert [leaf.grad[0].item() for leaf in leaves] == [2, 4, 6]


@pytest.mark.parametrize("full", [0, 1])
def test_each_device_runs_out_of_memory_alone(full):
    for cause in [functools.partial(sim.take_memory, sim.profile.total), sim.fail_malloc]:
        rig.configure()
        cause(device=full)
        tensor = torch.empty(64 * MiB, dtype=torch.uint8, device=1 - full)
        with pytest.raises(torch.OutOfMemoryError, match=f"GPU {full} has"):
            tensor.to(full)
    with pytest.raises(ValueError, match="under 3"):
        sim.take_memory(1, device=3)


@pytest.mark.parametrize("waits", [True, False])
def test_an_event_of_one_device_orders_anothers_work(waits):
    host, (source, target) = torch.zeros(100).pin_memory(), filled(1, 0)
    host.copy_(source, non_blocking=True)
    if waits:
        torch.cuda.current_stream(1).wait_event(torch.cuda.current_stream(0).record_event())
    target.copy_(host, non_blocking=True)
    assert target.sum().item() == (100 if waits else 0)
    assert ["a copy to the host" in race for race in sim.races()] == ([] if waits else [True])
    torch.accelerator.synchronize(0)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_block_freed_under_a_copy_to_another_device_is_a_race(recorded):
    source, target = filled(1, 0)
    side = torch.cuda.Stream(0)
    side.wait_stream(torch.cuda.current_stream(0))
    with side:
        target.copy_(source, non_blocking=True)
    if recorded:
        source.record_stream(side)
    del source
    assert (target == 1).all() if recorded else target.isnan().all()
    assert ["between devices" in race for race in sim.races()] == ([] if recorded else [True])


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_between_devices_may_convert_and_have_gaps(non_blocking):
    host = torch.randn(4, 6)
    target = torch.zeros(6, 8, dtype=torch.float64, device=1)
    target[:, ::2].copy_(host.to(0).t(), non_blocking)
    assert_bit_identical(target.cpu()[:, ::2], host.t().double())
    assert not target[:, 1::2].any()


@rig.hollow
def test_a_copy_between_devices_takes_the_links_time_and_carries_tags():
    source = torch.rand(64 * MiB, device=0)
    torch.accelerator.synchronize(0)
    start = sim.now()
    target = source.to(1)
    torch.accelerator.synchronize(1)
    assert sim.now() - start == pytest.approx(source.nbytes / sim.profile.link_bandwidth, rel=0.05)
    assert target.sum().item() == source.sum().item()


def test_a_kernel_that_is_given_another_devices_memory_is_reported():
    here, there = filled(1, 2)
    torch.accelerator.synchronize(1)
    storage = torch._C._construct_storage_from_data_pointer(there.data_ptr(), here.device, 400)
    here.add_(here.new_empty(0).set_(storage)).cpu()
    assert ["on another device" in race for race in sim.races()] == [True]


def test_a_foreach_operator_may_span_devices():
    tensors = filled(1, 2, 3)
    torch._foreach_mul_(tensors, 2)
    assert [norm.item() for norm in torch._foreach_norm(tensors)] == [20, 40, 60]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.half, torch.bfloat16, torch.int32, torch.int64]
)
def test_each_collective_gives_what_the_cpu_computes(dtype):
    rows = torch.randint(-9, 9, (3, 6)).to(dtype)
    total = rows.sum(0).to(dtype)

    def results(collective, size):
        outputs = [torch.empty(size, dtype=dtype, device=device) for device in DEVICES]
        collective(list(map(torch.Tensor.to, rows, DEVICES)), outputs)
        return rig.on_cpu(outputs)

    assert_bit_identical(results(nccl.all_reduce, 6), [total] * 3)
    assert_bit_identical(results(nccl.all_gather, 18), [rows.flatten()] * 3)
    assert_bit_identical(results(nccl.reduce_scatter, 2), list(total.chunk(3)))
    for op, expected in enumerate([total, rows[0] * rows[1] * rows[2], rows.amax(0), rows.amin(0)]):
        inputs = list(map(torch.Tensor.to, rows, DEVICES))
        nccl.reduce(inputs, root=1, op=op)
        assert_bit_identical(rig.on_cpu(inputs), [rows[0], expected, rows[2]])
    assert_bit_identical(rig.on_cpu(comm.broadcast(rows[0].to(0), DEVICES)), [rows[0]] * 3)


@pytest.mark.parametrize("waits", [True, False])
def test_a_copy_that_does_not_wait_for_a_collectives_write_is_a_race_and_stale(waits):
    tensors, host = filled(1, 2), torch.zeros(100).pin_memory()
    side = torch.cuda.Stream(1)
    side.wait_stream(torch.cuda.current_stream(1))
    nccl.broadcast(tensors)
    if waits:
        side.wait_stream(torch.cuda.current_stream(1))
    with side:
        host.copy_(tensors[1], non_blocking=True)
    side.synchronize()
    assert (host == (1 if waits else 2)).all()
    assert ["write by ncclBcast" in race for race in sim.races()] == ([] if waits else [True])
    torch.accelerator.synchronize(1)


@pytest.mark.parametrize("recorded", [True, False])
def test_an_input_freed_under_a_collective_on_other_streams_is_a_race_and_poison(recorded):
    inputs = filled(1, 2)
    streams = [torch.cuda.Stream(index) for index in (0, 1)]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
    nccl.reduce(inputs, streams=streams)
    if recorded:
        inputs[1].record_stream(streams[1])
    del inputs[1]
    streams[0].synchronize()
    assert (inputs[0] == 3).all() if recorded else inputs[0].isnan().all()
    assert ["read by ncclReduce" in race for race in sim.races()] == ([] if recorded else [True])


def test_a_sender_goes_on_without_its_receiver():
    source, target = filled(1, 2)
    nccl.broadcast([source, target])
    received = torch.cuda.current_stream(1).record_event()
    assert source.mul_(5).sum().item() == 500
    assert not received.query()
    assert target.sum().item() == 100


def test_a_collective_that_is_given_a_wild_address_is_reported():
    (total,) = filled(1)
    storage = torch._C._construct_storage_from_data_pointer(0xEBB7 << 40, DEVICES[1], 400)
    nccl.reduce([total, torch.empty(0, device=1).set_(storage)])
    assert total.isnan().all()
    assert ["ncclReduce" in race and "unknown" in race for race in sim.races()] == [True]


@rig.hollow
def test_with_no_bytes_a_collectives_result_depends_on_each_input():
    def total(*values):
        tensors = filled(*values, size=MiB)
        nccl.all_reduce(tensors)
        (same,) = {tensor.sum().item() for tensor in tensors}
        return same

    assert total(1, 2) == total(1, 2)
    assert len({total(1, 2), total(3, 2), total(1, 3)}) == 3
