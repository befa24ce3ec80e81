"""What a saved trace, and torch.profiler, say of a step."""

import collections
import contextlib
import gc
import linecache
import weakref

import pytest
import torch
from models import Scored, mlp, noise
from recorded import record, record_family, sites_of
from support import MiB, tight_session
from torch import nn

import ebbtide
from ebbtide import planning


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.json"


@pytest.fixture
def roomy():
    with contextlib.closing(ebbtide.Session("64GiB", device="cpu")) as session:
        yield session


def saved_by(session, path):
    session.save_trace(path)
    return planning.load_trace(path)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([nn.Linear(256, 256)])

    def forward(self, x):
        x = self.parts[0](x)
        return nn.Sigmoid()(x.sin())


def test_an_operator_has_its_phase_module_and_line_in_both_passes(roomy, path):
    model = nn.Sequential(Block(), Block())
    optimizer = torch.optim.SGD(model.parameters())
    with roomy:
        model(torch.randn(256, 256)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    saved = saved_by(roomy, path)

    def described(name):
        return [(run.phase, site.module) for run, site in sites_of(saved, name)]

    assert described("aten::addmm") == [("forward", f"Sequential.{i}.parts.0") for i in (0, 1)]
    assert described("aten::sigmoid") == [("forward", f"Sequential.{i}.(Sigmoid)") for i in (0, 1)]
    assert described("aten::cos") == [("backward", "Sequential.1"), ("backward", "Sequential.0")]
    assert described("aten::mm")[0] == ("backward", "Sequential.1.parts.0")
    assert described("aten::mul_") == [("other", None)] * 2
    assert described("aten::add_")[-2:] == [("optimizer", None)] * 2
    for name, text in [("aten::addmm", "self.parts[0](x)"), ("aten::cos", "x.sin()")]:
        assert all(text in linecache.getline(at.file, at.line) for _, at in sites_of(saved, name))


def test_micro_batches_and_chunks_are_told_apart_in_an_interleaved_schedule(roomy, path):
    chunks = [Block(), Block()]
    order = [(0, 0), (0, 1), (1, 0), (0, 2), (1, 1), (1, 2)]
    with roomy:
        losses = {key: nn.MSELoss()(chunks[key[0]](x := torch.rand(256, 256)), x) for key in order}
        for key in sorted(order):
            losses[key].backward()
    saved = saved_by(roomy, path)
    for name, expected in [("sin", order), ("mse_loss", order), ("cos", sorted(order))]:
        runs = sites_of(saved, f"aten::{name}")
        assert [(run.chunk, run.micro_batch) for run, _ in runs] == expected


def test_recording_keeps_no_module_and_no_input_alive(roomy):
    gc.disable()
    try:
        with roomy, torch.no_grad():
            model, batch = Block(), torch.rand(256, 256)
            model(batch)
            references = [weakref.ref(model), weakref.ref(batch)]
            del model, batch
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options",
    [{"recompute": False}, {"disk_budget": 0}],
    ids=["swapping", "recomputing"],
)
def test_the_events_add_up_to_the_statistics(path, options):
    saved, counters = record_family(path, "convolutional", **options)
    run, sizes = saved.run, collections.Counter()
    for event in run.events:
        sizes[event.activity] += event.size
        assert event.asked <= event.start <= event.end <= run.seconds
    assert sizes["swap_out"] == counters.swapped_out_bytes
    assert sizes["swap_in"] == counters.swapped_in_bytes
    assert sizes["drop"] == counters.dropped_bytes
    assert sizes["rebuild"] == counters.recomputed_bytes
    assert (run.step, run.peak_bytes, run.error) == (3, counters.peak_bytes, None)
    assert all(a.allocated_bytes <= a.reserved_bytes <= saved.budget_bytes for a in run.operators)
    assert max(each.allocated_bytes for each in run.operators) > run.overhead_bytes + 24 * MiB
    planned = {each.storage for each in (*saved.plan.swaps, *saved.plan.drops)}
    evicted = [e for e in run.events if e.activity in ("swap_out", "drop") and e.reason == "plan"]
    assert {event.storage for event in evicted if event.asked >= 0} <= planned
    assert evicted


def test_a_trace_holds_no_tensor_values(path):
    record(path, Scored(mlp(256, 1024, 8)), lambda: torch.full((1024, 256), 0.7182817459106445))
    assert "718281" not in path.read_text()


def test_what_follows_the_last_step_does_not_take_its_place(roomy, path):
    with roomy:
        torch.rand(MiB).sin()
        roomy.step()
        torch.rand(MiB).cos()
    assert saved_by(roomy, path).trace.operators[-1].name == "aten::sin"


def test_a_step_that_is_refused_is_saved_with_its_error_until_another_ends(path):
    with tight_session(must_evict=False) as session:
        torch.rand(MiB).sin()
        session.step()
        with pytest.raises(ebbtide.BudgetError) as refusal, contextlib.ExitStack() as stack:
            stack.callback(session.__enter__)
            stack.push(session)
            torch.ones(10 * MiB).cumsum(0)
        saved = saved_by(session, path)
        assert saved.run.error == str(refusal.value)
        assert saved.run.smallest_budget_bytes >= refusal.value.needed_bytes
        assert saved.trace.operators[-1].name == "aten::cumsum"
        assert saved.run.sites[saved.run.operators[-1].site].file == __file__
        del refusal
        torch.rand(MiB).sin()
        session.step()
        assert saved_by(session, path).run.error is None


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"recompute": False}, {"swap_out", "swap_in", "stall"}),
        ({"disk_budget": 0}, {"drop", "replay"}),
    ],
)
def test_swaps_and_replays_appear_in_the_profiler(options, names):
    model, batch = Scored(mlp(256, 1024, 4)), noise(2048, 256)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile, tight_session(72 * MiB, **options):
        model(batch()).backward()
    found = {event.key: event for event in profile.key_averages()}
    assert {f"ebbtide::{name}" for name in names} <= found.keys()
    if "replay" in names:
        replays = [event for event in profile.events() if event.name == "ebbtide::replay"]
        assert any(part.name.startswith("aten::") for each in replays for part in each.cpu_children)
