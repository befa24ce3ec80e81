"""What operators take from malloc gets room: by an estimate, or once it has been seen."""

import contextlib

import numpy as np
import pytest
import torch
from support import (
    MiB,
    assert_bit_identical,
    budget_with_room,
    pattern,
    reset_kernel_peak,
    status_bytes,
    tight_session,
)

import ebbtide

# Each takes 60 MiB or more.
KNOWN = {
    "topk": lambda: pattern(16).topk(5),
    "mode": lambda: pattern(16).round().mode(),
    "median": lambda: pattern(32).median(0),
    "stable sort": lambda: (
        pattern(32).to(torch.int8).sort(stable=True, descending=True)[0][::999] + 0
    ),
    "real fft": lambda: torch.fft.rfft(pattern(5)[:1_048_583])[::999] + 0,
    "complex fft": lambda: torch.fft.ifft(pattern(9).view(torch.cfloat)[:1_048_583])[::999] + 0,
}
CASES = [
    name if name in ("topk", "real fft") else pytest.param(name, marks=pytest.mark.long)
    for name in KNOWN
]


def fill(room):
    return [pattern(4, seed) for seed in range(room // (4 * MiB))]


@pytest.mark.parametrize("name", CASES)
def test_a_known_operator_finds_room_for_its_scratch_the_first_time(name):
    expected = KNOWN[name]()
    with tight_session(176 * MiB):
        others = fill(176 * MiB)
        assert_bit_identical(KNOWN[name](), expected)
        del others


@pytest.mark.parametrize("name", CASES)
def test_scratch_that_cannot_fit_is_refused_with_a_budget_that_holds_it(name):
    expected = KNOWN[name]()
    with tight_session(56 * MiB, must_evict=False), pytest.raises(ebbtide.BudgetError) as caught:
        KNOWN[name]()
    budget = caught.value.needed_bytes
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        reset_kernel_peak()
        assert_bit_identical(KNOWN[name](), expected)
        assert status_bytes("VmHWM") <= budget


@torch.library.custom_op("scratch_test::through_numpy", mutates_args=())
def through_numpy(tensor: torch.Tensor) -> torch.Tensor:
    scratch = np.ones(96 * MiB, np.uint8)
    for _ in range(4):
        scratch += 1
    last = int(scratch[-1])
    del scratch
    return tensor + last


@pytest.mark.filterwarnings("ignore:.*over its budget")
def test_the_scratch_of_an_unknown_operator_is_learnt_from_its_first_call():
    budget = budget_with_room(160 * MiB)
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        through_numpy(pattern(1))
        others = fill(160 * MiB)
        reset_kernel_peak()
        assert_bit_identical(through_numpy(pattern(1)), pattern(1) + 5)
        assert status_bytes("VmHWM") <= budget
        assert session.stats().swapped_out_bytes >= 80 * MiB
        del others


def test_unknown_scratch_that_cannot_fit_is_reported_and_then_refused():
    budget = budget_with_room(32 * MiB)
    reset_kernel_peak()
    with contextlib.closing(ebbtide.Session(budget)) as session:
        with pytest.warns(RuntimeWarning, match="over its budget"), session:
            for _ in range(2):
                through_numpy(pattern(1))
            with pytest.raises(ebbtide.BudgetError, match="through_numpy needs") as caught:
                through_numpy(pattern(1))
        assert caught.value.needed_bytes >= session.stats().peak_bytes > budget
