"""Row-wise chains that do not fit run in blocks, and their results are never whole."""

import contextlib
import ctypes
import functools
import hashlib
import os
import threading

import pytest
import torch
from losses import LOSSES, cross_entropy, train_head
from support import (
    MiB,
    array_at,
    assert_bit_identical,
    blocks_forced,
    check_against_stock,
    is_dropped,
    pattern,
    tight_session,
    unannounced_address,
)
from torch.nn import functional as F

import ebbtide
from ebbtide import planning

TOKENS, WORDS = 512, 16384
LOGITS = TOKENS * WORDS * 4
ROOM = 55 * MiB  # For the logits, but not for two of them.
NEED_A_DISK = ("distillation", "distillation_summed_at_once")  # They have two sets of logits.


@pytest.fixture(scope="module", autouse=True)
def _loaded_code():
    """So that it is no part of the room."""
    for loss in LOSSES.values():
        train_head(loss, 64, 1024)
        train_head(loss, 64, 1024, dtype=torch.bfloat16)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_trains_in_less_than_twice_its_logits(name):
    program = functools.partial(train_head, LOSSES[name], TOKENS, WORDS)
    disk = "auto" if name in NEED_A_DISK else 0
    stats = check_against_stock(program, ROOM, must_evict=False, disk_budget=disk)
    assert stats.last_step.sliced_bytes >= 2 * LOGITS
    assert stats.unproved == ()


@pytest.mark.parametrize("name", ["shifted", "soft_capped", "preference", "entropy"])
def test_16_bit_logits_of_odd_sizes_train_in_less_than_their_cast(name):
    program = functools.partial(train_head, LOSSES[name], 2 * 397, 16_411, dtype=torch.bfloat16)
    stats = check_against_stock(program, 46 * MiB, must_evict=False, disk_budget=0)
    assert stats.last_step.sliced_bytes > 2 * 397 * 16_411 * 4


@pytest.mark.long
@pytest.mark.parametrize("name", LOSSES)
def test_256_mib_of_logits_train_in_440(name):
    program = functools.partial(train_head, LOSSES[name], 1024, 65536)
    assert check_against_stock(program, 440 * MiB, must_evict=False).sliced_bytes > 512 * MiB


def test_logits_that_the_program_holds_stay_as_they_were():
    kept = []

    def loss(logits, labels, teacher):
        kept[:] = [logits.detach()]
        return cross_entropy(logits, labels, teacher)

    def program():
        return train_head(loss, TOKENS, WORDS, steps=1), kept.pop().sum(0)

    stats = check_against_stock(program, ROOM)
    assert stats.sliced_bytes > 0
    assert stats.swapped_in_bytes > 0


def test_a_second_backward_pass_finds_the_logits_again():
    def loss(logits, labels, teacher):
        value = cross_entropy(logits, labels, teacher)
        value.backward(retain_graph=True)
        return value

    assert check_against_stock(lambda: train_head(loss, TOKENS, WORDS), ROOM).sliced_bytes > 0


def test_a_gated_layer_and_its_norm_run_in_blocks_at_a_long_context():
    def program():
        x = torch.randn(1, 8191, 64).bfloat16().requires_grad_()
        gate, up, down = (
            torch.randn(1027, 64).div(8).bfloat16().requires_grad_() for _ in range(3)
        )
        hidden = (F.silu(F.linear(x, gate)) * F.linear(x, up)).float()
        normed = hidden * hidden.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()
        (normed.bfloat16() @ down).float().square().mean().backward()
        return x.grad, gate.grad, up.grad, down.grad

    assert check_against_stock(program, 44 * MiB).sliced_bytes > 8 * 8191 * 1027 * 4


def deferred(source):
    """24 MiB in float32, which with its source is more than ROOM's share for one operator."""
    result = source.float().mul(3).sub(source)
    assert not ebbtide.Session.get_active() or is_dropped(result)
    return result


def source():
    return pattern(24).view(768, -1).mul(1)


def on_a_thread(tensor):
    found = []
    thread = threading.Thread(target=lambda: found.append(tensor.sum(0)))
    thread.start()
    thread.join()
    return found


ACCESSES = {
    "a sum of all": lambda x: x.sum(),
    "a column": lambda x: x[:, 5].clone(),
    "its transpose": lambda x: x.t().amax(-1),
    "an element": lambda x: x[700, 9].item(),
    "a list": lambda x: x[3].tolist(),
    "numpy": lambda x: float(x.numpy()[::7].sum()),
    "an address": lambda x: ctypes.string_at(x.data_ptr() + 4096, 64),
    "no notice": lambda x: array_at(unannounced_address(x), x)[::4097].tobytes(),
    "another type": lambda x: x.view(torch.int16).amax(-1),
    "a write to a part": lambda x: (x[5:9].zero_(), x.amax(-1))[1],
    "a write to all": lambda x: x.mul_(2).tanh_().amax(-1),
    "another thread": on_a_thread,
}


@pytest.mark.parametrize("access", ACCESSES)
def test_any_access_to_a_deferred_tensor_gets_its_bytes(access):
    check_against_stock(lambda: ACCESSES[access](deferred(source())), ROOM, must_evict=False)


CHANGES = {
    "an operator": lambda x: x.zero_(),
    "numpy": lambda x: x.numpy().fill(0),
    "death": lambda x: x.set_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_deferred_tensor_keeps_its_value_when_its_inputs_change(change):
    def program():
        large, scale = source(), torch.full((768, 1), 2.0)
        result = deferred(large) * scale
        CHANGES[change](large)
        scale.zero_()
        return result.amax(-1), result.sum()

    check_against_stock(program, ROOM, must_evict=False)


def spent_leaf(others=0):
    """A deferred tensor, whose input has no recipe and no other holder, and other results of it."""
    leaf = torch.rand(1024, 8192, generator=torch.Generator().manual_seed(0))
    bias = torch.ones(1, requires_grad=True)
    return [(leaf[:, :width] + bias).detach() for width in (8192, *[3072] * others)]


def test_what_was_made_from_an_input_survives_its_being_overwritten():
    def program():
        large, *others = spent_leaf(others=1)
        if ebbtide.Session.get_active():
            ebbtide._engine.stress.push_out(drop=False)
            assert is_dropped(large)
        # So that loading the input needs the room of the other result, which is cheap to drop.
        others += [others[0].sum(0), pattern(12), pattern(12)]
        return large @ torch.ones(8192, 8), [each.sum(0) for each in others]

    check_against_stock(program, ROOM, disk_bandwidth="400MB/s")


def test_a_build_that_is_refused_leaves_the_input_that_it_would_have_overwritten():
    expected = spent_leaf()[0].amax(-1)
    with tight_session(ROOM, must_evict=False, disk_budget=0):
        [large] = spent_leaf()
        assert is_dropped(large)
        ballast = []
        with contextlib.suppress(ebbtide.BudgetError):
            while True:
                ballast.append(torch.ones(MiB // 2, dtype=torch.uint8))
        with pytest.raises(ebbtide.BudgetError):
            large.sum()
        ballast.clear()
        assert_bit_identical(large.amax(-1), expected)


def test_labels_with_a_numpy_view_from_before_the_session():
    labels = torch.randint(512, (16384,))
    view = labels.numpy()

    def program():
        return F.nll_loss(pattern(32).view(16384, -1).mul(2).log_softmax(-1), labels), view[-1]

    with tight_session(ROOM, must_evict=False) as session:
        actual = program()
    assert_bit_identical(actual, program())
    assert session.stats().sliced_bytes > 0


def test_a_forked_child_recomputes_an_input_that_has_changed():
    def program():
        leaf = source().requires_grad_().sin()
        result = deferred(leaf.detach())
        leaf.add_(1)
        return result

    expected = program().amax(-1)
    with tight_session(4 * ROOM, must_evict=False) as session, blocks_forced():
        result = program()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            with tight_session(4 * ROOM, must_evict=False), blocks_forced():
                assert_bit_identical(result.amax(-1), expected)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert session.stats().sliced_bytes > 0


def test_many_older_tensors_are_not_copied_past_the_budget_to_defer_their_join():
    parts = [pattern(2, seed).view(-1, 8) for seed in range(20)]
    with tight_session(ROOM - 40 * MiB, must_evict=False), pytest.raises(ebbtide.BudgetError):
        torch.cat(parts, 1)


def test_recipes_do_not_pile_up_without_gradients():
    older = pattern(1).view(256, -1)
    with tight_session(must_evict=False), blocks_forced(), torch.no_grad():
        first = result = torch.zeros_like(older)
        for _ in range(200):  # Each keeps a copy of `older`.
            result = result + older
            result.sum()
        assert not first.any()


def test_a_chain_keeps_the_thread_count_that_it_was_made_with():
    def program():
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(3)
            result = F.silu(pattern(24)[:-5].mul(9))
            torch.set_num_threads(1)
            return hashlib.sha256(result.numpy()).digest()
        finally:
            torch.set_num_threads(threads)

    assert check_against_stock(program, ROOM, must_evict=False).sliced_bytes > 0


@pytest.mark.parametrize("access", ["a sum of all", "numpy", "a list"])
def test_an_access_that_needs_too_large_a_tensor_whole_is_refused_and_loses_nothing(access):
    column, row = torch.rand(4096, 1), torch.rand(8192)
    expected = (column * row).amax(-1)
    with tight_session(ROOM, must_evict=False):
        product = column.expand(-1, 8192) * row
        with pytest.raises(ebbtide.BudgetError, match=r"128\.00 MiB|1\d\d\.\d\d MiB at once"):
            ACCESSES[access](product)
        assert_bit_identical(product.amax(-1), expected)


def test_a_deferred_tensor_outlives_its_session():
    expected = deferred(source())
    with tight_session(ROOM, must_evict=False):
        actual = deferred(source())
    assert_bit_identical(actual, expected)


def test_a_bad_label_is_the_same_error_in_blocks():
    with tight_session(ROOM, must_evict=False), pytest.raises(IndexError, match="out of bounds"):
        train_head(lambda z, y, _: cross_entropy(z, y + WORDS, None), TOKENS, WORDS)


def test_nothing_runs_in_blocks_in_a_roomy_budget_or_without_recomputing():
    program = functools.partial(train_head, cross_entropy, TOKENS, WORDS)
    assert check_against_stock(program, 8 * LOGITS, must_evict=False).sliced_bytes == 0
    with pytest.raises(ebbtide.BudgetError, match="log_softmax"):
        check_against_stock(program, ROOM, recompute=False)


def test_the_planner_defers_a_loss_that_fits_where_that_is_faster_than_swapping():
    def train():
        hidden = torch.nn.Parameter(torch.randn(TOKENS, 32))
        head = torch.nn.Parameter(torch.randn(WORDS, 32))
        state = [pattern(8, seed).mul(1) for seed in range(10)]
        sliced = []
        for _ in range(3):
            F.cross_entropy(hidden @ head.t(), torch.arange(TOKENS)).backward()
            for each in state:
                each.add_(1)
            if session := ebbtide.Session.get_active():
                session.step()
                sliced.append(session.stats().last_step.sliced_bytes)
        return (hidden.grad, head.grad), sliced

    torch.manual_seed(0)
    expected, _ = train()
    with tight_session(5 * LOGITS, disk_bandwidth="300MB/s") as session:
        torch.manual_seed(0)
        actual, sliced = train()
    assert_bit_identical(actual, expected)
    assert sliced[0] == 0
    assert sliced[-1] >= 2 * LOGITS
    assert session.stats().last_step.swapped_out_bytes < LOGITS


@contextlib.contextmanager
def traced(room, path):
    with tight_session(room, must_evict=False) as session:
        yield session
        session.save_trace(path)


def test_a_trace_says_what_ran_in_blocks_and_is_planned_within_its_limit(tmp_path):
    with traced(ROOM, tmp_path / "step.json") as session:
        train_head(cross_entropy, TOKENS, WORDS, steps=3)
    saved = planning.load_trace(tmp_path / "step.json")
    in_blocks = {each.name for each in saved.trace.operators if each.in_blocks}
    assert in_blocks == {"aten::nll_loss_forward", "aten::_log_softmax_backward_data"}
    assert saved.run.sliced_bytes == session.stats().last_step.sliced_bytes == 2 * LOGITS
    plan = planning.make_plan(saved.trace, saved.limits)
    assert (
        planning.simulate(saved.trace, saved.limits, plan).peak_bytes <= saved.limits.memory_bytes
    )


def test_a_roomy_trace_predicts_the_budget_that_blocks_allow(tmp_path):
    from ebbtide._trace.forecast import Forecaster

    with traced(8 * LOGITS, tmp_path / "step.json"):
        train_head(cross_entropy, TOKENS, WORDS, steps=3)
    saved = planning.load_trace(tmp_path / "step.json")
    forecaster = Forecaster(saved)
    smallest = forecaster.smallest_budget(saved.limits)
    room = smallest - (saved.budget_bytes - saved.limits.memory_bytes)
    assert LOGITS < room < 2.5 * LOGITS
    tight, roomy = forecaster.predict([smallest, saved.budget_bytes], saved.limits, smallest)
    assert (tight.sliced_bytes, roomy.sliced_bytes) == (2 * LOGITS, 0)
    check_against_stock(lambda: train_head(cross_entropy, TOKENS, WORDS), room, must_evict=False)
