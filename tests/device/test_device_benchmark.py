"""The jobs that `make bench-simulated` and `make gpu-check` run, and their report."""

from dataclasses import replace

import pytest
import rig
import torch
from support import TESTS

import ebbtide
from benchmarks.accelerator import report, results, training
from benchmarks.accelerator.jobs import JOBS, Way
from benchmarks.accelerator.results import Run

GiB = 1 << 30
STOCK = Run(card="H100", job="job", way=Way.STOCK, peak=8 * GiB, timed_seconds=[0.1], losses=["a"])
HALF = replace(STOCK, way=Way.HALF, budget=4 * GiB, peak=4 * GiB, timed_seconds=[0.1, 0.14])


def cells(text, way):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return next(row[1:] for row in rows if row[:1] == [way])


@rig.simulated
@pytest.mark.long
def test_a_job_runs_in_every_way_and_is_labelled_as_emulated(tmp_path):
    output = rig.run_command(
        *("-m", "benchmarks.accelerator", "--emulated", "--profile=pcie4", "--job=toy"),
        *("--warmup=1", "--steps=1", "--all-ways"),
        *(f"--results={tmp_path / 'runs'}", f"--traces={tmp_path}"),
        cwd=TESTS.parent,
    ).stdout
    runs = {run.way: run for run in results.load(tmp_path / "runs", Run)}
    stock, half = runs[Way.STOCK], runs[Way.HALF]

    assert output.startswith("EMULATED pcie4")
    assert list(runs) == list(Way)
    assert all(cells(output, way) for way in Way)
    assert len(set(stock.losses)) == 2
    assert runs[Way.CHUNKED].losses != stock.losses
    assert runs[Way.CHECKPOINTING].peak < stock.peak / 2
    assert runs[Way.AT_CHECKPOINTING].budget == runs[Way.CHECKPOINTING].peak
    assert half.peak <= half.budget == stock.peak // 2
    assert half.losses == stock.losses
    assert half.swapped + half.recomputed > 0
    assert ebbtide.planning.load_trace(tmp_path / "trace-toy-pcie4.json").device == "cuda:0"


@rig.simulated
def test_kernels_from_cub_run_on_the_24_gb_card():
    source = "import torch; print(torch.ones(2048, device='cuda').long().cumsum(0)[-1].item())"
    assert rig.run_python(source, profile="pcie4").stdout == "2048\n"


@rig.simulated
def test_a_job_that_finds_no_device_fails_and_says_so():
    result = rig.run_command(
        *("-m", "benchmarks.accelerator", "--job=toy"),
        cwd=TESTS.parent,
        variables={"CUDA_VISIBLE_DEVICES": ""},
        check=False,
    )
    assert result.returncode == 1
    assert "finds no GPU" in result.stderr


def test_the_chunked_loss_is_the_models_own():
    torch.manual_seed(0)
    model = training.build_model(JOBS["toy"], Way.CHUNKED, torch.device("cpu")).float()
    tokens = torch.randint(512, (9, 128))
    with torch.no_grad():
        expected = model(input_ids=tokens, labels=tokens).loss
        torch.testing.assert_close(training.chunked_loss(model, tokens), expected)


def test_changing_lengths_reach_the_longest_early_and_repeat_between_ways():
    job = JOBS["llama-1b-changing"]
    lengths = training.lengths(job, 14)
    assert lengths == training.lengths(job, 14)
    assert len(set(lengths)) == 14
    assert lengths[1] == max(lengths) == job.length <= 2 * min(lengths)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"peak": 4 * GiB + 1}, "in a budget of"), ({"losses": ["b"]}, "losses differ")],
)
def test_an_exceeded_budget_or_a_changed_loss_is_a_failure(change, complaint):
    assert list(report.broken_promises([STOCK, HALF])) == []
    (failure,) = report.broken_promises([STOCK, replace(HALF, **change)])
    assert complaint in failure


def test_checkpointing_is_the_reference_where_stock_does_not_fit():
    runs = [
        Run(card="H100", job="job", way=Way.STOCK, no_room="out of memory"),
        replace(STOCK, way=Way.CHECKPOINTING),
        replace(HALF, way=Way.AT_CHECKPOINTING, losses=["b"]),
        replace(HALF, way=Way.AT_CHUNKED, no_room="too small", needed=6 * GiB),
    ]
    text = report.jobs_report(runs)
    assert cells(text, Way.STOCK)[0] == "out of memory"
    assert cells(text, Way.AT_CHECKPOINTING)[:4] == ["4.0", "120", "1.200", "no"]
    assert cells(text, Way.AT_CHUNKED)[0] == "4.0 refused, needs 6.0"
    assert len(list(report.broken_promises(runs))) == 1


def test_emulated_figures_stand_beside_the_real_ones_that_have_them():
    twin = replace(STOCK, card="EMULATED h100", peak=7 * GiB, timed_seconds=[0.09])
    text = report.jobs_report([STOCK, HALF], [twin])
    assert cells(text, "way")[:4] == ["peak, GiB", "step, ms", "emulated peak", "emulated step"]
    assert cells(text, Way.STOCK)[:5] == ["8.0", "100", "7.0", "90", "1.000"]
    assert cells(text, Way.HALF)[:5] == ["4.0", "120", "", "", "1.200"]
