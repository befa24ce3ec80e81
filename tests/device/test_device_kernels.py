"""Custom operators, Triton kernels and bitsandbytes: what they only read can be recomputed, and
is copied out once."""

import pytest
import rig
import torch
from addresses import tensor_at
from networks import rows
from rig import DEVICE, UNIT, check_against_stock, simulated, tight_session
from support import MiB, evict_all, unannounced_address

import ebbtide

CALLS = 12


@torch.library.custom_op("ebbtide_test::attend", mutates_args=())
def attend(query: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Stands in for flash-attn: a kernel that is never run again."""
    return query * weight


def test_the_neighbours_of_a_custom_operator_are_recomputed():
    def program():
        weight, x = rig.pattern(0.125).to(DEVICE), rig.pattern(0.125, 1).to(DEVICE).requires_grad_()
        queries = [(x * (call + 1)).sin() for call in range(CALLS)]
        results = [attend(query.detach(), weight)[:8].cpu() for query in queries]
        evict_all(drop=True)
        return results, [query[:8].cpu() for query in queries]

    stats = check_against_stock(program)
    assert stats.recomputed_bytes >= CALLS // 2 * UNIT // 8
    assert not stats.unproved


def test_a_weight_that_a_custom_operator_reads_is_not_copied_out_again():
    def program():
        weight, query = rig.pattern(0.5).to(DEVICE), torch.ones(1, device=DEVICE)
        sums = []
        for _ in range(4 * CALLS):
            sums.append(attend(query, weight)[:8].cpu())
            evict_all(drop=False)
        return sums

    stats = check_against_stock(program)
    assert stats.swapped_out_bytes >= 4 * CALLS * UNIT // 2
    assert stats.host_written_bytes <= 6 * UNIT // 2


def liar(name, honest_calls, lies=CALLS):
    """An operator that declares no write, and later adds to its argument unseen."""
    calls = []

    @torch.library.custom_op(f"ebbtide_test::{name}", mutates_args=())
    def operator(tensor: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        if honest_calls < len(calls) <= honest_calls + lies:
            tensor_at(unannounced_address(tensor), tensor).add_(1)
        return tensor[:8].clone()

    return operator, calls


@pytest.mark.parametrize("honest_calls", [0, 2])
def test_an_undeclared_write_in_the_first_calls_is_kept(honest_calls):
    operator, calls = liar(f"early_liar_{honest_calls}", honest_calls)

    def program():
        calls.clear()
        x = rig.pattern(0.125).to(DEVICE).requires_grad_()
        results = []
        for _ in range(CALLS):
            results.append(x.sin().detach())
            operator(results[-1])
            evict_all(drop=True)
        return results

    assert f"ebbtide_test::early_liar_{honest_calls}" in check_against_stock(program).unproved


@pytest.mark.parametrize("honest_calls", [4, 7, 10])
def test_a_single_later_undeclared_write_is_an_error(honest_calls):
    operator, _ = liar(f"late_liar_{honest_calls}", honest_calls, lies=1)
    weight = rig.pattern(0.125).to(DEVICE)

    def read_it_in_turns():
        for _ in range(CALLS):
            operator(weight).cpu()
            evict_all(drop=False)

    with pytest.raises(RuntimeError, match="declar"), tight_session():
        read_it_in_turns()


@pytest.fixture(scope="module")
def square_in_triton():
    """An activation function in the manner of Liger's, which saves its input."""
    triton = pytest.importorskip("triton")
    global tl  # Triton looks for it there.
    import triton.language as tl

    @triton.jit
    def square(x, out, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, mask=at < count)
        tl.store(out + at, value * value, mask=at < count)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            square[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
            ctx.save_for_backward(x)
            return out

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    return Square.apply


@rig.hollow
def test_a_triton_kernels_input_is_recomputed_and_no_address_is_lent(square_in_triton):
    def program():
        x = rows().requires_grad_()
        loss = sum(square_in_triton((x * layer).sin()).sum() for layer in range(1, 3 * CALLS))
        loss.backward()
        return loss, x.grad

    stats = check_against_stock(program)
    assert stats.recomputed_bytes > CALLS * UNIT // 4
    assert (stats.revoked_addresses, stats.unproved) == (0, ())


@simulated
@rig.hollow
def test_four_bit_weights_are_copied_out_once_and_their_products_are_recomputed():
    bnb = pytest.importorskip("bitsandbytes")
    totals = []

    def program():
        layers = [bnb.nn.Linear4bit(2048, 2048, False, torch.bfloat16) for _ in range(6)]
        model = torch.nn.Sequential(*(each for one in layers for each in (one, torch.nn.SiLU())))
        model.to(DEVICE)
        gradients = []
        for step in range(4):
            x = torch.full((1024, 2048), step + 1.0, dtype=torch.bfloat16, device=DEVICE)
            loss = model(x.requires_grad_()).float().square().sum()
            evict_all(drop=True)
            loss.backward()
            gradients.append(x.grad.sum().cpu())
            if session := ebbtide.Session.get_active():
                totals.append(session.stats())
        assert len({float(each) for each in gradients}) == 4  # So the kernels have left their tags.
        return gradients

    stats = check_against_stock(program)
    weights, activation = 6 * 2 * MiB, 4 * MiB
    before, after = totals[-2:]
    assert after.swapped_in_bytes - before.swapped_in_bytes >= weights
    assert after.host_written_bytes - before.host_written_bytes <= 2 * activation
    assert after.recomputed_bytes - before.recomputed_bytes >= 6 * activation
    assert (stats.revoked_addresses, stats.unproved) == (0, ())


@rig.hollow
def test_inductors_kernels_and_products_are_recomputed():
    pytest.importorskip("triton")

    def layer(x, weight):
        return x + torch.nn.functional.gelu(x.tanh() @ weight).sin()

    compiled = torch.compile(layer, options={"compile_threads": 1})

    def program():
        x, weight = rows().requires_grad_(), rows().requires_grad_()
        for _ in range(CALLS):
            x = compiled(x, weight)
        evict_all(drop=True)
        x.sum().backward()
        return weight.grad.sum()

    stats = check_against_stock(program)
    assert stats.recomputed_bytes >= 2 * CALLS * UNIT // 4
    assert not stats.unproved
