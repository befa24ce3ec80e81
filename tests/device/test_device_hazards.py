"""How tools of this kind are known to fail: host memory, races and optimizers."""

import itertools
import random
import warnings

import pytest
import rig
import torch
from networks import WIDTH, mlp, rows
from rig import DEVICE, UNIT, check_against_stock, pattern, sim, simulated, squeeze, tight_session
from support import MiB, assert_bit_identical

import ebbtide


@rig.hollow
def test_host_memory_levels_off_over_200_steps_of_random_lengths():
    cap, held = 64 * UNIT, []
    lengths = random.Random(0)
    with tight_session(host_budget=cap, recompute=False) as session:
        for _ in range(200):
            size = (UNIT // 32 << lengths.randrange(3)) + lengths.randrange(1, 200)
            x = torch.rand(size, device=DEVICE, requires_grad=True)
            y = x
            for _ in range(24):
                y = y.sin()
            y.sum().backward()
            session.step()
            held.append(session.stats().host_bytes)
    assert 0 < held[-1] == held[50] <= cap // 2
    assert session.stats().written_bytes == 0


@simulated
def test_if_pinning_fails_it_falls_back_and_warns_once():
    def program():
        return train(mlp(6), torch.optim.AdamW, steps=2, batch=64)

    sim.empty_pinned_cache()
    sim.fail_pinning_after(MiB)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stats = check_against_stock(program, 4 * UNIT)
    assert ["pinned host tier" in str(each.message) for each in caught] == [True]
    assert stats.host_written_bytes > MiB


@rig.hollow
def test_with_a_roomy_budget_no_byte_moves():
    with tight_session(200 * UNIT, must_evict=False) as session:
        train(mlp(), torch.optim.AdamW, steps=3)
    stats = session.stats()
    assert (stats.swapped_out_bytes, stats.dropped_bytes, stats.compacted_bytes) == (0, 0, 0)
    assert stats.copies == 0


@rig.hollow
def test_a_load_is_requested_while_its_outbound_copy_is_unfinished():
    def out_and_straight_back(trace, _):
        swaps = []
        for index in range(len(trace.storages)):
            uses = [
                at
                for at, operator in enumerate(trace.operators)
                if index in (*operator.reads, *operator.writes, *operator.creates)
            ]
            swaps += [
                ebbtide.planning.Swap(storage=index, out_at=at + 1, in_at=at + 1)
                for at, later in itertools.pairwise(uses)
                if later > at + 1
            ]
        return ebbtide.planning.Plan(swaps=swaps)

    rig.configure(link_bandwidth=1e8)
    check_against_stock(lambda: train(mlp(), torch.optim.AdamW), planner=out_and_straight_back)


@rig.hollow
def test_a_backward_returns_a_view_of_its_saved_tensor():
    class Saved(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.cos())
            return x * 2

        @staticmethod
        def backward(context, _):
            return context.saved_tensors[0].t()

    def program():
        x = rows().requires_grad_()
        y = x
        for _ in range(24):
            y = Saved.apply(y.sin())
        y.sum().backward()
        squeeze()
        return x.grad

    check_against_stock(program)


@rig.hollow
@pytest.mark.parametrize("seed", range(4))
def test_the_current_stream_changes_in_mid_forward(seed):
    side = torch.Stream(DEVICE)
    with side:
        rig.warm_up()

    def program():
        model, main = mlp(), torch.accelerator.current_stream()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            first = model[:18](rows())
            side.wait_stream(main)
            with side:
                second = model[18:](first)
            main.wait_stream(side)
            second.square().mean().backward()
            optimizer.step()
            torch.accelerator.synchronize()
        return model.state_dict()

    rig.configure(schedule="random" if seed else "latest", seed=seed)
    check_against_stock(program, 8 * UNIT)


@rig.hollow
@simulated
def test_on_a_link_100_times_slower_bytes_in_flight_count_against_the_budget():
    rig.configure(schedule="timed", link_bandwidth=5e8)
    stats = check_against_stock(lambda: train(mlp(), torch.optim.AdamW, steps=4), recompute=False)
    assert stats.last_step.stall_seconds > 0.05


def test_a_tensor_is_changed_in_place_between_two_evictions():
    def program():
        tensors = [pattern(seed=seed).to(DEVICE) for seed in range(3)]
        for change in (
            lambda: [each.mul_(3) for each in tensors],
            lambda: [torch.sin(each, out=each) for each in tensors],
            lambda: torch._foreach_add_(tensors, 1),
            lambda: [each[5:9].zero_() for each in tensors],
        ):
            squeeze()
            change()
        squeeze()
        return tensors

    check_against_stock(program)


def train(model, make_optimizer, steps=3, passes=None, batch=WIDTH):
    optimizer = make_optimizer(model.parameters())
    for count in passes or [1] * steps:
        optimizer.zero_grad()
        for _ in range(count):
            model(rows(batch)).square().mean().backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()["state"]


@rig.hollow
@pytest.mark.parametrize("variant", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_groups_a_frozen_weight_a_scheduler_clipping_and_a_skipped_step(kind, variant):
    def program():
        model = mlp()
        model[3].requires_grad_(False)
        groups = [
            {"params": model[:18].parameters()},
            {"params": model[18:].parameters(), "lr": 1e-2},
        ]
        momentum = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        optimizer = kind(groups, lr=1e-3, **momentum, **variant)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        scaler = torch.amp.GradScaler(DEVICE.type)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(rows()).square().mean()).backward()
            model[0].bias.grad.mul_(float("inf") if step == 2 else 1)
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        assert scaler.get_scale() == 32768
        return model.state_dict(), optimizer.state_dict()["state"]

    check_against_stock(program, 4 * UNIT)


@rig.hollow
def test_steps_of_one_four_and_two_backward_passes():
    check_against_stock(lambda: train(mlp(), torch.optim.AdamW, passes=[1, 4, 2, 4, 1, 2]))


RESUME = """
    import sys
    sys.modules["ebbtide"] = None
    import torch
    saved = torch.load({path!r}, weights_only=False)
    model, optimizer = saved["model"], saved["optimizer"]
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    torch.get_device_module().set_rng_state(saved["random"])
    optimizer.zero_grad()
    model(saved["batch"]).square().mean().backward()
    optimizer.step()
    torch.save(model.cpu().state_dict(), {path!r})
"""


def test_a_checkpoint_saved_with_transfers_in_flight_resumes_without_ebbtide(tmp_path):
    path = str(tmp_path / "saved.pt")

    def program(steps):
        model, batch = mlp(8), rows(64)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        state = torch.get_device_module().get_rng_state()
        torch.save({"model": model, "optimizer": optimizer, "batch": batch, "random": state}, path)
        return model.state_dict()

    expected, _ = rig.run(lambda: program(4))
    with tight_session():
        rig.run(lambda: program(3))
    rig.run_python(RESUME.format(path=path))
    assert_bit_identical(dict(torch.load(path)), expected)
