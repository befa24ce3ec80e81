"""A desktop's host: little of it can be pinned, and a model's weights do not fit in it."""

import warnings

import pytest
import rig
from rig import DEVICE, UNIT, check_against_stock, sim, simulated, tight_session
from safetensors.torch import load_file, save_file
from support import MiB, assert_bit_identical, soon

COUNT = 24


def weights():
    return {str(seed): rig.pattern(0.25, seed) for seed in range(COUNT)}


def on_device(tensors):
    return {name: tensor.to(DEVICE) for name, tensor in tensors.items()}


@simulated
def test_where_pinning_is_capped_pageable_memory_is_staged_through_the_pinned_part():
    def program():
        tensors = on_device(weights())
        return [tensor.add_(1)[:: 1 << 10].cpu() for _ in range(2) for tensor in tensors.values()]

    expected = rig.run(program)
    sim.empty_pinned_cache()
    sim.fail_pinning_after(UNIT + 4 * MiB)
    with warnings.catch_warnings(record=True), tight_session(2 * UNIT, disk_budget=0) as session:
        warnings.simplefilter("always")
        assert_bit_identical(rig.run(program), expected)
        tensors = on_device(weights())
        rig.squeeze(2 * UNIT)
        stats = session.stats()
        assert sim.counters().peak_pinned_bytes <= UNIT + 5 * MiB
        del tensors
    assert stats.host_bytes > 4 * UNIT
    assert stats.written_bytes == 0


@pytest.fixture
def checkpoint(tmp_path):
    save_file(weights(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_frozen_weights_come_back_from_their_own_file(checkpoint):
    def program():
        tensors = on_device(load_file(checkpoint))
        return [tensor[:: 1 << 10].cpu() for _ in range(2) for tensor in tensors.values()]

    stats = check_against_stock(program, 2 * UNIT, host_budget=UNIT)
    assert stats.swapped_in_bytes > COUNT * UNIT // 4
    assert stats.written_bytes == 0


def test_weights_that_differ_from_their_file_are_written(checkpoint):
    def program():
        loaded = load_file(checkpoint)
        loaded["3"][5] = 7  # In the program's private mapping.
        tensors = on_device(loaded)
        tensors["4"].mul_(2)
        return list(tensors.values())

    assert 0 < check_against_stock(program, 2 * UNIT, host_budget=UNIT).written_bytes <= UNIT


@pytest.mark.parametrize("fate", ["overwritten", "deleted", "replaced"])
def test_weights_outlive_their_file(checkpoint, fate):
    with tight_session(2 * UNIT, host_budget=UNIT) as session:
        tensors = on_device(load_file(checkpoint))
        rig.squeeze(2 * UNIT)
        soon(lambda: session.stats().spilled_bytes > 3 * UNIT)
        if fate != "overwritten":
            checkpoint.unlink()
        if fate != "deleted":
            checkpoint.write_bytes(bytes(2 * UNIT))
        expected = weights()
        for name, tensor in tensors.items():
            assert_bit_identical(tensor.cpu(), expected[name])
