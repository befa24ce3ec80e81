"""Generation and evaluation are cut into steps where they repeat, and planned."""

import contextlib
import itertools
import statistics

import loops
import models
import pytest
import torch
from support import MiB, assert_bit_identical, tight_session

import ebbtide
from ebbtide import planning


@pytest.fixture
def session():
    with contextlib.closing(ebbtide.Session("64GiB", device="cpu")) as session:
        yield session


def test_generation_after_training_moves_little_more_than_the_weights_that_do_not_fit():
    def program(on_token=lambda: None):
        model = loops.language_model(layers=12)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loops.train_once(model, optimizer)
        return loops.generate(model, 12, on_token), loops.weight_bytes(model)

    expected, weights = program()
    seen = []
    with tight_session(weights // 2) as session:
        actual, _ = program(lambda: seen.append(session.stats()))
    assert_bit_identical(actual, expected)
    stats = session.stats()
    assert (stats.steps, stats.inferred_steps) == (1, 12)
    lacking = weights - max(each.resident_bytes for each in seen)
    moved = [
        after.swapped_in_bytes - before.swapped_in_bytes
        for before, after in itertools.pairwise(seen)
    ]
    # With no plan, the least recently used weight is the next one that is needed, and all move.
    assert weights // 2 <= lacking <= statistics.median(moved) < 1.2 * lacking


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
@pytest.mark.parametrize("layers", [2, 12])
def test_each_batch_of_an_evaluation_is_a_step(session, mode, layers):
    model = models.mlp(256, 256, layers).requires_grad_(mode is not contextlib.nullcontext)
    batches = [torch.randn(256, 256) for _ in range(10)]
    with session:
        for batch in batches:
            batch = batch.clone()
            with mode():
                model(batch)
    # A few weights show their loop only in the third pass.
    assert (session.stats().steps, session.stats().inferred_steps) == (0, 9 if layers == 2 else 10)


def test_casts_of_the_weights_show_the_loop_too(session):
    model, batch = models.mlp(256, 256, 12), torch.randn(256, 256)
    with session, torch.no_grad():
        for _ in range(5):
            with torch.autocast("cpu"):
                model(batch)
    assert session.stats().inferred_steps == 5


def test_a_training_step_is_not_cut_at_layers_frozen_models_chunks_or_the_optimizer(session):
    model, teacher = models.mlp(256, 256, 12), models.mlp(256, 256, 12)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    mask = torch.ones(256, 256)
    with session:
        for _ in range(3):
            with torch.no_grad():
                hidden = torch.randn(256, 256)
                for layer in teacher.children():
                    hidden = layer(hidden) * mask
            result = model(hidden)
            with torch.no_grad():
                targets = teacher(hidden) + teacher(-hidden)
                [(chunk * 2).exp().softmax(-1).sum() for chunk in result.repeat(8, 1).chunk(8)]
            (result - targets).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    assert (session.stats().steps, session.stats().inferred_steps) == (3, 0)


def test_a_loop_that_ends_its_own_steps_has_none_inferred(session):
    model = models.mlp(256, 256, 12)
    with session, torch.no_grad():
        for _ in range(4):
            model(torch.randn(256, 256))
            session.step()
    assert (session.stats().steps, session.stats().inferred_steps) == (4, 0)


def test_training_keeps_its_plan_between_generations():
    model = loops.language_model(layers=4)
    optimizer = torch.optim.AdamW(model.parameters())
    with tight_session(48 * MiB) as session:
        for _ in range(4):
            loops.train_once(model, optimizer)
            loops.generate(model, 4)
        loops.train_once(model, optimizer)
        assert session.stats().prediction is not None
        assert (session.stats().steps, session.stats().inferred_steps) == (5, 16)


@pytest.mark.parametrize("passes", [1, 5])
def test_what_follows_the_last_step_is_no_step(session, tmp_path, passes):
    model, batch = models.mlp(256, 256, 12), torch.randn(256, 256)
    optimizer = torch.optim.SGD(model.parameters())
    with session:
        for _ in range(2):
            model(batch).sum().backward()
            optimizer.step()
        last = session.stats().last_step
        with torch.no_grad():
            [model(batch) for _ in range(passes)]
    session.save_trace(tmp_path / "step.json")
    run = planning.load_trace(tmp_path / "step.json").run
    assert (session.stats().steps, run.step, run.operators[-1].phase) == (2, 2, "optimizer")
    assert session.stats().last_step == last
