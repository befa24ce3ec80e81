"""The benchmark's method: how jobs take turns, and how figures become verdicts."""

import functools
import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import optimum, plot
from benchmarks.__main__ import select
from benchmarks.digest import digest_state
from benchmarks.heat import pack, run_heat
from benchmarks.job import ROOT, TUNED_MALLOC, Command, JobError, started, take_turns
from benchmarks.measure import Bench
from benchmarks.progress import Progress
from benchmarks.report import Summary
from benchmarks.results import (
    Failure,
    ForecastResult,
    PlanningTime,
    PlanQuality,
    RaceResult,
    Row,
    Run,
    Spread,
    StockMemory,
    only,
)
from benchmarks.run_cache import RunCache
from benchmarks.suite import CASES, CHECKPOINT, ENTRIES, STOCK, SWEEP
from benchmarks.targets import judge
from benchmarks.traces import MiB, largest_need, roomy_peak, small_trace, transformer_trace
from benchmarks.workloads import WORKLOADS
from ebbtide.planning import Limits, Operator, Storage, Trace, make_plan, simulate

WORKER = """
import os, sys, threading, time
from benchmarks.protocol import serve

ticks = []

def tick():
    while True:
        time.sleep(0.001)
        ticks.append(time.monotonic())

def reports():
    threading.Thread(target=tick, daemon=True).start()
    yield {}
    while True:
        start = time.monotonic()
        exec(sys.argv[1])
        yield {"span": [start, time.monotonic()], "ticks": ticks[:],
               "tunables": os.environ.get("GLIBC_TUNABLES")}

serve(reports(), int(sys.argv[-1]))
"""

TRAINER = """
import itertools, sys, time
from benchmarks.protocol import serve

def reports():
    yield {}
    for step in itertools.count(1):
        exec(sys.argv[1])
        yield {"loss": 1 / step, "base_bytes": 1, "peak_bytes": 2, "stats": None,
               "prediction": None, "digests": {"weights": "a"}}

serve(reports(), int(sys.argv[-1]))
"""


def worker(step: str = "time.sleep(0.02)", *, tuned_malloc: bool = False) -> Command:
    return Command(label="worker", arguments=("-c", WORKER, step), tuned_malloc=tuned_malloc)


def trainer(label: str, step: str) -> Command:
    return Command(label=label, arguments=("-c", TRAINER, step))


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def run_of(step_seconds: list[float], **changes: object) -> Run:
    run = Run(
        base_bytes=100,
        peak_bytes=500,
        step_seconds=step_seconds,
        losses=[2.0, 1.0],
        digests={"weights": "a", "rng": "b"},
    )
    return replace(run, **changes)


def row_of(case: str, *, peak_bytes: int, ratio: float, moved_bytes: int = 0) -> Row:
    stock = StockMemory(base_bytes=100, growth_bytes=400)
    stats = {"swapped_out_bytes": moved_bytes, "swapped_in_bytes": 0, "dropped_bytes": 0}
    return Row(
        workload="tiny",
        case=case,
        stock=stock,
        budget_bytes=stock.budget_for(CASES[case].share),
        peak_bytes=peak_bytes,
        share=stock.share_of(peak_bytes),
        first_step_seconds=1.0,
        ratio=Spread(median=ratio, low=ratio, high=ratio),
        took_turns=True,
        differences=[],
        run=run_of([ratio] * 3, total_stats=stats),
        baseline=run_of([1.0] * 3),
        session_options=dict(CASES[case].session_options),
    )


def spread(ratio: float) -> Spread:
    return Spread(median=ratio, low=ratio, high=ratio)


def race_of(name: str, *ratios: float) -> RaceResult:
    rivals = [rival.name for rival in ENTRIES[name].rivals]
    return RaceResult(
        workload="tiny",
        case=name,
        ratios=dict(zip(rivals, map(spread, ratios), strict=True)),
        left_out=[],
        took_turns=True,
    )


def forecast_of(*, peak_bytes: int, ratio: float) -> ForecastResult:
    """A prediction for a run that peaked at 1000 bytes, and took 1.2 times a roomy one."""
    return ForecastResult(
        workload="tiny",
        case="predict-quarter",
        predicted_peak_bytes=peak_bytes,
        peak_bytes=1000,
        predicted_ratio=ratio,
        ratio=spread(1.2),
        took_turns=True,
    )


def timing_of(operators: int, seconds: float, *, fits: bool = True) -> PlanningTime:
    return PlanningTime(
        disk="none",
        nominal_operators=operators,
        operators=operators,
        seconds=seconds,
        fits=fits,
        simulated_ratio=1.1,
    )


def quality_of(planned: float | None, bound: float | None) -> PlanQuality:
    return PlanQuality(
        seed=0,
        operators=20,
        disk="slow",
        memory_bytes=100,
        roomy_seconds=1.0,
        planned_seconds=planned,
        bound_seconds=bound,
        is_proved=True,
    )


def one_gap_trace() -> Trace:
    """Room for 4 MiB forces storage 1 (2 MiB) out during operator 3. Each operator takes 1 s.

    Its input is freed, so rebuilding it takes two replays, of 0.25 s each.
    """
    operators = [
        Operator(name="source", seconds=1, creates=(0,), replay_seconds=0.25),
        Operator(name="make", seconds=1, reads=(0,), creates=(1,), replay_seconds=0.25),
        Operator(name="idle", seconds=1),
        Operator(name="crowd", seconds=1, scratch_bytes=2 * MiB, fixed_bytes=MiB),
        Operator(name="idle", seconds=1),
        Operator(name="use", seconds=1, reads=(1,)),
    ]
    storages = [
        Storage(size=MiB, born=0, freed=2, droppable=True),
        Storage(size=2 * MiB, born=1, freed=6, droppable=True),
    ]
    return Trace(operators=operators, storages=storages)


@pytest.fixture
def fastest_step():
    return functools.partial(optimum.fastest_step, seconds=5)


def tiny_bench(folder: Path, *, memory_limit_bytes: int = 2**34) -> Bench:
    return Bench(
        workload=WORKLOADS["tiny"],
        steps=3,
        memory_limit_bytes=memory_limit_bytes,
        progress=Progress(),
        cache=RunCache(folder),
        reuse_stock=True,
    )


def test_jobs_alternate_and_each_is_charged_for_its_whole_turn():
    with started(worker(), worker()) as jobs:
        turns = list(itertools.chain.from_iterable(take_turns(jobs, 3)))
    edges = [edge for turn in turns for edge in turn.report["span"]]
    assert len(turns) == 6
    assert edges == sorted(edges)
    assert all(turn.seconds >= turn.report["span"][1] - turn.report["span"][0] for turn in turns)


def test_an_idle_jobs_background_thread_gets_no_time():
    with started(worker(), worker()) as jobs:
        rounds = list(take_turns(jobs, 4))
    ticks = rounds[-1][0].report["ticks"]
    other_spans = [other.report["span"] for _, other in rounds]
    assert ticks
    assert not [tick for tick in ticks for start, end in other_spans if start < tick < end]


def test_only_a_tuned_job_gets_malloc_settings(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=1")
    with started(worker(tuned_malloc=True), worker()) as jobs:
        assert [job.take_turn().report["tunables"] for job in jobs] == [TUNED_MALLOC, None]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("raise MemoryError('too small')", "MemoryError: too small"),
        ("os._exit(3)", "status 3"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
    ],
)
def test_a_failing_job_gives_its_cause_and_leaves_no_process(step, message):
    with pytest.raises(JobError, match=message), started(worker(), worker(step)) as jobs:
        list(take_turns(jobs, 2))
    assert not any(is_alive(job.pid) for job in jobs)


def test_a_stopped_job_dies_with_a_killed_harness():
    harness = (
        "import os; from benchmarks.job import Command, Job\n"
        f"job = Job({worker()!r}); job.wait_until_stopped()\n"
        "print(job.pid, flush=True); os.kill(os.getpid(), 9)"
    )
    with subprocess.Popen([sys.executable, "-c", harness], cwd=ROOT, stdout=subprocess.PIPE) as run:
        pid = int(run.stdout.readline())
    deadline = time.monotonic() + 10
    while is_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    if is_alive(pid):
        os.kill(pid, 9)
        pytest.fail("the job outlived its harness")


def test_a_share_is_a_fraction_of_growth_above_imports():
    stock = run_of([]).memory
    assert stock.budget_for(0.25) == 200
    assert stock.share_of(300) == 0.5


def test_the_ratio_is_the_median_of_paired_steps_after_warm_up():
    ratio = run_of([90, 90, 3, 2, 16]).ratio_to(run_of([1, 1, 1, 2, 8]))
    assert ratio == Spread(median=2, low=1, high=3)


def test_differences_are_named():
    changed = run_of([], losses=[2.0, 1.5], digests={"weights": "a", "rng": "c"})
    assert changed.differences_from(run_of([])) == ["losses", "rng"]


def test_digests_tell_apart_values_that_compare_equal():
    model = torch.nn.BatchNorm1d(2)
    before = digest_state(model)
    model.running_mean.neg_()  # To negative zero.
    assert [part for part, value in digest_state(model).items() if value != before[part]] == [
        "buffers"
    ]


@pytest.mark.parametrize(
    ("result", "missed"),
    [
        (row_of("quarter", peak_bytes=200, ratio=1.10), []),
        (row_of("quarter", peak_bytes=201, ratio=1.0), ["peak at most 200 B"]),
        (row_of("quarter", peak_bytes=200, ratio=1.11), ["step at most 1.10x"]),
        (row_of("roomy", peak_bytes=500, ratio=1.0, moved_bytes=1), ["no byte moved"]),
        (Failure(workload="tiny", case="quarter", error="BudgetError"), ["runs"]),
        (Failure(workload="tiny", case="compile", error="no compiler"), []),
        (Failure(workload="tiny", case="checkpoint-peak", error="BudgetError"), ["runs"]),
        (Failure(workload="planner", case="plan-quality", error="no highspy"), ["runs"]),
        (row_of("disk-0.05", peak_bytes=200, ratio=1.36), ["step at most 1.35x"]),
        (race_of("versus-checkpoint", 0.90), []),
        (race_of("versus-checkpoint", 0.91), ["step at most 0.90x checkpoint"]),
        (
            replace(row_of("quarter", peak_bytes=200, ratio=1.0), run=run_of([1.6, 9, 1])),
            ["first step at most 1.5x a later one"],
        ),
        (race_of("sweep-1", 0.5, 1.03), []),
        (race_of("sweep-1", 0.5, 1.04), ["step at most 1.03x the better rival"]),
        (forecast_of(peak_bytes=971, ratio=1.31), []),
        (forecast_of(peak_bytes=969, ratio=1.07), ["peak within 3%", "ratio within 10%"]),
    ],
)
def test_missed_targets_are_reported(result, missed):
    verdicts = judge([result], ENTRIES)
    assert [verdict.target for verdict in verdicts if not verdict.met] == missed
    summary = Summary(machine={}, steps=3, results=[result], verdicts=verdicts)
    assert str(summary).count("MISSED") == len(missed)
    assert json.loads(summary.to_json())["results"][0]["case"] == result.case


@pytest.mark.parametrize(
    ("results", "missed"),
    [
        ([race_of(race.name, 0.5, 1.0) for race in SWEEP], ["at some cap"]),
        ([race_of(race.name, 0.5, 0.9 if race is SWEEP[1] else 1.0) for race in SWEEP], []),
        ([timing_of(10_000, 0.5), timing_of(100_000, 9.0)], []),
        ([timing_of(10_000, 1.5), timing_of(100_000, 50.0)], ["under 1 s", "at most 2x"]),
        ([timing_of(1_000, 0.1, fits=False)], ["plans fit"]),
        ([quality_of(1.15, 1.1), quality_of(None, None)], []),
        ([quality_of(1.16, 1.1)], ["within 5%"]),
        ([quality_of(None, 1.1)], ["fits wherever"]),
    ],
)
def test_targets_over_several_results_are_reported(results, missed):
    verdicts = judge(results, ENTRIES)
    targets = [verdict.target for verdict in verdicts if not verdict.met]
    assert all(part in target for part, target in zip(missed, targets, strict=True))
    summary = Summary(machine={}, steps=3, results=results, verdicts=verdicts)
    assert str(summary).count("MISSED") == len(missed)
    assert len(json.loads(summary.to_json())["results"]) == len(results)


@pytest.mark.parametrize("bound", [1.1, None])
def test_a_plan_that_beats_its_lower_bound_fails_the_command(bound):
    results = [quality_of(1.09, bound)]
    verdicts = judge(results, ENTRIES)
    assert any(not verdict.met and not verdict.is_advisory for verdict in verdicts)
    assert "BEATS" in str(Summary(machine={}, steps=3, results=results, verdicts=verdicts))


def test_a_case_runs_on_its_own_workloads_unless_others_are_named():
    def names(workloads, cases):
        chosen = select(workloads, cases)
        return {workload: [entry.name for entry in chosen[workload]] for workload in chosen}

    assert names(None, None)["mixtral"] == ["quarter", "roomy"]
    assert list(names(None, ["quarter"]))[:6] == [
        "llama",
        "gpt2",
        "resnet50",
        "vit",
        "bert",
        "mixtral",
    ]
    assert "llama-1b" not in names(None, None)
    assert names(None, ["sweep"]) == {"llama": ["sweep-0.05", "sweep-0.2", "sweep-1", "sweep-4"]}
    assert names(None, ["disk-0.05", "hook"]) == {"llama": ["disk-0.05"]}
    assert names(["vit"], ["no-disk", "no-disk"]) == {"vit": ["no-disk"]}
    assert names(None, ["plan-quality"]) == {}


@pytest.mark.parametrize(
    ("room", "heats"), [(5, [[1, 2, 0, 3]]), (3, [[1, 2, 0], [3]]), (0, [[1, 0], [2], [3]])]
)
def test_cases_share_a_heat_as_far_as_memory_allows(room, heats):
    groups = [["a"], ["a", "b"], ["c", "b"], ["d"]]
    assert pack(groups, dict.fromkeys("abcd", 1), room) == heats


def test_a_heat_goes_on_without_a_job_that_fails_or_falls_far_behind():
    pacer = trainer("pacer", "time.sleep(0.3)")
    slow = trainer("slow", "time.sleep(2)")
    cold = trainer("slow to warm up", "time.sleep(2 if step <= 2 else 0)")
    failing = trainer("failing", "assert step < 2")
    runs = run_heat(
        [pacer, slow, cold, failing],
        steps=5,
        progress=Progress(),
        pacers={slow: pacer, cold: pacer, failing: pacer},
    )
    assert isinstance(runs[failing], JobError)
    assert [len(runs[job].step_seconds) for job in (pacer, slow, cold)] == [5, 3, 5]
    assert [runs[job].left_out for job in (pacer, slow, cold)] == [False, True, False]
    assert runs[pacer].ratio_to(runs[slow]).median < 0.5
    assert runs[slow].differences_from(runs[pacer]) == []
    assert runs[slow].differences_from(replace(runs[pacer], losses=[0.0] * 5)) == ["losses"]


@pytest.mark.parametrize(("memory_limit_bytes", "with_stock"), [(2000, True), (800, False)])
def test_rivals_take_turns_even_where_stock_has_no_room_beside_them(
    tmp_path, monkeypatch, memory_limit_bytes, with_stock
):
    heats = []

    def pretend(commands, **_):
        heats.append([command.label for command in commands])
        seconds = {"tuned checkpoint": 2.0, "checkpoint-peak": 1.5}
        return {
            command: run_of(
                [seconds.get(command.label, 1.0)] * 3,
                peak_bytes={"checkpoint": 300, "tuned checkpoint": 400}.get(command.label, 500),
            )
            for command in commands
        }

    monkeypatch.setattr("benchmarks.measure.run_heat", pretend)
    entries = [CHECKPOINT, ENTRIES["versus-checkpoint"]]
    results = list(tiny_bench(tmp_path, memory_limit_bytes=memory_limit_bytes).measure(entries))
    rivals = ["checkpoint-peak", "tuned checkpoint"]
    timed = [["tuned stock", *rivals]] if with_stock else [["tuned stock"], rivals]
    assert heats == [["stock"], ["checkpoint"], *timed]
    assert [row.budget_bytes for row in only(Row, results)] == [300, None]
    assert [row.took_turns for row in only(Row, results)] == [with_stock] * 2
    [race] = only(RaceResult, results)
    assert race.took_turns
    assert race.ratios == {"checkpoint": spread(0.75)}

    heats.clear()
    list(tiny_bench(tmp_path, memory_limit_bytes=memory_limit_bytes).measure(entries))
    assert heats == timed


def test_a_run_is_not_reused_for_a_changed_workload_or_another_case(tmp_path):
    cache, workload, run = RunCache(tmp_path), WORKLOADS["tiny"], run_of([1.0])
    cache.save(workload, STOCK, run)
    assert cache.load(workload, STOCK) == run
    assert cache.load(workload, CHECKPOINT) is None
    assert cache.load(replace(workload, config={}), STOCK) is None


@pytest.mark.long
def test_real_workers_agree_and_a_failed_case_is_only_a_row(tmp_path):
    broken = replace(CASES["roomy"], session_options={"no_such_option": 1})
    failure, row = tiny_bench(tmp_path).measure([broken, STOCK])
    assert isinstance(failure, Failure)
    assert row.took_turns
    assert row.differences == []
    assert len(row.run.step_seconds) == len(row.baseline.step_seconds) == 3
    assert row.peak_bytes > row.run.base_bytes > 0


def test_jobs_too_large_to_share_memory_run_one_by_one(tmp_path):
    [row] = tiny_bench(tmp_path, memory_limit_bytes=1).measure([STOCK])
    assert not row.took_turns
    assert "--memory-limit" in str(Summary(machine={}, steps=3, results=[row], verdicts=[]))


@pytest.mark.parametrize("operators", [1_000, 10_000])
def test_a_synthetic_transformer_has_the_length_asked_for(operators):
    trace = transformer_trace(operators)
    assert len(trace.operators) == pytest.approx(operators, rel=0.05)
    assert largest_need(trace) < 0.2 * roomy_peak(trace)


def test_small_traces_are_small_varied_and_repeatable():
    traces = [small_trace(seed) for seed in range(12)]
    assert all(15 <= len(trace.operators) <= 45 for trace in traces)
    assert len({roomy_peak(trace) for trace in traces}) > 6
    assert small_trace(3) == traces[3]


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({"memory_bytes": 5 * MiB, "disk_bytes": 0}, 6),
        ({"disk_bytes": 0}, 6.5),
        ({"write_speed": 2 * MiB, "read_speed": 2 * MiB}, 6),
        ({"write_speed": 1.6 * MiB, "read_speed": 2 * MiB}, 6.25),
        ({"write_speed": MiB, "read_speed": MiB}, 6.5),
        ({"write_speed": MiB, "read_speed": MiB / 2, "recompute": False}, 10),
        ({"bandwidth": MiB, "recompute": False}, 8),
    ],
)
def test_the_bound_is_the_optimum_of_a_step_that_can_be_solved_on_paper(
    fastest_step, settings, seconds
):
    minimum = fastest_step(one_gap_trace(), Limits(**{"memory_bytes": 4 * MiB, **settings}))
    assert minimum.bound == pytest.approx(seconds, rel=2e-3)


def test_there_is_no_bound_where_no_plan_can_fit(fastest_step):
    limits = Limits(memory_bytes=4 * MiB, disk_bytes=0, recompute=False)
    assert fastest_step(one_gap_trace(), limits) is None


@pytest.mark.parametrize("settings", [{"disk_bytes": 0}, {"bandwidth": 1e9}])
def test_the_planner_does_not_beat_the_bound(fastest_step, settings):
    trace = small_trace(1)
    limits = Limits(memory_bytes=int(0.75 * roomy_peak(trace)), **settings)
    prediction = simulate(trace, limits, make_plan(trace, limits))
    assert prediction.peak_bytes <= limits.memory_bytes
    assert prediction.seconds >= fastest_step(trace, limits).bound


def test_the_bound_refuses_a_trace_that_it_does_not_model(fastest_step):
    with pytest.raises(ValueError, match="in place"):
        fastest_step(transformer_trace(0), Limits(memory_bytes=MiB))


def test_the_plot_sorts_rows_into_curves_and_is_the_same_every_time(tmp_path):
    peer = replace(row_of("roomy", peak_bytes=300, ratio=1.3), case="checkpoint", budget_bytes=None)
    measured = [
        [row_of("quarter", peak_bytes=999, ratio=9), row_of("share-0.5", peak_bytes=300, ratio=1)],
        [
            row_of("quarter", peak_bytes=200, ratio=1.1),
            row_of("no-disk", peak_bytes=240, ratio=1.2),
            row_of("swap-only-1", peak_bytes=240, ratio=3),
            peer,
        ],
    ]
    files = [tmp_path / "old.json", tmp_path / "new.json"]
    for file, results in zip(files, measured, strict=True):
        file.write_text(Summary(machine={}, steps=3, results=results, verdicts=[]).to_json())
    series = plot.gather([json.loads(file.read_text()) for file in files], "tiny")
    assert {name: [point.ratio for point in series[name]] for name in series} == {
        "ebbtide with a disk": [1.1, 1],
        "ebbtide with no disk": [1.2],
        "checkpoint": [1.3],
    }

    pictures = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for picture in pictures:
        plot.main([*map(str, files), "--workload", "tiny", "-o", str(picture)])
    assert pictures[0].read_text() == pictures[1].read_text()
    assert "gradient checkpointing" in pictures[0].read_text()
