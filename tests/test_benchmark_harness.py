"""The benchmarks' method: how workers take turns, and how runs become verdicts."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import command, plot
from benchmarks.accelerator import rivals
from benchmarks.accelerator.compare import compare_jobs, compare_speeds
from benchmarks.cases import CASES, GROUPS
from benchmarks.measure import OTHER, Bench
from benchmarks.process import ROOT, TUNED_MALLOC, Command, Transcript, run_workers
from benchmarks.report import describe
from benchmarks.results import Row, Spec, append_row, load_rows
from benchmarks.training import digest
from benchmarks.workloads import workloads

MiB = 1 << 20
ON_CPU = Spec(workload="tiny", warmup=1, steps=3)
ON_DEVICE = Spec(workload="toy", on_device=True, warmup=1, steps=3)
NO_ROOM = {"error": "no room", "out_of_memory": True}

WORKER = """
import os, sys, threading, time
from benchmarks.process import serve

ticks = []

def tick():
    while True:
        time.sleep(0.001)
        ticks.append(time.monotonic())

def reports():
    threading.Thread(target=tick, daemon=True).start()
    print(os.getpid(), flush=True)
    yield {"pid": os.getpid(), "tunables": os.environ.get("GLIBC_TUNABLES")}
    for _ in range(3):
        start = time.monotonic()
        exec(sys.argv[1])
        yield {"span": [start, time.monotonic()], "ticks": ticks[:]}

serve(reports())
"""


def worker(step: str = "time.sleep(0.02)", *, tuned_malloc: bool = False) -> Command:
    return Command(arguments=(sys.executable, "-c", WORKER, step), tuned_malloc=tuned_malloc)


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def cells(text: str, *first: str) -> list[str]:
    """The rest of the first row that begins with these cells."""
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return next(row[len(first) :] for row in rows if row[: len(first)] == list(first))


class Pretence:
    """Stands in for the workers. Imports take 100 MiB, stock 500 and a technique 300.

    A session fills its budget. A step takes 1 s in stock, 2 s with a technique and 1.5 s in a
    session. `change` gives what else a run reports.
    """

    def __init__(self) -> None:
        self.change: Callable[[Spec], dict[str, Any]] = lambda spec: {}
        self.in_turns: list[list[Spec]] = []
        self.alone: list[Spec] = []

    def __call__(self, commands: Sequence[Command], *, in_turns: bool) -> list[Transcript]:
        specs = [Spec(**json.loads(each.arguments[-1])) for each in commands]
        if in_turns:
            self.in_turns.append(specs)
        else:
            self.alone += specs
        return [self._transcript(spec) for spec in specs]

    def _transcript(self, spec: Spec) -> Transcript:
        count = spec.warmup + spec.steps
        outcome = {
            "base_bytes": 0 if spec.on_device else 100 * MiB,
            "peak_bytes": (300 if spec.technique else 500) * MiB + spec.tuned_malloc * 50 * MiB,
            "digests": {"losses": "a", "weights": "b"},
            "seconds": [2.0 if spec.technique else 1.5 if spec.budget else 1.0] * count,
        }
        if spec.budget:
            outcome["peak_bytes"] = outcome["budget_bytes"] = spec.budget
            outcome["totals"] = [counters()] * (count + 1)
        outcome |= self.change(spec)
        steps = [{"seconds": None, "turn_seconds": each} for each in outcome.pop("seconds")]
        error = outcome.pop("raised", None)
        return Transcript(reports=[{}, {}, *steps, {**outcome, "turn_seconds": 9}], error=error)


def counters(**others: int) -> dict[str, int]:
    sizes = ["swapped_out", "swapped_in", "dropped", "written", "recomputed"]
    names = ["replay_seconds", "stall_seconds", "demand_loads", "rescues", "plans_built"]
    names += ["sliced_bytes", "host_bytes"]
    return dict.fromkeys([*(f"{size}_bytes" for size in sizes), *names], 0) | others


@pytest.fixture
def workers(monkeypatch: pytest.MonkeyPatch) -> Pretence:
    monkeypatch.setattr("benchmarks.measure.run_workers", pretence := Pretence())
    return pretence


def measure(*names: str, template: Spec = ON_CPU, **options: Any) -> list[Row]:
    return list(Bench(template=template, **options).measure([CASES[name] for name in names]))


@pytest.mark.parametrize(("in_turns", "order"), [(True, "ababab"), (False, "aaabbb")])
def test_one_worker_runs_at_a_time_and_is_charged_for_its_whole_turn(in_turns, order):
    transcripts = run_workers([worker(), worker()], in_turns=in_turns)
    turns = [
        (*report["span"], report["turn_seconds"], name)
        for name, transcript in zip("ab", transcripts, strict=True)
        for report in transcript.reports[1:]
    ]
    turns.sort()
    assert "".join(name for *_, name in turns) == order
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(turns))
    assert all(seconds >= end - start for start, end, seconds, _ in turns)
    assert [transcript.error for transcript in transcripts] == [None, None]


def test_an_idle_workers_background_thread_gets_no_time():
    first, second = run_workers([worker(), worker()], in_turns=True)
    ticks = first.reports[-1]["ticks"]
    spans = [report["span"] for report in second.reports[1:]]
    assert ticks
    assert not [tick for tick in ticks for start, end in spans if start < tick < end]


def test_only_a_tuned_worker_gets_malloc_settings(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=1")
    transcripts = run_workers([worker(tuned_malloc=True), worker()], in_turns=True)
    assert [each.reports[0]["tunables"] for each in transcripts] == [TUNED_MALLOC, None]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("raise MemoryError('too small')", "MemoryError: too small"),
        ("os._exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("import atexit; atexit.register(os._exit, 70)", "exited with status 70"),
    ],
)
def test_a_failing_worker_gives_its_cause_and_the_others_go_on(step, cause):
    failing, sound = run_workers([worker(step), worker()], in_turns=True)
    assert (failing.error, sound.error) == (cause, None)
    assert len(sound.reports) == 4
    assert not any(is_alive(each.reports[0]["pid"]) for each in (failing, sound))


def test_a_stopped_worker_dies_with_a_killed_runner():
    workers = [worker(), worker("os.kill(os.getppid(), 9); time.sleep(60)")]
    runner = f"from benchmarks.process import *; run_workers({workers!r}, in_turns=True)"
    with subprocess.Popen([sys.executable, "-c", runner], cwd=ROOT, stderr=subprocess.PIPE) as run:
        pids = [int(run.stderr.readline()) for _ in workers]
    deadline = time.monotonic() + 10
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    survivors = list(filter(is_alive, pids))
    for pid in survivors:
        os.kill(pid, 9)
    assert run.returncode == -9
    assert not survivors


def test_a_digest_tells_apart_values_that_compare_equal():
    zeros = torch.zeros(2)
    assert digest([zeros]) == digest([zeros.clone()])
    assert len({digest([each]) for each in (zeros, -zeros, zeros.view(1, 2), None)}) == 4


def test_a_share_is_a_fraction_of_growth_and_takes_turns_with_tuned_stock(workers):
    [row] = measure("quarter")
    assert workers.alone == [ON_CPU]
    assert workers.in_turns == [
        [replace(ON_CPU, tuned_malloc=True), replace(ON_CPU, budget=200 * MiB)]
    ]
    assert (row.share, row.identical, row.failures) == (0.25, True, [])


def test_a_rivals_peak_is_from_plain_malloc_and_sets_the_budget_at_its_peak(workers):
    rival, ours = measure("checkpoint", "checkpoint-peak")
    assert rival.run.spec.tuned_malloc
    assert rival.peak_bytes == ours.run.budget_bytes == 300 * MiB
    assert cells(describe([ours]), "checkpoint-peak", "checkpoint")[0] == "0.750"


def test_the_ratio_is_over_paired_steps_after_the_warm_up(workers):
    workers.change = lambda spec: {"seconds": [90, 3, 2, 16] if spec.budget else [1, 1, 2, 8]}
    figures = cells(describe(measure("quarter")), "quarter", "tuned-stock")
    assert figures == ["2.000", "1.500 to 2.500", "1.00 to 3.00", "1.909", "2.00 s", "yes"]


def test_runs_too_large_to_share_memory_go_one_by_one(workers):
    quarter, roomy = measure("quarter", "roomy", memory_limit_bytes=1000 * MiB)
    assert (quarter.took_turns, roomy.took_turns) == (True, False)
    assert [spec.budget for spec in workers.alone] == [None, None, 700 * MiB]
    assert cells(describe([roomy]), "roomy", "tuned-stock")[-1] == "no"


@pytest.mark.parametrize("template", [ON_CPU, replace(ON_DEVICE, profile="h100")])
def test_another_version_runs_the_same_case_in_turns(workers, template):
    workers.change = lambda spec: {"seconds": [3.0] * 4} if spec.python else {}
    [row] = measure("half", template=template, against="/old/python", options={"recompute": False})
    assert workers.in_turns == [[replace(row.run.spec, python="/old/python"), row.run.spec]]
    assert row.run.spec.options == {"recompute": False}
    assert cells(describe([row]), "half", OTHER)[0] == "0.500"


@pytest.mark.parametrize(
    ("case", "change", "complaint"),
    [
        ("quarter", {}, None),
        ("quarter", {"seconds": [99.0] * 4}, None),
        ("quarter", {"peak_bytes": 200 * MiB + 1}, "went 1 B over its budget of 200 MiB"),
        ("quarter", {"digests": {"losses": "a", "weights": "c"}}, "changed the bits of: weights"),
        ("quarter", {"raised": "killed by SIGKILL"}, "killed by SIGKILL"),
        ("quarter", NO_ROOM, "no room"),
        ("roomy", {"totals": [counters(dropped_bytes=1)] * 5}, "moved 1 B"),
        ("swap-wrapper", {"digests": {"losses": "c", "weights": "b"}}, "bits of: losses"),
        ("compile", {"digests": {"losses": "c", "weights": "c"}}, None),
        ("compile", {"raised": "no compiler"}, "no compiler"),
    ],
)
def test_the_command_fails_on_budget_and_bits_and_never_on_speed(
    workers, monkeypatch, capsys, case, change, complaint
):
    workers.change = lambda spec: change if spec.budget or spec.technique else {}
    monkeypatch.setattr(sys, "argv", ["", "--job=tiny", "--warmup=1", "--steps=3", "--case", case])
    with pytest.raises(SystemExit) as ending:
        command.main(on_device=False)
    output = capsys.readouterr()
    assert cells(output.out, case)
    assert ending.value.code == (0 if complaint is None else 1)
    failures = [line for line in output.err.splitlines() if line.startswith("FAILED: tiny")]
    assert [complaint in line for line in failures] == ([] if complaint is None else [True])


def test_a_session_that_is_only_timed_against_is_judged_too(workers):
    workers.change = lambda spec: {"peak_bytes": 999 * MiB} if "recompute" in spec.options else {}
    [row] = measure("disk-1")
    assert row.failures == ["swap-only-1: went 759 MiB over its budget of 240 MiB"]


def test_without_a_stock_run_nothing_else_is_tried(workers):
    workers.change = lambda spec: {"raised": "killed by SIGKILL"}
    [row] = measure("quarter", "roomy")
    assert row.failures == ["stock: killed by SIGKILL"]
    assert (workers.alone, workers.in_turns) == ([ON_CPU], [])


def test_on_a_card_each_case_runs_once_and_alone(workers):
    workers.change = lambda spec: {"peak_bytes": MiB} if spec.technique == "chunked_loss" else {}
    names = workloads(on_device=True)["toy"].cases
    rows = measure(*names, template=ON_DEVICE)
    assert (len(workers.alone), workers.in_turns) == (len(names), [])
    assert [row.run.budget_bytes for row in rows[3:]] == [250 * MiB, 300 * MiB, MiB]
    assert cells(describe(rows), "half", "stock")[0] == "1.500"


def test_checkpointing_is_the_reference_where_stock_does_not_fit_on_the_card(workers):
    def change(spec: Spec) -> dict[str, Any]:
        if spec.technique == "chunked_loss":
            return {"peak_bytes": 200 * MiB}
        if spec.budget == 200 * MiB:
            return {**NO_ROOM, "needed_bytes": 260 * MiB}
        if spec.budget:
            return {"digests": {"losses": "c", "weights": "b"}}
        return {} if spec.technique else NO_ROOM

    workers.change = change
    rows = measure("stock", "half", "checkpoint-peak", "chunked-loss-peak", template=ON_DEVICE)
    text = describe(rows)
    assert [row.case for row in rows] == ["stock", "checkpoint-peak", "chunked-loss-peak"]
    assert cells(text, "stock")[1] == "out of memory"
    assert cells(text, "chunked-loss-peak")[:2] == ["200 MiB", "refused; needs 260 MiB"]
    failures = [failure for row in rows for failure in row.failures]
    assert failures == ["checkpoint-peak: changed the bits of: losses"]


def test_on_the_emulator_stock_gets_a_larger_card_to_be_the_reference(workers):
    def change(spec: Spec) -> dict[str, Any]:
        if spec.budget:
            return {"digests": {"losses": "c", "weights": "b"}}
        return {} if spec.capacity or spec.technique else NO_ROOM

    workers.change = change
    [row] = measure("checkpoint-peak", template=replace(ON_DEVICE, profile="pcie4"))
    assert row.failures == ["checkpoint-peak: changed the bits of: losses"]
    assert workers.alone[-1].capacity and workers.alone[-1].technique is None


def test_against_rivals_the_budget_is_the_rivals_peak_and_each_run_is_made_once(workers, capsys):
    def change(spec: Spec) -> dict[str, Any]:
        if spec.options.get("host_budget") == 12 * rivals.GiB:
            return NO_ROOM
        if spec.budget and not spec.capacity and not spec.link_bandwidth:
            totals = [counters(host_bytes=20 * rivals.GiB)]
            return {"seconds": [3.0] * 3 + [1.5] * 13, "totals": totals}
        return {}

    workers.change = change
    assert rivals.main(["--job", "llama-1.1b", "--further"]) == 0
    main, further = capsys.readouterr().out.split("EMULATED")[1:]
    assert cells(main, "llama-1.1b")[2:] == ["1000", "2000", "0.75", "0.75", "1.50", "2.00", "20.0"]
    assert cells(further, "llama-1.1b") == ["1.50", "does not fit", "0.75", "0.75", "1.00"]
    assert {spec.budget for spec in workers.alone} == {None, 300 * MiB, 750 * MiB}
    assert len(workers.alone) == 7


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"digests": {"losses": "c", "weights": "b"}}, "bits"), ({"peak_bytes": 301 * MiB}, "over")],
)
def test_against_rivals_other_bits_or_too_high_a_peak_fail(workers, capsys, fault, words):
    workers.change = lambda spec: fault if spec.budget else {}
    assert rivals.main(["--job", "llama-1.1b"]) == 1
    assert words in capsys.readouterr().err.partition("FAILED")[2]


def test_emulated_figures_stand_beside_the_real_ones_that_have_them(workers):
    real = measure("stock", "half", template=ON_DEVICE)
    workers.change = lambda spec: {"seconds": [0.9] * 4}
    text = compare_jobs(real, measure("stock", template=replace(ON_DEVICE, profile="h100")))
    assert cells(text, "toy, stock: step") == ["1.00 s", "900.00 ms", "0.90"]
    assert "half" not in text

    text = compare_speeds({"broken": "KeyError", "sound": 0.002}, {"sound": 0.001})
    assert cells(text, "broken") == ["KeyError", "", ""]
    assert cells(text, "sound") == ["2.00 ms", "1.00 ms", "0.50"]


def test_a_case_runs_on_its_own_workloads_unless_others_are_named():
    def names(*argv: str) -> dict[str, list[str]]:
        selection = command.select(command.parse(argv, on_device=False))
        return {workload.name: [case.name for case in cases] for workload, cases in selection}

    assert names()["mixtral"] == ["quarter", "roomy"]
    assert "llama-1b" not in names()
    assert names("--case", "sweep") == {"llama": list(GROUPS["sweep"])}
    assert names("--case", "fifth", "hook") == {"resnet50": ["fifth"], "operators": ["hook"]}
    assert names("--workload", "vit", "--case", "half", "half") == {"vit": ["half"]}
    assert names("--workload", "vit", "--share", "0.3") == {"vit": ["share-0.3"]}
    assert names("--against", sys.executable)["resnet50"] == ["fifth", "quarter", "roomy"]


@pytest.mark.parametrize(
    "argument",
    ["--steps=0", "--warmup=-1", "--share=nan", "--option=x", "--against=/no", "--profile=h100"],
)
def test_a_senseless_argument_is_refused_by_name(argument, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.parse([argument], on_device=True)
    assert argument.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_plot_sorts_rows_into_curves_and_is_the_same_every_time(workers, tmp_path):
    file = tmp_path / "rows.jsonl"
    workers.change = lambda spec: {"seconds": [9.0] * 4}
    stale = measure("quarter")
    workers.change = lambda spec: {}
    for row in [*stale, *measure("half", "quarter", "no-disk", "swap-only-1", "checkpoint")]:
        append_row(file, row)
    series = plot.gather(load_rows(file), "tiny")
    points = {
        name: [(row.peak_bytes // MiB, row.run.mean_seconds) for row in rows]
        for name, rows in series.items()
    }
    assert points == {
        "with a disk": [(200, 1.5), (300, 1.5)],
        "with no disk": [(240, 1.5)],
        "checkpoint": [(300, 2.0)],
    }

    pictures = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for picture in pictures:
        plot.main([str(file), "--workload", "tiny", "-o", str(picture)])
    assert pictures[0].read_text() == pictures[1].read_text()
    assert "gradient checkpointing" in pictures[0].read_text()


@pytest.mark.long
def test_a_real_session_has_the_bits_of_a_real_stock_run():
    [row] = Bench(template=ON_CPU).measure([replace(CASES["auto"], versus=())])
    assert (row.identical, row.failures) == (True, [])
    assert list(row.run.digests) == ["losses", "weights", "gradients", "buffers", "random state"]
    assert len(row.run.seconds) == 4
    assert row.run.a_step("steps") == 1
    assert row.run.budget_bytes >= row.peak_bytes > row.run.base_bytes > 0


@pytest.mark.long
def test_the_hook_is_timed_against_the_version_that_another_interpreter_imports():
    template = Spec(workload="operators", warmup=1, steps=2)
    [row] = measure("hook", template=template, against=sys.executable)
    assert (row.took_turns, row.failures) == (True, [])
    assert row.versus[OTHER].package == row.run.package == str(ROOT / "src" / "ebbtide")
    assert 0 < row.run.mean_seconds < 1e-3
