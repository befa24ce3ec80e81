"""In a session, the manual controls bind or advise the planner, and the budget holds."""

import functools
import json

import by_hand
import pytest
import torch
import torch._dynamo  # A control would otherwise import its 150 MiB inside a tight session.
from by_hand import Calls, Policy, aten, products
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    is_dropped,
    is_swapped,
    pattern,
    soon,
    tight_session,
)

import ebbtide

MODEL = {"shape": (4096, 128), "depth": 12, "steps": 4}
ROOMY = 1024 * MiB
stock = functools.cache(functools.partial(by_hand.train, **MODEL))


@pytest.mark.parametrize("control", by_hand.CONTROLS)
def test_the_budget_holds_under_each_control(control):
    expected = stock()
    with tight_session(must_evict=control in by_hand.SWAPS):
        assert_bit_identical(by_hand.train(control, **MODEL), expected)


@pytest.mark.parametrize("control", by_hand.SWAPS)
def test_what_must_be_swapped_is_swapped_although_there_is_room(control):
    expected, least = stock(), (MODEL["depth"] - 2) * 2 * MiB

    def await_the_writes():  # Backward would withdraw those that have not started.
        soon(lambda: session.stats().spilled_bytes >= least)

    with tight_session(ROOMY) as session:
        actual = by_hand.train(control, **MODEL, after_forward=await_the_writes)
        last = session.stats().last_step
    assert_bit_identical(actual, expected)
    assert last.swapped_out_bytes >= least
    assert last.dropped_bytes == last.rescues == 0


def chain(x, answer, chosen, length=32):
    """Its first results are the ones that a planner would evict first."""
    for index in range(length):
        x = x * 1
        if index < chosen:
            yield x
        advised = index < chosen and answer is not None
        x = ebbtide.swap(torch.sin, x, policy_fn=lambda _: answer) if advised else x.sin()
    yield x


def evicted_in_each_step(answer, chosen):
    x = pattern().requires_grad_()
    expected = torch.autograd.grad([*chain(x, answer, 0)][-1].sum(), x)
    counts = []
    with tight_session(64 * MiB) as session:
        for _ in range(5):
            *saved, result = chain(x, answer, chosen)
            counts.append(sum(is_swapped(each) or is_dropped(each) for each in saved))
            del saved
            assert_bit_identical(torch.autograd.grad(result.sum(), x), expected)
            session.step()
    return counts


def test_what_must_be_saved_stays_while_anything_else_can_go():
    assert evicted_in_each_step(Policy.MUST_SAVE, 4) == [0] * 5


def test_what_had_better_be_saved_goes_less_often():
    assert sum(evicted_in_each_step(Policy.PREFER_SAVE, 4)) < sum(evicted_in_each_step(None, 4))


@pytest.mark.parametrize("answer", [Policy.MUST_SAVE, Policy.PREFER_SAVE])
def test_the_budget_outranks_it(answer):
    assert min(evicted_in_each_step(answer, 32)) > 8


def replayed_products(answer, room):
    def program():
        stack = by_hand.Stack(128, 12)
        stack.wrap(ebbtide.checkpoint_wrapper, policy_fn=products(answer))
        optimizer = torch.optim.SGD(stack.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            loss = stack(torch.randn(MODEL["shape"])).mean()
            with Calls() as calls:
                loss.backward()
            optimizer.step()
        counts.append(calls.counts[aten.addmm.default])
        return dict(stack.state_dict())

    counts = []
    check_against_stock(program, room, must_evict=False)
    return counts[-1]


def test_a_preference_to_recompute_yields_to_spare_room():
    assert replayed_products(Policy.MUST_RECOMPUTE, ROOMY) == 12
    assert replayed_products(Policy.PREFER_RECOMPUTE, ROOMY) == 0
    assert replayed_products(Policy.PREFER_RECOMPUTE, 36 * MiB) == 12


def test_a_result_that_was_kept_unasked_may_be_changed_in_place():
    def program():
        x = pattern().view(1024, 1024).requires_grad_()
        for _ in range(4):
            function = lambda: torch.addmm(x[0], x, x).add_(x).relu_().sin()  # noqa: E731
            ebbtide.checkpoint(function, policy_fn=[]).sum().backward()
            if session := ebbtide.Session.get_active():
                session.step()
        return x.grad

    check_against_stock(program, ROOMY, must_evict=False)


def test_a_trace_records_the_policy(tmp_path):
    with tight_session(ROOMY) as session:
        by_hand.train("swap_wrapper", **{**MODEL, "depth": 3})
        session.save_trace(tmp_path / "trace.json")
    assert '"MUST_SWAP"' in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


def test_a_graph_outlives_the_start_or_the_end_of_a_session():
    x = pattern().requires_grad_()

    def forward(call=ebbtide.swap):
        return call(lambda: [*chain(x, None, 0, 16)][-1].sum())

    expected = torch.autograd.grad(forward(lambda function: function()), x)
    before = forward()
    with tight_session():
        inside = forward()
        assert_bit_identical(torch.autograd.grad(before, x), expected)
    assert_bit_identical(torch.autograd.grad(inside, x), expected)
