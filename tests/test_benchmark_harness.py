"""The benchmark's method: how jobs take turns, and how figures become verdicts."""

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

from benchmarks.cases import CASES, STOCK
from benchmarks.digest import digest_state
from benchmarks.job import ROOT, TUNED_MALLOC, Command, JobError, started, take_turns
from benchmarks.measure import Bench
from benchmarks.progress import Progress
from benchmarks.report import Summary
from benchmarks.results import Failure, Row, Run, Spread, StockMemory
from benchmarks.stock_cache import StockCache
from benchmarks.targets import judge
from benchmarks.workloads import WORKLOADS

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


def worker(step: str = "time.sleep(0.02)", *, tuned_malloc: bool = False) -> Command:
    return Command(label="worker", arguments=("-c", WORKER, step), tuned_malloc=tuned_malloc)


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
    stats = {"swapped_out_bytes": moved_bytes, "swapped_in_bytes": 0}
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
    )


def tiny_bench(folder: Path, *, memory_limit_bytes: int = 2**34) -> Bench:
    return Bench(
        workload=WORKLOADS["tiny"],
        steps=3,
        memory_limit_bytes=memory_limit_bytes,
        progress=Progress(),
        cache=StockCache(folder),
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
    ],
)
def test_missed_targets_are_reported(result, missed):
    verdicts = judge([result], CASES)
    assert [verdict.target for verdict in verdicts if not verdict.met] == missed
    summary = Summary(machine={}, steps=3, results=[result], verdicts=verdicts)
    assert str(summary).count("MISSED") == len(missed)
    assert json.loads(summary.to_json())["results"][0]["case"] == result.case


def test_stock_memory_is_not_reused_for_a_changed_workload(tmp_path):
    cache, workload = StockCache(tmp_path), WORKLOADS["tiny"]
    memory = StockMemory(base_bytes=1, growth_bytes=2)
    cache.save(workload, memory)
    assert cache.load(workload) == memory
    assert cache.load(replace(workload, config={})) is None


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
