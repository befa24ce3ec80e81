"""Whole programs for `make test-systems`. They read no peak, which gVisor does not keep."""

import contextlib

import models
import pytest
import torch
from commands import EBBTIDE, call, write_training
from support import MiB, assert_bit_identical

from ebbtide import OffloadConfig, OffloadSession


@contextlib.contextmanager
def swapping():
    with contextlib.closing(OffloadSession(OffloadConfig(16))) as session, session:
        yield
        assert session.stats().written_bytes > 16 * MiB


def test_gradients_come_back_from_the_disk_identical():
    def gradients():
        torch.manual_seed(0)
        model = models.mlp(256, 1024, 6)
        model(torch.randn(512, 256)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    with swapping():
        actual = gradients()
    assert_bit_identical(actual, expected)


def test_stores_through_numpy_reach_swapped_tensors():
    with swapping():
        tensors = [torch.zeros(MiB) for _ in range(12)]
        views = [tensor.numpy() for tensor in tensors]
        for value, view in enumerate(views):
            view[:] = value
        assert [tensor.mean().item() for tensor in tensors] == list(range(12))


@pytest.mark.long
def test_the_readmes_budget_is_enough_for_a_small_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_training(steps=1, batch="torch.randn(1024, 128)")
    result = call(*EBBTIDE, "run", "--budget=2GiB", "train.py")
    assert result.returncode == 0, result.stderr
    assert "over its budget" not in result.stderr
