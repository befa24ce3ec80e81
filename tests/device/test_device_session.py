"""A session on an accelerator, as a whole."""

import contextlib
import gc
import threading

import pytest
import rig
import torch
from networks import mlp, rows, trainer, transformer
from rig import DEVICE, ROOM, UNIT, pattern, tight_session
from support import MiB, assert_bit_identical

import ebbtide
from ebbtide.cli import main


@pytest.mark.parametrize("device", [None, DEVICE, DEVICE.type, str(DEVICE), 0])
def test_the_accelerator_is_the_default_and_has_several_names(device):
    with contextlib.closing(ebbtide.Session(device=device)) as session:
        assert session.device == DEVICE
        assert 0 < session.stats().budget_bytes < torch.accelerator.get_memory_info()[1]


@pytest.mark.parametrize("device", [f"{DEVICE.type}:99", "meta", "nonsense"])
def test_another_device_is_refused_with_the_choices(device):
    with pytest.raises(ValueError, match=f'"cpu", "{DEVICE}"'):
        ebbtide.Session(device=device)


def test_a_percentage_is_of_the_device():
    with contextlib.closing(ebbtide.Session("25%")) as session:
        assert session.stats().budget_bytes == torch.accelerator.get_memory_info()[1] // 4


def test_a_model_built_before_is_evicted_on_entering_and_comes_back_on_closing():
    budget = rig.reserved_at_rest() + ROOM
    tensors = [pattern(seed=seed).to(DEVICE) for seed in range(32)]
    full = torch.accelerator.memory_allocated()
    with ebbtide.Session(budget) as session:
        assert torch.accelerator.memory_reserved() <= budget
    session.close()
    gc.collect()
    assert torch.accelerator.memory_allocated() == full
    assert_bit_identical(rig.on_cpu(tensors), [pattern(seed=seed) for seed in range(32)])


@rig.hollow
def test_entered_once_a_step_with_the_backward_pass_after_the_block():
    def program(session):
        with session:
            model = mlp(24)
        for _ in range(3):
            with session:
                loss = model(rows()).square().mean()
            loss.backward()
        return model[0].weight.grad

    expected = rig.run(lambda: program(contextlib.nullcontext()))
    budget = rig.reserved_at_rest() + ROOM
    with contextlib.closing(ebbtide.Session(budget)) as session:
        assert_bit_identical(rig.run(lambda: program(session)), expected)
        assert torch.accelerator.max_memory_reserved() <= budget
        assert session.stats().swapped_out_bytes > 0


def test_outside_the_block_the_allocator_has_its_own_cap_back():
    module = torch.get_device_module()
    module.set_per_process_memory_fraction(0.75)
    try:
        with contextlib.closing(ebbtide.Session(rig.reserved_at_rest() + ROOM)) as session:
            with session:
                assert module.get_per_process_memory_fraction() < 0.5
            assert torch.ones(ROOM, device=DEVICE).nbytes == 4 * ROOM
            assert module.get_per_process_memory_fraction() == pytest.approx(0.75)
    finally:
        module.set_per_process_memory_fraction(1.0)


def test_every_tier_returns_to_empty():
    allocated = torch.accelerator.memory_allocated()
    with tight_session(host_budget=2 * UNIT) as session:
        trainer(lambda: transformer(2), 2)()
        model = mlp(2)
        gc.disable()
        try:
            for _ in range(20):
                model(rows())
        finally:
            gc.enable()
        del model
        gc.collect()
        torch.accelerator.synchronize()
        assert session.stats().resident_bytes == 0
    gc.collect()
    assert torch.accelerator.memory_allocated() == allocated
    assert rig.HARDWARE or rig.sim.counters().pinned_bytes == 0


@rig.hollow
def test_two_threads_train_at_once():
    def chain(seed, results):
        x = pattern(0.25, seed).to(DEVICE).requires_grad_()
        for _ in range(3):
            y = x
            for _ in range(24):
                y = y.sin()
            y.sum().backward()
        results[seed] = x.grad

    def program():
        results = [None, None]
        threads = [threading.Thread(target=chain, args=(seed, results)) for seed in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert None not in results
        return results

    rig.check_against_stock(program)


def test_forked_workers_load_data_while_transfers_are_in_flight():
    data = torch.utils.data.TensorDataset(torch.stack([rows(128).cpu() for _ in range(3)]))

    def program():
        model = mlp()
        for _ in range(2):
            for (batch,) in torch.utils.data.DataLoader(data, None, num_workers=1):
                model(batch.to(DEVICE)).square().mean().backward()
        return model[0].weight.grad

    assert rig.check_against_stock(program, 4 * UNIT, host_budget=UNIT).written_bytes > 0


def test_a_saved_trace_opens_and_can_be_planned(tmp_path):
    with tight_session(host_budget=4 * UNIT) as session:
        with pytest.raises(RuntimeError, match="no trace"):
            session.save_trace(tmp_path / "trace.json")
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        model(rows()).sum().backward()
        optimizer.step()
        session.save_trace(tmp_path / "trace.json")
    saved = ebbtide.planning.load_trace(tmp_path / "trace.json")
    assert (saved.device, saved.limits.host_bytes) == (str(DEVICE), 4 * UNIT)
    assert sum(operator.name == "aten::addmm" for operator in saved.trace.operators) == 12
    plan = ebbtide.planning.make_plan(saved.trace, saved.limits)
    assert plan.swaps or plan.drops


@rig.hollow
def test_a_trace_tells_what_happened_on_the_device(tmp_path, capsys):
    with tight_session(recompute=False) as session:
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(rows()).sum().backward()
            optimizer.step()
        session.save_trace(path := tmp_path / "trace.json")
        last = session.stats().last_step
    saved = ebbtide.planning.load_trace(path)
    run = saved.run
    sent = [event for event in run.events if event.activity == "swap_out"]
    assert sum(event.size for event in sent) == last.swapped_out_bytes > 0
    assert all(event.asked <= event.start <= event.end <= run.seconds for event in sent)
    assert all(each.allocated_bytes <= each.reserved_bytes for each in run.operators)
    modules = {
        phase: {run.sites[each.site].module for each in run.operators if each.phase == phase}
        for phase in ("forward", "backward")
    }
    assert "Sequential.0" in modules["forward"] & modules["backward"]
    assert main(["plan", str(path), "--host-budget", "1GiB"]) == 0
    assert "smallest workable budget" in capsys.readouterr().out


@rig.hollow
def test_an_offload_session_caps_only_its_own_tensors():
    def program(session):
        model, batch = mlp(24), rows()
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        for _ in range(3):
            with session:
                model.zero_grad()
                model(batch).square().mean().backward()
        growth.append(torch.accelerator.max_memory_allocated() - before)
        return model[0].weight.grad

    growth = []
    expected = rig.run(lambda: program(contextlib.nullcontext()))
    config = ebbtide.OffloadConfig(max_resident_activation_mb=3 * UNIT // MiB)
    with contextlib.closing(ebbtide.OffloadSession(config)) as session:
        assert_bit_identical(rig.run(lambda: program(session)), expected)
        stats = session.stats()
    assert growth[1] < 4 * UNIT < growth[0] / 3
    assert stats.peak_bytes <= stats.budget_bytes == 3 * UNIT
    assert stats.unmanaged_bytes["made outside the session"] >= 6 * UNIT


SCRIPT = """
import torch
device = torch.accelerator.current_accelerator()
x = torch.full([1 << 20], 0.5, device=device, requires_grad=True)
y = x
for _ in range(48):
    y = y.sin()
y.sum().backward()
print(x.grad.cpu().sum().item(), torch.accelerator.max_memory_reserved() <= 96 << 20)
"""


def test_the_command_runs_an_unchanged_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = ["--budget", "96MiB", "--host-budget", "32MiB", "--no-recompute"]
    stock, ours = (
        rig.run_command(*command, tmp_path / "train.py")
        for command in ([], ["-m", "ebbtide", "run", *options])
    )
    assert ours.stdout == stock.stdout.replace("False", "True") != stock.stdout
    assert f"{DEVICE} holds" in ours.stderr
