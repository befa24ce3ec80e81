"""``session.budget``, ``budget="min"``, generation, and the free memory that a program sees."""

import contextlib
import itertools

import loops
import pytest
import rig
import torch
from rig import DEVICE, UNIT, hollow, reserved_at_rest, simulated, tight_session
from support import MiB, assert_bit_identical, evicted_bytes
from torch import nn

import ebbtide


def train(rows=(4096, 4096, 4096)):
    torch.manual_seed(0)
    layers = [each for _ in range(8) for each in (nn.Linear(2048, 2048, device=DEVICE), nn.GELU())]
    model = nn.Sequential(*layers)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for count in rows:
        losses.append(model(torch.ones(count, 2048, device=DEVICE)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def convolve():
    torch.manual_seed(0)
    layers = [
        (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True)) for _ in range(4)
    ]
    model = nn.Sequential(*itertools.chain(*layers)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        (loss := model(torch.ones(64, 16, 128, 128, device=DEVICE)).square().mean()).backward()
        optimizer.step()
    return loss.item()


def under(budget, program):
    rig.warm_up()
    reserved_at_rest()
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        result = program()
        assert torch.accelerator.max_memory_reserved() <= session.budget
        assert session.stats().over_budget_bytes == 0
    return result, session.budget


@hollow
def test_a_lower_budget_frees_the_device_at_once_and_a_higher_one_lifts_the_cap():
    expected = train()
    tight = reserved_at_rest() + 12 * UNIT
    with contextlib.closing(ebbtide.Session(tight + 32 * UNIT)) as session, session:
        held = [torch.ones(UNIT // 4, device=DEVICE) for _ in range(16)]
        train()
        session.budget = tight
        assert torch.accelerator.memory_reserved() <= tight
        torch.accelerator.reset_peak_memory_stats()
        assert train() == expected
        with pytest.raises(ebbtide.BudgetError):
            session.budget = "1MiB"
        assert torch.accelerator.max_memory_reserved() <= session.budget == tight
        session.budget = "auto"
        assert session.budget > 100 * UNIT
        before = evicted_bytes(session.stats())
        assert train() == expected
        assert (evicted_bytes(session.stats()), session.stats().over_budget_bytes) == (before, 0)
        del held


@hollow
@pytest.mark.parametrize(
    "program",
    [train, lambda: train((2048, 2048, 2048, 8192, 4096)), convolve],
    ids=["steady", "longer later", "convolutions"],
)
def test_min_finds_a_budget_that_works_and_is_near_the_least(program):
    expected = program()
    actual, found = under("min", program)

    assert actual == expected
    assert under(found, program)[0] == expected
    with pytest.raises(ebbtide.BudgetError):
        under(int(found / 1.1), program)


@simulated
@hollow
def test_generation_moves_little_more_than_the_weights_that_do_not_fit():
    model = loops.language_model(DEVICE, width=2048, layers=12)
    weights, seen = loops.weight_bytes(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    budget = reserved_at_rest() - weights // 2
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        loops.train_once(model, optimizer)
        loops.generate(model, 12, lambda: seen.append(session.stats()))
    moved = [
        after.swapped_in_bytes - before.swapped_in_bytes
        for before, after in itertools.pairwise(seen)
    ]
    assert session.stats().inferred_steps == 12
    assert weights // 2 <= sum(moved) / len(moved) < 0.6 * weights


@simulated
@hollow
def test_what_was_evicted_does_not_count_as_free():
    from accelerate.utils import get_max_memory
    from transformers.integrations.accelerate import get_max_memory as with_cache

    def program():
        held = [torch.ones(UNIT // 4, device=DEVICE) for _ in range(32)]
        torch.accelerator.empty_cache()
        free = [torch.cuda.mem_get_info()[0], torch.accelerator.get_memory_info(DEVICE)[0]]
        return [*free, get_max_memory()[0], with_cache()[0]], len(held)

    expected, _ = program()
    with tight_session():
        actual, _ = program()
    # The engine's own buffers may take a small and a large segment of the allocator.
    assert actual == pytest.approx(expected, abs=22 * MiB)
    assert_bit_identical(program()[0], expected)


@simulated
@pytest.mark.long
def test_verify_names_the_question_about_memory_that_made_the_runs_differ(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "held = [torch.ones(4 << 20, device='cuda') for _ in range(16)]\n"
        "optimizer = torch.optim.SGD([w := torch.ones(8, device='cuda', requires_grad=True)])\n"
        "(w * torch.cuda.memory_allocated()).sum().backward()\n"
        "optimizer.step()\n"
    )
    command = ("-m", "ebbtide", "verify", "--steps=1", "--budget=128MiB", "train.py")
    result = rig.run_command(*command, cwd=tmp_path, check=False)
    assert result.returncode == 3
    assert f"memory_allocated at {tmp_path}/train.py, line 4" in result.stdout
