"""OffloadSession on the CPU, and the traces that sessions save."""

import contextlib

import models
import pytest
import torch
from support import MiB, assert_bit_identical, evicted_bytes, is_swapped, pattern, status_bytes

import ebbtide
from ebbtide import OffloadConfig, OffloadSession


def gradients(session):
    torch.manual_seed(0)
    model, batch = models.mlp(256, 1024, 12), torch.randn(1024, 256)
    for _ in range(3):
        with session:
            before = status_bytes("RssAnon")
            model.zero_grad()
            loss = model(batch).square().mean()
            growth = status_bytes("RssAnon") - before
            loss.backward()
    return [parameter.grad for parameter in model.parameters()], growth


def test_it_caps_the_tensors_made_inside_and_leaves_the_others():
    expected, _ = gradients(contextlib.nullcontext())
    outside = pattern(64)
    with contextlib.closing(OffloadSession(OffloadConfig(32))) as session:
        actual, growth = gradients(session)
        assert not is_swapped(outside)
        stats = session.stats()
    assert_bit_identical(actual, expected)
    assert growth < 48 * MiB  # Of 150 MiB that a forward pass saves.
    assert evicted_bytes(stats.last_step) > 100 * MiB
    assert 0 < stats.peak_bytes <= stats.budget_bytes == 32 * MiB


def test_it_is_a_session_and_takes_a_planner():
    asked = []

    def planner(trace, limits):
        asked.append(limits)
        return ebbtide.planning.make_plan(trace, limits)

    with contextlib.closing(OffloadSession(OffloadConfig(32, 500, planner))) as session:
        with session:
            assert ebbtide.Session.get_active() is session
        gradients(session)
        assert session.mode == "replay"
    assert asked[0].disk_bytes == 500 * MiB


def test_the_cap_on_offloading_holds():
    with contextlib.closing(OffloadSession(OffloadConfig(16, 16))) as session, session:
        held = []
        with pytest.raises(ebbtide.BudgetError, match="own tensors"):
            held.extend(pattern(4, seed) for seed in range(16))
        assert 0 < session.stats().spilled_bytes <= 16 * MiB


@pytest.mark.parametrize(
    ("config", "error", "phrase"),
    [
        ("2GiB", TypeError, "use Session"),
        (OffloadConfig(0), ValueError, "max_resident_activation_mb"),
        (OffloadConfig(float("nan")), ValueError, "max_resident_activation_mb"),
        (OffloadConfig(64, -1), ValueError, "max_offload_activation_mb"),
        (OffloadConfig("64MB"), TypeError, "number of MiB"),
        (OffloadConfig(planner=3), TypeError, "planner"),
    ],
)
def test_a_bad_config_is_refused(config, error, phrase):
    with pytest.raises(error, match=phrase):
        OffloadSession(config)


def test_a_session_saves_its_last_step(tmp_path):
    with contextlib.closing(ebbtide.Session("64GiB", device="cpu")) as session:
        gradients(session)
        session.save_trace(tmp_path / "trace.json")
    saved = ebbtide.planning.load_trace(tmp_path / "trace.json")
    assert (saved.device, saved.budget_bytes) == ("cpu", 64 << 30)
    assert sum(operator.name == "aten::addmm" for operator in saved.trace.operators) == 24
    with pytest.raises(RuntimeError, match="closed"):
        session.save_trace(tmp_path / "trace.json")
