"""The checks of tests/test_simulator.py, which runs them all in one process of their own."""

import contextlib
import copy
import io
import json
import traceback
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import simulator
from simulator.workloads import ConvNet, Llama, train

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def run_all():
    """Prints each check's traceback, or null, as JSON."""
    sim = simulator.install()
    torch.set_num_threads(1)
    failures = dict.fromkeys(CHECKS)
    for name, function in CHECKS.items():
        sim.configure(scale=16)
        torch.manual_seed(0)
        try:
            function(sim)
            races = sim.races()
            assert not races, races
        except BaseException:
            failures[name] = traceback.format_exc()
            sim.races()
    print(json.dumps(failures))


def same_bits(actual, expected):
    def bits(tensor):
        return tensor.detach().cpu().flatten().clone().view(torch.uint8)

    return all(torch.equal(bits(a), bits(e)) for a, e in zip(actual, expected, strict=True))


def train_llama(device="sim", dropout=0.1, checkpointed=False, **options):
    torch.manual_seed(0)
    model = Llama(dropout=dropout).to(device)
    model.checkpointed = checkpointed
    tokens = torch.randint(64, (2, 16)).pin_memory().to(device, non_blocking=True)
    return train(model, tokens, torch.optim.AdamW(model.parameters(), **options))


def train_conv_net(device="sim", **options):
    torch.manual_seed(0)
    model = ConvNet().to(device)
    images = torch.randn(4, 3, 16, 16).to(device)
    return train(model, images, torch.optim.SGD(model.parameters(), 0.1, 0.9, **options))


@check
def it_is_the_accelerator(sim):
    assert torch.accelerator.current_accelerator().type == "sim"
    tensor = torch.empty(1000, dtype=torch.uint8, device="sim")
    assert torch.accelerator.memory_allocated() == 1024
    assert torch.accelerator.get_memory_info() == (GiB - 128 * KiB, GiB)
    del tensor
    torch.accelerator.empty_cache()
    assert torch.accelerator.max_memory_reserved() == 128 * KiB
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_reserved() == 0
    sim.set_capturing(True)
    assert torch.sim.is_current_stream_capturing()
    assert torch.__version__ < "2.12" or torch.accelerator.current_stream().is_capturing()


@check
def every_schedule_trains_to_the_same_bits(sim):
    def program():
        return [*train_llama(foreach=True), *train_llama(fused=True), *train_conv_net(fused=True)]

    expected = program()
    assert all(tensor.isfinite().all() for tensor in expected)
    for schedule in simulator.SCHEDULES:
        sim.configure(schedule=schedule, seed=1, scale=16)
        assert same_bits(program(), expected)


@check
def it_computes_what_the_cpu_does(sim):
    for options in [{"foreach": True}, {"fused": True}]:
        assert same_bits(train_conv_net(**options), train_conv_net("cpu", **options))
        # The CPU has no fused kernel for RMS normalisation, and so rounds differently.
        with mock.patch.object(torch.nn, "RMSNorm", torch.nn.LayerNorm):
            assert same_bits(train_llama("sim", 0, **options), train_llama("cpu", 0, **options))


@check
def its_fused_rms_norm_is_close_to_the_cpus_composite(sim):
    def results(device):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).to(device).requires_grad_() for shape in [(5, 3, 8), 8])
        y = F.rms_norm(x, [8], weight)
        y.sin().sum().backward()
        return [each.detach().cpu() for each in (y, x.grad, weight.grad)]

    torch.testing.assert_close(results("sim"), results("cpu"))


@check
def checkpointing_and_saving_on_the_cpu_change_no_bit(sim):
    expected = train_llama()
    assert same_bits(train_llama(checkpointed=True), expected)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim"):
        assert same_bits(train_llama(), expected)


@check
def a_missing_wait_is_a_race_and_reads_stale_bytes(sim):
    side = torch.Stream()
    for waits in [True, False]:
        source = torch.ones(100).pin_memory()
        tensor = torch.zeros(100, device="sim")
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            tensor.copy_(source, non_blocking=True)
        if waits:
            side.record_event().wait()
        assert tensor.sum().item() == (100 if waits else 0)
        assert ["aten::sum" in race for race in sim.races()] == ([] if waits else [True])
        side.synchronize()


@check
def a_block_freed_under_a_copy_is_a_race_and_is_poisoned(sim):
    side = torch.Stream()
    for recorded in [True, False]:
        target = torch.zeros(100).pin_memory()
        tensor = torch.ones(100, device="sim")
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            target.copy_(tensor, non_blocking=True)
        if recorded:
            tensor.record_stream(side)
        del tensor
        side.synchronize()
        assert (target == 1).all() if recorded else target.isnan().all()
        assert ["frees" in race for race in sim.races()] == ([] if recorded else [True])


@check
def a_copy_into_part_of_a_slab_lands_only_when_awaited(sim):
    slab = torch.zeros(4096, dtype=torch.uint8, pin_memory=True)
    part = torch.frombuffer(slab.numpy()[512:1024], dtype=torch.uint8)
    assert part.is_pinned()
    part.copy_(torch.ones(512, dtype=torch.uint8, device="sim"), non_blocking=True)
    done = torch.accelerator.current_stream().record_event()
    assert (done.query(), slab.sum(), sim.counters().host_waits) == (False, 0, 0)
    sim.host_access(part)
    assert len(sim.races()) == 1
    done.synchronize()
    sim.host_access(part)
    assert (done.query(), slab.sum(), sim.counters().host_waits) == (True, 512, 1)


@check
def a_wild_or_freed_address_is_reported(sim):
    freed = torch.ones(100, device="sim").data_ptr()
    for address, problem in [(freed, "freed"), (0xEBB7800000000000 - (1 << 64), "unknown")]:
        storage = torch._C._construct_storage_from_data_pointer(address, sim.device, 400)
        assert (torch.empty(0, device="sim").set_(storage) + 1).isnan().all()
        assert any(problem in race for race in sim.races())


@check
def memory_runs_out(sim):
    sim.configure(capacity=8 * MiB, scale=16)
    tensor = torch.ones(MiB, device="sim")
    causes = [
        lambda: torch.sim.set_per_process_memory_fraction(0.75, 0),
        lambda: sim.take_memory(MiB),
        sim.fail_allocation,
    ]
    for cause in causes:
        cause()
        with pytest.raises(torch.OutOfMemoryError):
            tensor + 1
        assert torch.accelerator.memory_stats()["num_ooms"] == 1
        sim.configure(capacity=8 * MiB, scale=16)
    assert (tensor + 1)[0].item() == 2
    sim.fail_pinning_after(MiB)
    with pytest.raises(RuntimeError, match="Could not pin 2097152"):
        torch.empty(MiB + 1, dtype=torch.uint8, pin_memory=True)


@check
def a_convolution_with_no_workspace_gives_other_bits(sim):
    images, weight = torch.randn(2, 3, 8, 8, device="sim"), torch.randn(4, 3, 3, 3, device="sim")
    expected = F.conv2d(images, weight)
    sim.fail_allocation(2)
    assert not same_bits([F.conv2d(images, weight)], [expected])
    assert sim.counters().workspace_failures == 1


@check
def random_operators_draw_from_the_device(sim):
    def draw():
        return [F.dropout(torch.randn(64, device="sim")), torch.randint(9, [9], device="sim")]

    on_cpu, state = torch.get_rng_state(), torch.sim.get_rng_state()
    expected = draw()
    assert not same_bits(draw(), expected)
    torch.sim.set_rng_state(state)
    assert same_bits(draw(), expected)
    assert torch.equal(torch.get_rng_state(), on_cpu)
    generator = torch.Generator("sim").set_state(state)
    twins = [torch.rand(9, device="sim", generator=g) for g in [generator.clone_state(), generator]]
    assert same_bits(twins[:1], twins[1:])


@check
def fused_operators_are_single_kernels(sim):
    def kernels(function, *arguments):
        before = sim.counters().kernels
        function(*arguments)
        return sim.counters().kernels - before

    ones = [torch.ones(n, dtype=torch.uint8, device="sim") for n in (1, 2, 3)]
    targets = torch.zeros(6, dtype=torch.uint8, device="sim")
    assert kernels(torch._foreach_copy_, targets.split([1, 2, 3]), ones) == 1
    assert targets.tolist() == [1] * 6
    q = torch.randn(1, 2, 16, 8, device="sim")
    assert kernels(F.scaled_dot_product_attention, q, q, q) == 1
    assert kernels(F.dropout, q) == 1


@check
def tensors_convert_resize_print_save_and_copy(sim):
    host = torch.randn(4, 6)
    tensor = host.to("sim")
    assert "device='sim:0'" in str(tensor)
    assert same_bits([tensor.t()[::2].to("cpu", torch.float64)], [host.t()[::2].double()])
    assert same_bits([tensor.clone()[:, ::2].copy_(host[0, :3])], [host[0, :3].repeat(4, 1)])
    assert same_bits([torch.add(tensor, 1, out=tensor.new_empty(0))], [host + 1])
    assert same_bits([tensor.clone().resize_(100)[:24], tensor[tensor > 0]], [host, host[host > 0]])
    torch.save(tensor, file := io.BytesIO())
    copies = [torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(tensor)]
    assert same_bits(copies, [host, host])
    assert {each.device for each in copies} == {sim.device}
    with pytest.raises(RuntimeError, match="same device"):
        tensor + host


@check
def autocast_follows_cudas_lists(sim):
    x = torch.randn(8, 8, device="sim")
    with torch.autocast("sim", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
        assert (x @ x).softmax(0).dtype == F.layer_norm(x @ x, [8]).dtype == torch.float32
        assert all(tensor.isfinite().all() for tensor in [*train_llama(), *train_conv_net()])


@check
def events_measure_the_virtual_clock(sim):
    sim.configure(flops=2**20, kernel_latency=0, launch_cost=0)
    x = torch.ones(64, 64, device="sim")
    start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    x @ x
    end.record()
    assert sim.now() == 0
    end.synchronize()
    assert round(start.elapsed_time(end)) == round(1000 * sim.now()) == 500


@check
def a_hollow_device_times_a_step_far_larger_than_ram(sim):
    def step(checkpointed=False, context=contextlib.nullcontext):
        model.checkpointed = checkpointed
        torch.accelerator.reset_peak_memory_stats()
        start = sim.now()
        with context():
            model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.accelerator.synchronize()
        return sim.now() - start, torch.accelerator.max_memory_allocated()

    sim.configure(capacity=80 * GiB, hollow=True, speeds=simulator.h100())
    with torch.device("sim"):
        model = Llama(layers=4, width=4096, heads=32, hidden=11008, words=32000).bfloat16()
        tokens = torch.randint(32000, (8, 4096))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    step()
    seconds, peak = step()
    weights = sum(p.numel() for p in model.layers.parameters())
    assert 1 < seconds / (6 * weights * tokens.numel() / simulator.h100().flops) < 3
    assert peak > 20 * GiB
    offload = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim")
    for slower, smaller in [step(checkpointed=True), step(context=lambda: offload)]:
        assert slower > seconds and smaller < peak
    assert sim.counters().peak_pinned_bytes > 10 * GiB
