"""ebbtide on a PrivateUse1 back end, as Ascend's and other vendors' are.

The back end stays installed for good, so these need a process of their own.
"""

import contextlib
import gc

import pytest
import simulator
import torch
from support import MiB, assert_bit_identical, evicted_bytes
from torch import nn

import ebbtide

sim = simulator.install_private_use()
torch.set_num_threads(1)
BUDGET = 4 * MiB


@pytest.fixture(autouse=True)
def _free_of_races():
    sim.configure()
    yield
    assert sim.races() == []


def train(wrap=lambda block: block, **options):
    """Stock takes more than three times the budget."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Dropout(0.1)) for _ in range(20)]
    model = nn.Sequential(*map(wrap, blocks)).to("sim")
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(512, 128, device="sim")).square().mean().backward()
        optimizer.step()
    return [weight.detach().cpu() for weight in model.parameters()], torch.sim.get_rng_state()


def stock(**options):
    expected = train(**options)
    assert torch.accelerator.max_memory_allocated() > 3 * BUDGET
    gc.collect()
    return expected


def check(expected, program, budget=BUDGET, **options):
    with contextlib.closing(ebbtide.Session(budget, **options)) as session, session:
        assert session.device == torch.device("sim", 0)
        assert_bit_identical(program(), expected)
        assert torch.accelerator.max_memory_reserved() <= budget
    assert evicted_bytes(session.stats()) > 0
    return session.stats()


@pytest.mark.parametrize(
    ("schedule", "variant"), [("latest", "foreach"), ("random", "fused"), ("timed", "fused")]
)
def test_training_keeps_its_bits_and_its_budget(schedule, variant):
    expected = stock(**{variant: True})
    sim.configure(schedule=schedule)
    check(expected, lambda: train(**{variant: True}))


def test_what_the_host_has_no_room_for_goes_to_disk():
    expected = stock()
    sim.configure(schedule="random")
    assert check(expected, train, host_budget=2 * MiB).written_bytes > 0


def test_dropout_is_recomputed_with_the_back_ends_generator():
    expected = stock()
    sim.configure()
    stats = check(expected, train, 12 * MiB, host_budget=MiB, disk_budget=0)
    assert stats.recomputed_bytes > 0


def test_another_process_takes_memory_that_the_budget_counted_on():
    def program():
        sim.take_memory(2 * BUDGET)
        return train()

    expected = stock()
    sim.configure(capacity=3 * BUDGET)
    assert check(expected, program, 3 * BUDGET).rescues > 0


def test_an_allocator_with_no_cap_gets_a_warning_and_its_best_effort(monkeypatch):
    expected = stock()
    sim.configure()
    monkeypatch.delattr(torch.sim, "set_per_process_memory_fraction")
    with (
        pytest.warns(RuntimeWarning, match="best effort"),
        contextlib.closing(ebbtide.Session(BUDGET)) as session,
        session,
    ):
        assert_bit_identical(train(), expected)
    assert torch.accelerator.max_memory_allocated() <= BUDGET
    assert session.stats().peak_bytes == torch.accelerator.max_memory_reserved()


@pytest.mark.parametrize("wrap", [ebbtide.swap_wrapper, ebbtide.checkpoint_wrapper])
def test_the_manual_controls_keep_the_bits_and_free_memory(wrap):
    expected, peak = stock(), torch.accelerator.max_memory_allocated()
    sim.configure()
    assert_bit_identical(train(wrap), expected)
    assert torch.accelerator.max_memory_allocated() < 0.75 * peak


def test_a_tensor_in_swapped_memory_takes_none_of_the_device():
    values, before = torch.rand(MiB), torch.accelerator.memory_allocated()
    tensor = ebbtide.empty_with_swapped_memory(values.shape).copy_(values).mul_(2)
    assert (tensor.device.type, torch.accelerator.memory_allocated()) == ("sim", before)
    assert_bit_identical(tensor.cpu(), values * 2)
