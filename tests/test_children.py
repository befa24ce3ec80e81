"""``ebbtide run`` around launchers and other parents: each process that trains has the budget."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import EBBTIDE, TORCHRUN, call, child_environment, write

from ebbtide import planning
from ebbtide._base.sizes import parse_size

SUMMARY, START = "ebbtide: summary", "ebbtide: the budget on RAM"
# Its activations take about 400 MiB.
JOB = """
import os, sys, torch
from torch import nn

def train(*_):
    torch.manual_seed(0)
    model = nn.Sequential(*[each for _ in range(24) for each in (nn.Linear(128, 128), nn.Tanh())])
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        (loss := model(torch.randn(32768, 128)).square().mean()).backward()
        optimizer.step()
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
    os.write(1, f"{loss.item().hex()} {peak}\\n".encode())

if __name__ == "__main__":
    train()
"""


@pytest.fixture(autouse=True)
def _job(in_empty_folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write(JOB, "job.py")


@pytest.fixture(scope="module")
def stock():
    loss, peak = call(sys.executable, "-c", JOB, OMP_NUM_THREADS="1").stdout.split()
    return loss, int(peak)


def assert_each_had_the_budget(result, count, stock, budget):
    assert result.returncode == 0, result.stderr
    outcomes = [line.split() for line in result.stdout.splitlines()]
    assert [loss for loss, _ in outcomes] == [stock[0]] * count
    assert max(int(peak) for _, peak in outcomes) <= parse_size(budget) < stock[1]
    assert result.stderr.count(SUMMARY) == count


def test_each_rank_of_torchrun_has_the_budget_and_says_which_it_is(stock, budget):
    result = call(*EBBTIDE, "run", "--trace=step.json", *TORCHRUN, "job.py", EBBTIDE_BUDGET=budget)
    assert_each_had_the_budget(result, 2, stock, budget)
    assert result.stderr.count(START) == 2
    for rank in range(2):
        assert re.search(
            rf"\[rank{rank}\]: {START}.*from EBBTIDE_BUDGET\), swapping to /", result.stderr
        )
        assert f"[rank{rank}]: over budget " in result.stderr
        assert planning.load_trace(f"step.rank{rank}.json").run.step == 2
    assert not Path("step.json").exists()


PARENTS = {
    "subprocess": "import subprocess, sys; subprocess.run([sys.executable, 'job.py'], check=True)",
    "exec": "import os, sys; os.execv(sys.executable, [sys.executable, 'job.py'])",
    "spawn": "import job, torch\nif __name__ == '__main__': torch.multiprocessing.spawn(job.train)",
    "fork": "import job, torch.multiprocessing as mp\n"
    "mp.start_processes(job.train, start_method='fork')",
}


@pytest.mark.parametrize(
    "parent",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name in ("exec", "subprocess")))
        for name in PARENTS
    ],
)
def test_a_child_that_trains_has_the_budget(parent, stock, budget):
    write(PARENTS[parent])
    result = call(*EBBTIDE, "run", "--budget", budget, "--trace", "step.json", "train.py")
    assert_each_had_the_budget(result, 1, stock, budget)
    (trace,) = Path().glob("*.json")
    assert re.fullmatch("step.json" if parent == "exec" else r"step\.pid\d+\.json", trace.name)


@pytest.mark.long
def test_ranks_that_no_variable_announces_share_the_automatic_budget():
    write("""
        import ebbtide, torch

        def work(rank):
            torch.ones(1 << 20)
            alone = ebbtide.Session.get_active().budget
            store = f"file://{__file__}.store"
            torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
            assert ebbtide.Session.get_active().budget < 0.6 * alone

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    result = call(*EBBTIDE, "run", "train.py", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    assert "[rank1]: ebbtide: summary" in result.stderr


def test_loader_workers_get_no_session_and_print_nothing():
    write("""
        import ebbtide, torch

        table = torch.ones(1 << 20)

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                (table * torch.ones(1, requires_grad=True)).sin().sin().sum().backward()
                return ebbtide.Session.get_active() is None

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                options = {"num_workers": 1, "multiprocessing_context": method}
                print(*torch.utils.data.DataLoader(Data(), None, **options))
    """)
    result = call(*EBBTIDE, "run", "train.py")
    assert result.stdout == "True\nTrue\n", result.stderr
    assert result.stderr.count("ebbtide: ") == 2


def test_an_inherited_session_yields_to_the_childs_own():
    write("""
        import ebbtide, torch
        torch.ones(1 << 20)
        print(ebbtide.Session.get_active().budget >> 30)
        with ebbtide.Session("3GiB") as own:
            torch.ones(1 << 20)
            print(ebbtide.Session.get_active().budget >> 30)
    """)
    result = call(*EBBTIDE, "run", "--budget=2GiB", sys.executable, "train.py")
    assert (result.returncode, result.stdout) == (0, "2\n3\n"), result.stderr


@pytest.mark.parametrize(("options", "flags"), [(["--no-children"], []), ([], ["-E"])])
def test_a_run_whose_child_had_no_budget_fails(options, flags):
    source = "bytearray(b'x') * (200 << 20)"
    write(f"import subprocess, sys; subprocess.run([sys.executable, *{flags}, '-c', {source!r}])")
    result = call(*EBBTIDE, "run", *options, "train.py")
    assert result.returncode == 3
    assert "no memory was managed: a child process took" in result.stderr


@pytest.mark.parametrize(("script", "code"), [("exit 0", 3), ("exit 7", 7), ("kill $$", -15)])
def test_a_command_keeps_its_exit_code_unless_that_would_claim_success(script, code):
    Path("sh").mkdir()  # As a checkout of TRL has a folder named trl.
    result = call(*EBBTIDE, "run", "sh", "-c", script)
    assert result.returncode == code
    assert ("no memory was managed" in result.stderr) == (code == 3)


def test_a_signal_reaches_a_command():
    script = "trap 'exit 5' USR1; echo; while :; do sleep 0.1; done"
    with subprocess.Popen([*EBBTIDE, "run", "sh", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(timeout=60) == 5


@pytest.mark.parametrize("has_own", [True, False])
def test_a_child_sees_its_own_path_and_sitecustomize(has_own, tmp_path):
    write("print('mine')", f"own/{'sitecustomize' if has_own else 'other'}.py")
    source = "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), '__file__', 0))"
    command, variables = (sys.executable, "-c", source), {"PYTHONPATH": str(tmp_path / "own")}
    result = call(*EBBTIDE, "run", *command, **variables)
    assert result.stdout == "mine\n" * has_own + call(*command, **variables).stdout
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("source", "flag", "hinted"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args()", "--budget=2GiB", True),
        ("import argparse; argparse.ArgumentParser().parse_args()", "--device=cpu", True),
        ("import torch", "--disk-budget=0", True),
        ("raise SystemExit(2)  # It has its own --budget.", "--budget=2", False),
    ],
)
def test_a_flag_after_the_script_gets_a_hint_unless_the_script_knows_it(source, flag, hinted):
    write(source)
    assert ("put it first" in call(*EBBTIDE, "run", "train.py", flag).stderr) == hinted


def test_a_long_run_logs_its_progress_and_sigterm_leaves_the_summary_and_a_chosen_step():
    write("""
        import signal, time, torch
        print(signal.getsignal(signal.SIGTERM))
        optimizer = torch.optim.SGD([weight := torch.ones(1 << 20, requires_grad=True)])
        for _ in range(3):
            weight.sin().sum().backward()
            optimizer.step()
        print(flush=True)
        time.sleep(300)
    """)
    for option, step in (("--no-children", 3), ("--trace-step=2", 2)):
        with subprocess.Popen(
            [*EBBTIDE, "run", option, "--trace=step.json", "train.py"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=child_environment(EBBTIDE_LOG_INTERVAL="0"),
        ) as process:
            assert [process.stdout.readline() for _ in range(2)] == ["0\n", "\n"]
            os.kill(process.pid, signal.SIGTERM)
            messages = process.communicate(timeout=60)[1]
        assert process.returncode == -signal.SIGTERM
        assert re.search(r"step 3 on cpu: peak .* stalled .* to disk\n", messages)
        assert re.search(rf"{SUMMARY}\n.*\nsteps +3 ", messages)
        assert planning.load_trace("step.json").run.step == step
