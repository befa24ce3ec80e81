"""The emulated CUDA catches what it should, and computes what a real one would."""

import contextlib
import copy
import io

import pytest
import rig
import simulator
import torch
from networks import DeepConvNet, LanguageModel, train
from rig import DEVICE, sim
from support import MiB, assert_bit_identical
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

pytestmark = rig.simulated
GiB = 1 << 30


@contextlib.contextmanager
def any_algorithm():
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True)


def train_small(name, device, **options):
    torch.manual_seed(0)
    if name == "llama":
        model, batch = LanguageModel(2, 32, **options), torch.randint(32, (2, 16))
    else:
        model, batch = DeepConvNet(2, **options), torch.randn(4, 3, 8, 8)
    model.to(device)
    return train(model, batch.to(device), torch.optim.SGD(model.parameters(), 0.1, fused=True), 2)


@pytest.mark.parametrize("name", ["llama", "convolutional"])
def test_it_trains_as_the_cpu_does(name):
    torch.testing.assert_close(
        train_small(name, DEVICE, dropout=0), train_small(name, "cpu", dropout=0)
    )


def test_every_schedule_trains_to_the_same_bits():
    expected = train_small("llama", DEVICE)
    for schedule in simulator.SCHEDULES:
        rig.configure(schedule=schedule, seed=1)
        assert_bit_identical(train_small("llama", DEVICE), expected)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention_agrees_with_the_plain_one_and_repeats_its_dropout(backend):
    def results(backend, dropout=0.0):
        torch.manual_seed(0)
        inputs = [torch.randn(2, 2, 24, 16).half().to(DEVICE).requires_grad_() for _ in range(3)]
        with any_algorithm(), sdpa_kernel(getattr(SDPBackend, backend)):
            out = F.scaled_dot_product_attention(*inputs, is_causal=True, dropout_p=dropout)
            return [out.detach(), inputs[2].detach(), *torch.autograd.grad(out.sum(), inputs)]

    torch.testing.assert_close(results(backend), results("MATH"), atol=0.02, rtol=0.02)
    # The result is linear in the values, so this holds only if both passes drop the same weights.
    out, values, _, _, gradient = (each.float() for each in results(backend, 0.5))
    assert not torch.equal(out, results(backend)[0].float())
    torch.testing.assert_close((values * gradient).sum(), out.sum(), atol=0.1, rtol=0.01)


def test_its_fused_rms_norm_is_close_to_the_cpus_composite():
    def results(device):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).to(device).requires_grad_() for shape in [(5, 3, 8), 8])
        y = F.rms_norm(x, [8], weight)
        y.sin().sum().backward()
        return rig.on_cpu([y, x.grad, weight.grad])

    torch.testing.assert_close(results(DEVICE), results("cpu"))


def test_kernels_compiled_at_run_time_and_python_modes_get_values_too():
    x = torch.linspace(-0.5, 0.5, 5)
    with FlopCounterMode(display=False):
        assert_bit_identical(
            (x.to(DEVICE) * torch.ones(5, device=DEVICE)).erfinv().cpu(), x.erfinv()
        )


def test_random_operators_draw_from_torchs_own_generator():
    def draw():
        ones = torch.ones(256, device=DEVICE)
        return rig.on_cpu([F.dropout(ones), torch.randint(9, [9], device=DEVICE)])

    on_cpu, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    expected = draw()
    assert 96 < expected[0].count_nonzero() < 160
    assert not torch.equal(draw()[0], expected[0])
    torch.cuda.set_rng_state(state)
    assert_bit_identical([draw(), torch.get_rng_state()], [expected, on_cpu])


def test_tensors_convert_resize_select_save_and_copy():
    def results(x):
        masked = x.clone()
        masked[x > 0] = x[x > 0] * 2
        file = io.BytesIO()
        torch.save(x, file)
        return [
            x.t()[::2].to("cpu", torch.float64),
            torch.add(x, 1, out=x.new_empty(0)),
            x.clone().resize_(100)[:24],
            masked,
            x.round().unique(),
            x.sort().indices,
            torch.equal(x, x + 0),
            torch.load(io.BytesIO(file.getvalue())),
            copy.deepcopy(x),
        ]

    host = torch.randn(4, 6)
    assert_bit_identical(rig.on_cpu(results(host.to(DEVICE))), results(host))
    with pytest.raises(RuntimeError, match="same device"):
        host.to(DEVICE) + host


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_is_a_race_and_reads_stale_bytes(waits):
    side = torch.Stream(DEVICE)
    source, tensor = torch.ones(100).pin_memory(), torch.zeros(100, device=DEVICE)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        tensor.copy_(source, non_blocking=True)
    if waits:
        side.record_event().wait()
    assert tensor.sum().item() == (100 if waits else 0)
    assert ["aten::sum" in race for race in sim.races()] == ([] if waits else [True])
    side.synchronize()


@pytest.mark.parametrize("recorded", [True, False])
def test_a_block_freed_under_a_copy_is_a_race_and_is_poisoned(recorded):
    side = torch.Stream(DEVICE)
    target, tensor = torch.zeros(100).pin_memory(), torch.ones(100, device=DEVICE)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        target.copy_(tensor, non_blocking=True)
    if recorded:
        tensor.record_stream(side)
    del tensor
    side.synchronize()
    assert (target == 1).all() if recorded else target.isnan().all()
    assert ["frees" in race for race in sim.races()] == ([] if recorded else [True])


def test_a_copy_to_pinned_memory_lands_only_when_awaited():
    target = torch.zeros(512, dtype=torch.uint8, pin_memory=True)
    target.copy_(torch.ones(512, dtype=torch.uint8, device=DEVICE), non_blocking=True)
    done = torch.accelerator.current_stream().record_event()
    assert (done.query(), target.sum(), sim.counters().host_waits) == (False, 0, 0)
    sim.host_access(target)
    assert len(sim.races()) == 1
    done.synchronize()
    sim.host_access(target)
    assert (done.query(), target.sum(), sim.counters().host_waits) == (True, 512, 1)


def test_a_wild_or_freed_address_is_reported():
    neighbour = torch.ones(100, device=DEVICE)  # keeps the segment
    freed = torch.ones(100, device=DEVICE).data_ptr()
    for address, problem in [(freed, "freed"), (0xEBB7800000000000 - (1 << 64), "unknown")]:
        storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, 400)
        assert (neighbour.new_empty(0).set_(storage) + 1).isnan().all()
        assert any(problem in race for race in sim.races())


def test_injected_faults_give_cudas_errors_and_pass():
    tensor = torch.ones(8 * MiB, device=DEVICE)
    for cause in [lambda: sim.take_memory(sim.profile.total), sim.fail_malloc]:
        rig.configure()
        cause()
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            tensor + 1
    rig.configure(host_memory=sim.counters().pinned_bytes + MiB)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(MiB + 1, dtype=torch.uint8, pin_memory=True)
    sim.fail_copy()
    with pytest.raises(RuntimeError, match="invalid argument"):
        tensor[:4].cpu()
    sim.corrupt("aten::add", nth=2)
    assert [(tensor[0] + 1).item() == 2 for _ in range(3)] == [True, False, True]


def test_a_convolution_with_no_workspace_gives_other_bits():
    images = torch.randn(4, 64, 128, 128, device=DEVICE)
    weight = torch.randn(1, 64, 1, 1, device=DEVICE)
    expected = F.conv2d(images, weight)
    rig.configure(capacity=rig.reserved_at_rest() + 2 * MiB)
    assert not torch.equal(F.conv2d(images, weight).cpu(), expected.cpu())
    assert sim.counters().workspace_failures == 1


@rig.hollow
def test_with_no_bytes_a_stale_missing_or_misplaced_range_changes_the_result():
    def total(*pieces):
        """Of a tensor that gets its halves back from the host, after the second has changed."""
        x = torch.arange(2 * MiB, device=DEVICE).float()
        old = x.to("cpu", non_blocking=True).view(2, -1)
        x[MiB:].mul_(2)
        new = x.to("cpu", non_blocking=True).view(2, -1)
        y = torch.empty_like(x)
        for to, version, part in pieces:
            y.view(2, -1)[to].copy_((old, new)[version][part], non_blocking=True)
        return y.sum().item() == x.sum().item()

    assert total((1, 1, 1), (0, 1, 0))
    assert total((0, 0, 0), (1, 1, 1))
    assert not total((0, 1, 0), (1, 0, 1))
    assert not total((0, 1, 0))
    assert not total((0, 1, 1), (1, 1, 0))


@rig.hollow
def test_with_no_bytes_a_large_product_takes_its_time_and_small_tensors_keep_their_values():
    x = torch.ones(32768, 32768, dtype=torch.bfloat16, device=DEVICE)
    start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    y = x @ x
    end.record()
    assert sim.now() < 1e-3
    end.synchronize()
    assert 600e12 < 2 * 32768**3 / (start.elapsed_time(end) / 1000) < 900e12
    assert x.nbytes + y.nbytes == 4 * GiB <= torch.accelerator.memory_allocated()
    assert torch.arange(5, device=DEVICE).cumsum(0).tolist() == [0, 1, 3, 6, 10]


@rig.hollow
def test_a_small_copy_waits_behind_a_large_one_in_its_direction_only():
    large = torch.empty(GiB, dtype=torch.uint8, device=DEVICE)
    host, small = torch.empty(GiB, dtype=torch.uint8, pin_memory=True), torch.ones(1, device=DEVICE)
    assert sim.now() > GiB / 2e9
    start = sim.now()
    with torch.Stream(DEVICE):
        host.copy_(large, non_blocking=True)
    small.copy_(torch.ones(1))
    assert sim.now() - start < 1e-3
    small.item()
    assert sim.now() - start > GiB / sim.profile.link_bandwidth
    torch.accelerator.synchronize()


@pytest.mark.parametrize("host_time", [False, True])
def test_the_hosts_own_work_moves_the_clock_only_if_asked(host_time):
    rig.configure(host_time=host_time)
    start = sim.now()
    sum(range(1_000_000))
    assert (sim.now() - start > 1e-3) == host_time


def test_two_devices_with_expandable_segments_and_a_race_that_fails_the_process():
    result = rig.run_python(
        """
        import simulator, torch
        sim = simulator.cuda()
        assert torch.cuda.device_count() == 2 and not sim.driver_started()
        torch.cuda.set_device(1)
        x = torch.ones(1 << 20, device=1)
        assert sim.contexts() == [1]
        assert torch.cuda.memory_snapshot()[0]["is_expandable"]
        print(x.to(0).sum().item(), torch.cuda.get_device_properties(0).total_memory >> 30)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved(0) == 0 and sim.races() == []
        x.mul_(2)
        with torch.cuda.Stream():
            x.add_(1)
        """,
        check=False,
        variables={"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
        devices=2,
        profile="pcie4",
    )
    assert result.stdout.split() == ["1048576.0", "23"], result.stderr
    assert result.returncode != 0
    assert "unordered with a write by aten::mul_" in result.stderr


def test_a_script_may_end_before_the_autograd_thread_has_freed_its_task():
    rig.run_python(
        """
        import ctypes, os, pathlib, sys, time, torch
        x = torch.ones(8, device="cuda", requires_grad=True)
        x.sum().backward()
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        for thread in pathlib.Path("/proc/self/task").iterdir():
            if "autograd" in (thread / "comm").read_text():
                os.sched_setaffinity(int(thread.name), core)
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))

        class SlowToFinalize:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        slow = SlowToFinalize()
        sys.setswitchinterval(100)
        x.sin().sum().backward()
        ctypes.PyDLL(None).usleep(300_000)  # With the GIL held.
        """
    )
