"""Steps that are not all alike."""

import ctypes
import random

import pytest
import torch
from models import Scored, language_model, mlp, train
from support import (
    MiB,
    check_against_stock,
    check_recomputed,
    tight_session,
)

CHECKS = [
    pytest.param(check_against_stock, id="joint"),
    pytest.param(check_recomputed, id="no disk"),
]


def llama():
    config = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    return language_model("llama", num_hidden_layers=4, **config)


@pytest.mark.parametrize(
    ("check", "order"),
    [
        (check_against_stock, (1, 0)),
        (check_recomputed, (0, 1)),
        pytest.param(check_against_stock, (0, 1), marks=pytest.mark.long),
        pytest.param(check_recomputed, (1, 0), marks=pytest.mark.long),
    ],
)
def test_no_grad_then_two_forwards_and_generation_then_the_backwards(check, order):
    def program():
        model, outputs = llama(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            with torch.no_grad():
                outputs.append(model(torch.randint(512, (8, 256))))
            losses = [model(torch.randint(512, (8, length))) for length in (192, 128)]
            prompt = torch.randint(3, 512, (8, 32))
            outputs.append(model.body.generate(prompt, max_new_tokens=4, do_sample=True))
            for which in order:
                losses[which].backward()
            optimizer.step()
            optimizer.zero_grad()
        return outputs, model.state_dict()

    check(program, 64 * MiB)


@pytest.mark.parametrize("check", CHECKS)
def test_the_first_and_the_largest_call_under_inference_mode(check):
    def program():
        model = Scored(mlp(128, 1024, 8))
        with torch.inference_mode():
            first = model(torch.randn(3072, 128)).clone()
        return first, train(model, lambda: torch.randn(1024, 128))

    check(program, 72 * MiB)


@pytest.mark.parametrize("check", CHECKS)
def test_skipped_layers_varying_lengths_accumulation_and_one_batch_four_times_longer(check):
    def program():
        model, chance = mlp(128, 512, 12), random.Random(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for rows in [1024, 1024, 1024, 4096, 700, 1500, 1024]:
            for _ in range(chance.choice([1, 4, 2])):
                x = torch.randn(rows, 128)
                for first in range(0, len(model), 4):
                    x = x + model[first : first + 4](x) if chance.random() < 0.8 else x
                x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    check(program, 96 * MiB)


def test_plans_are_scaled_to_new_lengths_and_their_number_levels_off():
    model = Scored(mlp(32, 512, 12))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    lengths, history = iter([1024, 1100, *random.Random(0).sample(range(1000, 1250), 38)]), []
    train(model, lambda: torch.randn(1024, 32), 1, optimizer)
    with tight_session() as session:
        for _ in range(40):
            train(model, lambda: torch.randn(next(lengths), 32), 1, optimizer)
            history.append(session.stats().last_step)
        assert session.mode == "replay"
    assert sum(step.plans_built for step in history[20:]) < 15
    assert sum(step.rescues for step in history[20:]) < 20 * history[0].rescues / 4


class _HeapUse(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def heap_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _HeapUse
    use = mallinfo()
    return use.field4 + use.field7  # Mapped, and in use.


def test_traces_and_recipes_stay_bounded_in_a_loop_with_no_optimizer():
    """Each value is made from the one before, so that one chain of recipes could grow for ever."""
    shift = torch.ones(128)
    with tight_session(128 * MiB, must_evict=False):
        x, levels = torch.zeros(128, 128), []
        # The heap falls whenever a trace is cut, so rare samples could all miss its peaks.
        for _ in range(160):
            for _ in range(2_000):
                x = x + shift
            levels.append(heap_bytes())
    assert x[0, 0] == 320_000
    assert max(levels[80:]) < max(levels[:80]) + 8 * MiB
