"""What ``ebbtide run`` leaves and says, and what ``ebbtide plan`` makes of its trace."""

import contextlib
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
from commands import EBBTIDE, call, write, write_training
from support import TESTS, MiB

from ebbtide import planning
from ebbtide._base.sizes import parse_size
from ebbtide.cli import main

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, budget):
    folder = tmp_path_factory.mktemp("recorded")
    with contextlib.chdir(folder):
        write_training(ending="model(torch.randn(512, 128)); __import__('os').chdir('/')")
        outputs = ("--trace", "step.json", "--report", "step.html")
        command = (*EBBTIDE, "run", "--budget", budget, *outputs, "train.py")
        # Released code would add to the room, by an amount that differs between torch's versions.
        result = call(*command, EBBTIDE_DISABLE="code_release")
    assert result.returncode == 0, result.stderr
    return folder, result.stderr


def plan(capsys, trace, *options):
    assert main(["plan", str(trace), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_writes_its_last_training_step_within_the_budget_and_tells_the_wear(recorded):
    folder, messages = recorded
    saved = planning.load_trace(folder / "step.json")
    assert (saved.run.step, saved.run.operators[-1].phase) == (3, "optimizer")
    assert "Sequential.0" in (folder / "step.html").read_text()
    assert re.search(r"over budget +0 B", messages)
    total = parse_size(re.search(r"written to disk +(\S+ \w+)", messages)[1])
    hourly, seconds = re.search(r"written to disk an hour: (.+), over (\d+) s", messages).groups()
    assert total * 3600 / parse_size(hourly) == pytest.approx(int(seconds), rel=0.02, abs=0.6)


def test_a_run_that_ends_in_budget_error_leaves_a_trace_for_each_rank(budget):
    too_large = "torch.ones(1 << 20).expand(256, -1).cos()"
    write_training(steps=1, batch="torch.randn(256, 128)", ending=too_large)
    outputs = ("--trace", "step.json", "--report", "step.html")
    result = call(*EBBTIDE, "run", "--budget", budget, *outputs, "train.py", RANK="1")
    assert result.returncode == 1
    saved = planning.load_trace("step.rank1.json")
    assert saved.run.error in result.stderr.replace("[rank1]: ", "")
    assert saved.trace.operators[-1].name == "aten::cos"
    assert "ended in a BudgetError" in Path("step.rank1.html").read_text()


def test_a_place_that_cannot_be_written_is_refused_before_the_program_runs():
    write("print('ran')")
    for path, reason in [
        ("gone/step.json", "there is no folder"),
        (".", "is a folder"),
        ("train.py", "over the script"),
    ]:
        result = call(*EBBTIDE, "run", "--trace", path, "train.py")
        assert (result.returncode, result.stdout) == (2, "")
        assert reason in result.stderr


@pytest.mark.long
def test_a_long_wait_is_announced_on_a_terminal_above_the_programs_bar(budget):
    write("""
        import torch._dynamo, tqdm
        kept = [torch.ones(4 << 20) for _ in tqdm.trange(30, desc="filling")]
    """)
    ours, theirs = pty.openpty()
    command = [*EBBTIDE, "run", "--budget", budget, "--disk-bandwidth", "40MB/s", "train.py"]
    size = {"TQDM_NCOLS": "60", "TQDM_NROWS": "20"}
    with subprocess.Popen(command, stderr=theirs, env=os.environ | size):
        os.close(theirs)
        output = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):
                output += piece
    # The bar is wiped, the notice takes its line, and the bar is drawn again below.
    assert re.search(rb" \rebbtide: waiting for transfers: \d+ s[^\r]*\r\n\rfilling", output), (
        output
    )


@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--disk-budget", "0"], marks=pytest.mark.long)],
    ids=["disk", "no disk"],
)
def test_the_smallest_budget_runs_and_peaks_as_predicted(recorded, options, capsys):
    folder, _ = recorded
    result = plan(capsys, folder / "step.json", *options)
    smallest = result["smallest_budget_bytes"]
    assert smallest < result["roomy_budget_bytes"] - 150 * MiB
    run = ("run", f"--budget={smallest}", *options, "--trace", "again.json", folder / "train.py")
    assert call(*EBBTIDE, *run, EBBTIDE_DISABLE="code_release").returncode == 0  # As recorded.
    peak = planning.load_trace("again.json").run.peak_bytes
    assert peak <= smallest
    assert result["predictions"][0]["peak_bytes"] == pytest.approx(peak, rel=0.03)


def test_less_memory_and_a_slower_link_are_predicted_to_cost_time(recorded, budget, capsys):
    budgets = ("--budget=100MiB", f"--budget={budget}", "--budget=64GiB", "--no-recompute")
    speeds = ("--link-speed=20MB/s", "--link-speed=20GB/s")
    rows = plan(capsys, recorded[0] / "step.json", *budgets, *speeds)["predictions"]
    assert [row["fits"] for row in rows] == [False, True, True] * 2
    assert rows[1]["seconds"] > rows[4]["seconds"] > rows[5]["seconds"] == rows[2]["seconds"]
    assert (rows[2]["swapped_bytes"], rows[2]["slowdown"]) == (0, 1)
    assert rows[1]["swapped_bytes"] > 100 * MiB


@pytest.mark.parametrize("sample", ["version-1.json", "version-1-run.json"])
def test_the_table_goes_from_the_smallest_budget_to_a_roomy_one(sample, capsys):
    assert main(["plan", str(TESTS / "traces" / sample)]) == 0
    table = capsys.readouterr().out
    assert re.search(r"budget +peak +step +slowdown", table)
    assert re.search(r"1\.00x +0\.000 s +0\.000 s( +0 B){3}\nThe smallest workable budget", table)


def test_the_budget_that_ran_is_not_too_small_and_a_cap_is_named(capsys):
    sample = TESTS / "traces" / "version-1-run.json"
    budget = planning.load_trace(sample).budget_bytes
    result = plan(capsys, sample, f"--budget={budget}", "--disk-bandwidth=50MB/s")
    assert result["predictions"][0]["fits"]
    assert "capped at 0.05 GB/s" in result["notes"][-1]
    result = plan(capsys, sample, "--disk-budget=0", "--no-recompute")
    assert result["roomy_budget_bytes"] >= result["smallest_budget_bytes"]


def test_an_output_keeps_a_files_permissions_and_what_a_log_holds():
    report = [*EBBTIDE, "report", TESTS / "traces" / "version-1-run.json", "--perfetto", "-o"]
    for name in ("private", "log"):
        Path(name).write_text("earlier")
    Path("private").chmod(0o600)
    subprocess.run([*report, "private"], check=True)
    with open("log", "a") as log:
        subprocess.run([*report, "/dev/stdout"], stdout=log, check=True)
    assert Path("private").stat().st_mode & 0o777 == 0o600
    assert Path("log").read_text() == "earlier" + Path("private").read_text()
