"""Native code that writes a tensor with no notice, as any may before torch 2.13."""

import pytest
import rig
import torch
from addresses import tensor_at
from rig import DEVICE, check_against_stock, sim, simulated, tight_session
from support import MiB, evict_all, unannounced_address

import ebbtide

before_2_13 = pytest.mark.skipif(
    torch.__version__ >= "2.13", reason="this torch reports the addresses that C++ takes"
)
SIZE = MiB // 2


def fill(tensor, value):
    """As an extension's kernel does, through an address that it took in C++."""
    tensor_at(unannounced_address(tensor), tensor)[1000:1003].fill_(value)


def end_step():
    if session := ebbtide.Session.get_active():
        session.step()


@before_2_13
@pytest.mark.parametrize("then", ["dropped", "read", "changed", "freed"])
def test_a_result_that_was_filled_does_not_come_back_as_its_operator_made_it(then):
    def program():
        gradients = []
        for step in range(4):
            weight = torch.rand(SIZE, device=DEVICE, requires_grad=True)
            out = torch.zeros_like(weight)
            fill(out, 2.5 + step)
            if then == "dropped":
                evict_all(drop=True)
            out = {"changed": out.mul_, "freed": out.mul}.get(then, lambda _, same=out: same)(2)
            loss = (weight * out).sin().cos().sum()
            evict_all(drop=True)
            loss.backward()
            gradients.append(weight.grad.cpu())
            end_step()
        return gradients

    stats = check_against_stock(program)
    # Until the first eviction, an operator leaves no recipe to name it by.
    assert stats.unproved
    assert set(stats.unproved) <= {"aten::zeros_like", "native code outside any operator"}
    assert stats.last_step.recomputed_bytes > 0


def frozen_weight(steps, written_in):
    weight = rig.pattern(0.25).to(DEVICE)
    sums = []
    for step in range(steps):
        sums.append(weight.sum())
        if step in written_in:
            fill(weight, step)
        evict_all(drop=False)
        end_step()
    return sums, weight.cpu()


def test_an_unchanged_weight_is_written_once():
    stats = check_against_stock(lambda: frozen_weight(6, ()))
    assert (stats.swapped_out_bytes, stats.host_written_bytes) == (6 * 4 * MiB, 4 * MiB)


@before_2_13
@pytest.mark.parametrize("written_in", [range(6), (1, 5)])
def test_a_weight_that_was_filled_is_written_again(written_in):
    assert len(check_against_stock(lambda: frozen_weight(6, written_in)).unproved) == 1


def test_an_operator_that_reads_what_it_writes_is_not_taken_for_native_code():
    def program():
        x = rig.pattern(0.25).to(DEVICE).view(2, -1)
        for _ in range(3):
            x.mul_(x).sin_()
            x[0].copy_(x[1])
            evict_all(drop=False)
            end_step()
        return x

    assert check_against_stock(program).unproved == ()


@before_2_13
def test_a_write_to_the_input_of_a_deferred_tensor_is_an_error():
    column, row = torch.rand(32768, 1, device=DEVICE), torch.rand(1024, device=DEVICE)
    with pytest.raises(RuntimeError, match="native code has changed"), tight_session():
        for step in range(5):
            factors = column.add(1)
            product = factors.expand(-1, 1024) * row
            if step == 4:
                fill(factors, 7)
            product.amax(-1).cpu()
            del product, factors
            end_step()


@before_2_13
def test_a_first_write_after_the_proof_is_an_error():
    with tight_session(), pytest.raises(RuntimeError, match="native code has changed a tensor"):
        frozen_weight(6, (4,))


@before_2_13
def test_a_write_to_the_input_of_a_dropped_tensor_is_an_error():
    with pytest.raises(RuntimeError, match="aten::sin gave another result"), tight_session():
        batch = rig.pattern(0.25).to(DEVICE)
        result = batch.sin()
        evict_all(drop=True)
        batch.sum()
        fill(batch, 7)
        with pytest.raises(RuntimeError, match="native code has changed one of its inputs"):
            result.cpu()


@simulated
def test_checking_a_weight_does_not_make_the_host_wait_in_a_settled_step():
    with tight_session() as session:
        weight = rig.pattern(0.25).to(DEVICE)
        for step in range(8):
            if step == 4:
                before = sim.counters().host_waits
            weight.sum()
            evict_all(drop=False)
            session.step()
        assert sim.counters().host_waits == before
