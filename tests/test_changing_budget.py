"""``session.budget``, ``budget="min"`` and ``min_size``, on the CPU."""

import contextlib

import models
import pytest
import torch
from support import (
    MiB,
    assert_bit_identical,
    budget_with_room,
    check_against_stock,
    evicted_bytes,
    is_swapped,
    pattern,
    reset_kernel_peak,
    squeeze,
    status_bytes,
    tight_session,
)

import ebbtide


def train(steps=2, rows=2048):
    torch.manual_seed(0)
    model, batch = models.mlp(256, 1024, 6), torch.randn(rows, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()]


def test_a_lower_budget_frees_memory_at_once_and_a_higher_one_ends_the_moving():
    expected = train()
    tight, roomy = budget_with_room(48 * MiB), budget_with_room(1024 * MiB)
    with contextlib.closing(ebbtide.Session(roomy, device="cpu")) as session, session:
        held = [pattern(8, seed) for seed in range(16)]
        session.budget = f"{tight}B"
        assert status_bytes("VmRSS") <= session.budget == tight
        reset_kernel_peak()
        assert_bit_identical(train(), expected)
        assert status_bytes("VmHWM") <= tight
        assert evicted_bytes(session.stats().last_step) > 0
        session.budget = roomy
        before = evicted_bytes(session.stats())
        assert_bit_identical(train(), expected)
        assert evicted_bytes(session.stats()) == before
        assert_bit_identical(held, [pattern(8, seed) for seed in range(16)])
        assert session.stats().over_budget_bytes == 0


def test_a_budget_that_cannot_be_met_changes_nothing():
    with tight_session() as session:
        budget = session.budget
        for wrong, error in [("8MiB", ebbtide.BudgetError), ("lots", ValueError), (1.5, TypeError)]:
            with pytest.raises(error):
                session.budget = wrong
            assert session.budget == budget
        train(steps=1)
    with pytest.raises(RuntimeError, match="closed"):
        session.budget = budget


def test_an_offload_sessions_budget_is_its_cap_on_its_own_tensors():
    with contextlib.closing(ebbtide.OffloadSession(ebbtide.OffloadConfig(64))) as session, session:
        held = [pattern(4, seed) for seed in range(8)]
        session.budget = "8MiB"
        assert sum(map(is_swapped, held)) >= 6


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.long), {"disk_budget": 0}],
    ids=["disk", "no disk"],
)
def test_min_finds_a_budget_that_works_and_is_near_the_least(options):
    expected = train(rows=8192)
    fixed = budget_with_room(0)
    with contextlib.closing(ebbtide.Session(" Min ", device="cpu", **options)) as session, session:
        reset_kernel_peak()
        assert_bit_identical(train(rows=8192), expected)
        found = session.budget
        assert status_bytes("VmHWM") <= found
        assert session.stats().over_budget_bytes == 0
    assert found < fixed + 300 * MiB  # Stock takes 700.
    too_small = ebbtide.Session(int(found / 1.1), device="cpu", **options)
    with pytest.raises(ebbtide.BudgetError), contextlib.closing(too_small), too_small:
        train(rows=8192)
    with contextlib.closing(ebbtide.Session(found, device="cpu", **options)) as again, again:
        train(steps=1, rows=8192)


def test_min_refuses_what_the_automatic_budget_would():
    session = ebbtide.Session("min", device="cpu", disk_budget=0)
    with contextlib.closing(session), session, pytest.raises(ebbtide.BudgetError):
        torch.ones(1 << 40)


def test_storages_under_min_size_stay_in_place_and_are_reported():
    with tight_session(min_size="2MiB") as session:
        small, large = pattern(1), pattern(4)
        squeeze()
        assert (is_swapped(small), is_swapped(large)) == (False, True)
        assert session.stats().unmanaged_bytes["under min_size"] >= MiB
    with tight_session():
        squeeze()
        assert is_swapped(small)
    assert check_against_stock(train, 96 * MiB, min_size="3MiB").steps == 2
    with pytest.raises(ValueError, match="below the least"):
        ebbtide.Session(min_size="4KiB")


def test_the_rest_of_the_process_is_broken_down():
    with tight_session(200 * MiB, must_evict=False) as session:
        pattern(1)
        before = session.stats().overhead_bytes
        small = [torch.ones(8192) for _ in range(2048)]
        stats = session.stats()
    rest = stats.unmanaged_bytes["code, other objects and small tensors"]
    assert sum(stats.overhead_bytes.values()) == rest
    later = "later objects and small tensors"
    assert stats.overhead_bytes[later] - before[later] >= 0.9 * len(small) * small[0].nbytes
    assert "libraries' code" in str(stats)
