"""What `make gpu-check` measures, on the emulator, where the right answers are known."""

import threading

import pytest
import rig
import torch
from rig import DEVICE

from benchmarks.accelerator import assumptions, speeds

pytestmark = rig.simulated
GiB = 1 << 30


@rig.hollow
def test_the_speeds_are_those_that_the_emulator_was_given():
    rig.configure(schedule="timed", link_bandwidth=8e9, pinning_bandwidth=3e9, launch_cost=20e-6)
    seconds = dict(speeds.measure(speeds.measurements()))
    assert all(isinstance(each, float) for each in seconds.values())

    def near(expected):
        return pytest.approx(expected, rel=0.03)

    assert seconds["pin 1 GiB"] == near(GiB / 3e9)
    assert seconds["launch a tiny operator"] == near(20e-6)
    for name in ["download 1 GiB", "upload 1 GiB", "1 GiB each way at once"]:
        assert seconds[name] == near(GiB / 8e9)
    assert seconds["16 products alone"] == near(16 * seconds["product 8192 x 8192 x 8192"])
    assert seconds["16 products, with 1 GiB each way at once"] == near(GiB / 8e9)
    assert seconds["download 4 bytes"] < 1e-4
    assert seconds["download 4 bytes, with 1 GiB queued"] == near(GiB / 8e9)
    tf32, float32 = (seconds[f"product 4096 x 4096 x 4096, {kind}"] for kind in ("TF32", "float32"))
    assert float32 > 4 * tf32


def test_a_measurement_that_fails_is_reported_and_the_next_one_runs():
    seconds = dict(speeds.measure({"broken": lambda: 1 / 0, "sound": lambda: 0.002}))
    assert seconds == {"broken": "ZeroDivisionError", "sound": 0.002}


def test_a_kernel_repeats_unless_it_depends_on_its_thread():
    def on_main_thread_only(tensor):
        return tensor * (threading.current_thread() is threading.main_thread())

    inputs = [torch.ones(64, device=DEVICE)]
    assert assumptions.repeats_on_another_thread(torch.nn.functional.dropout, inputs)
    assert not assumptions.repeats_on_another_thread(on_main_thread_only, inputs)


def test_the_unwritten_part_of_a_result_is_found():
    def first_half():
        return torch.empty(20000, device=DEVICE)[:10000].fill_(1)

    assert assumptions.unwritten_bytes(first_half, DEVICE) == 40000
    assert assumptions.unwritten_bytes(lambda: torch.ones(20000, device=DEVICE), DEVICE) == 0


def test_an_update_that_depends_on_the_whole_list_differs_in_parts():
    lists = [[torch.ones(8, device=DEVICE) for _ in range(6)]]
    assert assumptions.keeps_bits_in_parts(lambda each: torch._foreach_mul_(each, 3), lists)
    assert not assumptions.keeps_bits_in_parts(
        lambda each: torch._foreach_mul_(each, len(each)), lists
    )


@pytest.mark.parametrize("name", assumptions.CHECKS)
def test_no_assumption_fails_on_the_emulator(name):
    assert assumptions.CHECKS[name](DEVICE).holds is not False
