"""Native code that stores to a tensor with no notice, as any may before torch 2.13."""

import ctypes
import threading

import pytest
import torch
from support import (
    MiB,
    array_at,
    check_against_stock,
    evict_all,
    is_dropped,
    is_swapped,
    pattern,
    squeeze,
    tight_session,
    unannounced_address,
)

import ebbtide

pytestmark = pytest.mark.skipif(
    torch.__version__ >= "2.13", reason="this torch reports the addresses that C++ takes"
)


def fill(tensor, value):
    """As an extension does through `data_ptr()`."""
    array_at(unannounced_address(tensor), tensor)[::3] = value


def fill_on_a_thread(tensor, value):
    thread = threading.Thread(target=fill, args=(tensor, value))
    thread.start()
    thread.join()


@pytest.mark.parametrize("write", [fill, fill_on_a_thread])
@pytest.mark.parametrize("before", [None, "swapped", "loaded", "dropped"])
def test_a_result_that_was_filled_does_not_come_back_as_its_operator_made_it(before, write):
    def program():
        weight = pattern().requires_grad_()
        out = weight.mul(0).detach()
        if before is not None:
            evict_all(drop=before == "dropped")
        assert is_dropped(out) == (before == "dropped" and bool(ebbtide.Session.get_active()))
        if before == "loaded":
            out.sum()
        write(out, 2.5)
        loss = (weight * out).sin().cos().sum()
        evict_all(drop=True)
        loss.backward()
        return weight.grad

    assert check_against_stock(program).recomputed_bytes > 0


@pytest.mark.parametrize("swapped", [False, True])
def test_a_dropped_result_keeps_its_value_when_its_input_is_filled(swapped):
    def program():
        weight, batch = pattern().requires_grad_(), pattern(seed=1).logcumsumexp(0)
        result = (batch + weight).sin()
        if swapped:
            evict_all(drop=False)
            result.sum()  # It must be resident to be dropped, and the batch stays on disk.
        evict_all(drop=True)
        fill(batch, 7)
        return result.detach().clone(), batch

    assert check_against_stock(program).recomputed_bytes > 0


def test_a_deferred_result_keeps_its_value_when_its_input_is_filled():
    def program():
        source = pattern(24).view(768, -1).cumsum(0)
        result = source * 3
        assert not ebbtide.Session.get_active() or is_dropped(result)
        fill(source, 7)
        return result.amax(-1)

    assert check_against_stock(program, 55 * MiB, must_evict=False).sliced_bytes > 0


def test_a_weight_is_written_again_only_after_a_store():
    with tight_session() as session:
        weight = pattern().logcumsumexp(0)
        written = []
        for changes in (False, False, True):
            weight.sum()
            if changes:
                fill(weight, 3)
            before = session.stats().written_bytes
            evict_all(drop=False)
            assert is_swapped(weight)
            written.append(session.stats().written_bytes - before)
        assert written == [weight.nbytes, 0, weight.nbytes]
        assert weight[3] == 3


def test_a_store_after_the_session_waits_for_nothing():
    with tight_session():
        result = pattern().requires_grad_().sin().detach()
        squeeze()
    ctypes.memset(unannounced_address(result), 0, 4)
    assert result[0] == 0
