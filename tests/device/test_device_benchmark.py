"""The jobs that `make bench-simulated` and `make gpu-check` run."""

import itertools
from types import SimpleNamespace

import pytest
import rig
import torch
from support import TESTS

import ebbtide
from benchmarks import training
from benchmarks.cases import Technique
from benchmarks.results import load_rows
from benchmarks.workloads import workloads

JOBS = workloads(on_device=True)


@rig.simulated
@pytest.mark.long
def test_a_job_runs_in_every_way_and_is_labelled_as_emulated(tmp_path):
    output = rig.run_command(
        *("-m", "benchmarks.accelerator", "--emulated", "--profile=pcie4", "--job=toy"),
        *("--warmup=1", "--steps=1", "--all-ways"),
        *(f"--json={tmp_path / 'rows'}", f"--traces={tmp_path}"),
        cwd=TESTS.parent,
    ).stdout
    runs = {row.case: row.run for row in load_rows(tmp_path / "rows")}
    stock, half = runs["stock"], runs["half"]

    assert output.startswith("EMULATED pcie4")
    assert list(runs) == [*JOBS["toy"].cases, "auto", "save-on-cpu"]
    assert all(f"| {case} " in output for case in runs)
    assert runs["chunked-loss"].digests != stock.digests
    assert runs["checkpoint"].peak_bytes < stock.peak_bytes / 2
    assert runs["checkpoint-peak"].spec.budget == runs["checkpoint"].peak_bytes
    assert half.peak_bytes <= half.budget_bytes == stock.peak_bytes // 2
    assert half.digests == stock.digests
    assert half.a_step("swapped_out_bytes") + half.a_step("recomputed_bytes") > 0
    assert ebbtide.planning.load_trace(tmp_path / "trace-toy-pcie4-half.json").device == "cuda:0"


@rig.simulated
def test_kernels_from_cub_run_on_the_24_gb_card():
    source = "import torch; print(torch.ones(2048, device='cuda').long().cumsum(0)[-1].item())"
    assert rig.run_python(source, profile="pcie4").stdout == "2048\n"


@rig.simulated
def test_a_job_that_finds_no_device_fails_and_says_so():
    result = rig.run_command(
        *("-m", "benchmarks.accelerator", "--job=toy", "--case=stock"),
        cwd=TESTS.parent,
        variables={"CUDA_VISIBLE_DEVICES": ""},
        check=False,
    )
    assert result.returncode == 1
    assert "finds no GPU" in result.stderr


def test_the_chunked_loss_is_the_models_own():
    torch.manual_seed(0)
    model = training.build_model(JOBS["toy"], Technique.CHUNKED_LOSS, torch.device("cpu")).float()
    tokens = torch.randint(512, (9, 128))
    with torch.no_grad():
        expected = model(input_ids=tokens, labels=tokens).loss
        torch.testing.assert_close(training.chunked_loss(model, tokens), expected)


def test_changing_lengths_reach_the_longest_early_and_repeat_between_runs():
    def lengths() -> list[int]:
        batches = training.batches(JOBS["llama-1b-changing"], SimpleNamespace(vocab_size=9), 1)
        return [batch["input_ids"].shape[1] for batch in itertools.islice(batches, 14)]

    drawn = lengths()
    assert drawn == lengths()
    assert len(set(drawn)) == 14
    assert drawn[1] == max(drawn) == 2048 <= 2 * min(drawn)
