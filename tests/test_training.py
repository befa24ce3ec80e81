"""Whole training runs: the same bits as stock, in less memory."""

import contextlib
import json
import random

import pytest
import torch
from models import FAMILIES, Scored, digest, mlp, noise, train, train_family
from support import (
    ROOM,
    MiB,
    assert_bit_identical,
    budget_with_room,
    check_against_stock,
    evicted_bytes,
    reset_kernel_peak,
    run_python,
    status_bytes,
    tight_session,
)

import ebbtide

BATCH = noise(1024, 64)


def perceptron():
    torch.manual_seed(0)
    return Scored(mlp(64, 1024, 10))


@pytest.fixture(scope="module")
def stock_digests():
    """From a process that never loads ebbtide, since its hook stays once it is installed."""
    script = """
        import json
        from models import FAMILIES, digest, train_family
        print(json.dumps({name: digest(train_family(name)) for name in FAMILIES}))
    """
    return json.loads(run_python(script).stdout)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trains_identically_in_a_fraction_of_its_memory(family, stock_digests):
    train_family(family, steps=1)  # Its code is then loaded, and no part of the room.
    with tight_session(64 * MiB) as session:
        result = train_family(family)
    assert digest(result) == stock_digests[family]
    assert evicted_bytes(session.stats().last_step) > 30 * MiB


def test_a_steady_loop_needs_no_rescue_and_stops_planning():
    model = perceptron()
    train(model, BATCH, steps=1)
    with tight_session() as session:
        assert session.mode == "warmup"
        optimizer, unplanned = torch.optim.AdamW(model.parameters()), []
        for _ in range(8):
            train(model, BATCH, steps=1, optimizer=optimizer)
            last = session.stats().last_step
            unplanned.append(last.rescues + last.demand_loads)
        assert session.mode == "replay"
    total, last = session.stats(), session.stats().last_step
    assert total.steps == 8
    assert total.rescues > 0 and total.demand_loads > 0
    assert evicted_bytes(last) > ROOM
    assert total.plans_built < 8
    # A slow spell of the disk makes any one step late.
    assert min(unplanned[-4:]) < sum(unplanned) / 16


def test_a_roomy_budget_moves_nothing():
    expected = train(perceptron(), BATCH)
    with tight_session(1024 * MiB, must_evict=False) as session:
        actual = train(perceptron(), BATCH)
    assert_bit_identical(actual, expected)
    assert session.stats().written_bytes == evicted_bytes(session.stats()) == 0


def test_weights_gradients_and_optimizer_state_made_before_the_session_are_swapped():
    def begin():
        torch.manual_seed(0)
        model = Scored(mlp(512, 2048, 6))  # 48 MiB, and three times that in training state
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, noise(8, 512), 1, optimizer)
        return model, noise(8, 512), 3, optimizer

    expected = digest(train(*begin()))
    started = begin()
    with tight_session() as session:
        assert session.stats().swapped_out_bytes > 120 * MiB
        actual = train(*started)
    assert digest(actual) == expected


def test_a_session_entered_once_a_step_learns_the_step():
    expected = train(perceptron(), BATCH, steps=5)[5:]
    model = perceptron()
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.closing(ebbtide.Session(budget_with_room(ROOM))) as session:
        for _ in range(5):
            with session:
                actual = train(model, BATCH, 1, optimizer)[1:]
        assert session.mode == "replay"
    assert_bit_identical(actual, expected)
    assert session.stats().steps == 5
    assert session.stats().over_budget_bytes == 0
    assert evicted_bytes(session.stats().last_step) > ROOM


def test_the_budget_binds_in_a_backward_pass_after_the_block():
    model = perceptron()
    model(BATCH()).backward()
    expected = digest(parameter.grad for parameter in model.parameters())
    model = perceptron()
    budget = budget_with_room(ROOM)
    with contextlib.closing(ebbtide.Session(budget)) as session:
        with session:
            loss = model(BATCH())
            # Idle memory that only the budget would push out.
            retained = loss.grad_fn, [torch.ones(MiB) for _ in range(8)]
        reset_kernel_peak()
        loss.backward(retain_graph=True)
        assert status_bytes("VmHWM") <= budget
        del retained
    assert digest(parameter.grad for parameter in model.parameters()) == expected
    assert session.stats().swapped_in_bytes + session.stats().recomputed_bytes > ROOM


def test_steps_that_differ_stay_within_the_budget():
    def program():
        model, chance = perceptron(), random.Random(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for rows in [512, 512, 512, 2048, 300, 900, 512]:
            for _ in range(chance.choice([1, 2])):
                x = torch.randn(rows, 64)
                for first in range(0, len(model.body), 4):
                    x = x + model.body[first : first + 4](x) if chance.random() < 0.8 else x
                x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode():
                model(torch.randn(rows, 64))
        return model.state_dict()

    check_against_stock(program)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_optimizer_variants_with_clipping_and_autocast(options):
    def program():
        model = Scored(mlp(32, 1024, 4))  # Narrow, since most processors emulate bfloat16.
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.randn(3072, 32))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return model.state_dict()

    check_against_stock(program)


@pytest.mark.parametrize(
    "disabled", ["direct_io", "tmpfile,fallocate", "dontunmap,populate,huge_pages"]
)
def test_each_fallback_trains_identically(disabled, stock_digests):
    script = """
        import models, support
        models.train_family("perceptron", steps=1)
        with support.tight_session():
            result = models.train_family("perceptron")
        print(models.digest(result))
    """
    assert (
        run_python(script, EBBTIDE_DISABLE=disabled).stdout.strip() == stock_digests["perceptron"]
    )
