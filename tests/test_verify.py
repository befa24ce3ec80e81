"""``ebbtide verify``."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from commands import EBBTIDE, TORCHRUN, call, write, write_training
from torch import nn

from ebbtide._verify import state

pytestmark = pytest.mark.usefixtures("in_empty_folder")

# Flips one bit of each large read. The engine's loads are the process's only use of preadv.
FAULTY_DISK = """
#include <dlfcn.h>
#include <sys/uio.h>
extern "C" ssize_t preadv(int file, const iovec* pieces, int count, off_t at) {
  const ssize_t size = ((decltype(&preadv))dlsym(RTLD_NEXT, "preadv"))(file, pieces, count, at);
  if (size >= 1 << 20) static_cast<char*>(pieces[0].iov_base)[2] ^= 64;
  return size;
}
"""

SMALL = "torch.randn(256, 128)"


def verify(*options, **variables):
    result = call(*EBBTIDE, "verify", *options, "train.py", **variables)
    return result.returncode, result.stdout


def test_an_unseeded_script_is_verified_under_a_budget_that_is_found_for_it():
    write_training(steps=1000, ending="open('finished', 'w')")
    status, verdict = verify("--steps", "2")
    # A loss, 48 parameters with a gradient and three tensors of state each, and the generator.
    assert verdict.startswith(f"Identical: {2 * (1 + 48 * 5 + 1)} tensors over 2 steps")
    assert status == 0
    assert not Path("finished").exists()


@pytest.mark.long
def test_a_budget_is_found_although_the_stock_run_wastes_memory():
    write_training()
    waste = "import os\nif not os.path.exists('ran'): os.mkdir('ran'); bytearray(b'x') * (3 << 30)"
    write(f"{waste}\n{Path('train.py').read_text()}")
    result = call(*EBBTIDE, "verify", "--steps", "1", "train.py")
    assert result.stderr.count("running under a budget") > 1
    assert (result.returncode, result.stdout[:10]) == (0, "Identical:")


def test_a_corrupted_transfer_is_caught_and_its_first_victim_named(budget):
    write_training()
    compiler = [*os.environ.get("CXX", "g++").split(), "-shared", "-fPIC", "-xc++", "-"]
    subprocess.run([*compiler, "-o", "faulty.so"], input=FAULTY_DISK, text=True, check=True)
    options = ("--budget", budget, "--no-recompute", "--steps", "1")
    status, verdict = verify(*options, LD_PRELOAD=os.path.abspath("faulty.so"))
    assert status == 1
    assert "the first difference is in step 1, at the gradient of " in verdict
    assert "the fault is ebbtide's" in verdict


@pytest.mark.long
def test_a_script_that_is_not_repeatable_is_not_our_fault():
    write_training(batch=f"{SMALL} + step * __import__('random').SystemRandom().random()")
    status, verdict = verify("--budget", "8GiB")
    assert status == 3
    assert "not repeatable by itself: two runs without ebbtide differ in step 2, at " in verdict


def test_a_loop_with_no_optimizer_and_a_run_that_moves_nothing():
    write("""
        import torch
        weight = torch.randn(256, 256, requires_grad=True)
        for _ in range(2):
            (weight @ weight).sum().backward()
    """)
    status, verdict = verify("--budget", "8GiB")
    assert (status, "use --steps-by backward" in verdict) == (3, True)
    status, verdict = verify("--budget", "8GiB", "--steps-by", "backward")
    assert (status, "identical, but nothing was moved" in verdict) == (3, True)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import torch\ntorch.empty(1 << 55)", "the stock run does not fit"),
        ("import signal\nsignal.raise_signal(9)", "the stock run does not fit"),
        ("1 / 0", "fails without ebbtide (ZeroDivisionError"),
        ("raise SystemExit(4)", "fails without ebbtide (exit code 4)"),
    ],
)
def test_a_stock_run_that_fails_is_named(source, reason):
    write(source)
    status, verdict = verify()
    assert status == 3
    assert reason in verdict


@pytest.mark.long
def test_a_script_with_its_own_session_is_not_compared_with_itself():
    write_training(batch=SMALL)
    write(f"import ebbtide\nebbtide.Session('8GiB').__enter__()\n{Path('train.py').read_text()}")
    assert verify() == (3, "Not verified: the script opens a session of its own. Take that out.\n")


@pytest.mark.long
def test_a_refusal_that_the_script_swallows_is_no_difference(budget):
    write("""
        import torch
        weight = torch.ones(8, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for size in (1, 150 << 10, 2):
            try:
                (weight * (torch.ones(size, 1) @ torch.ones(1, 1024))[0, 0] * size).sum().backward()
            except torch.OutOfMemoryError:
                continue
            optimizer.step()
    """)
    status, verdict = verify("--budget", budget)
    assert (status, "was refused" in verdict) == (3, True)


@pytest.mark.parametrize("option", [("--spill-dir", "train.py/spill"), ("--device", "cuda")])
def test_a_wrong_option_is_blamed_on_neither_the_results_nor_the_script(option):
    write_training()
    status, verdict = verify(*option)
    assert (status, "the script fails" in verdict) == (3, False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.long
def test_state_that_never_reaches_the_loss_is_compared_too():
    model, average = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    model.register_buffer("ragged", torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    model.unused = nn.LazyBatchNorm1d()
    trained, history = list(model[1].parameters()), torch.ones(4)
    moments = {trained[0]: {"old_dirs": [history]}}
    for changed in (average[0].weight, model[0].weight, history, model.ragged):
        before = state.describe(trained, moments, torch.device("cpu"))
        changed.detach().mul_(2)
        after = state.describe(trained, moments, torch.device("cpu"))
        assert len(set(after) - set(before)) == 1


@pytest.mark.long
def test_each_rank_of_a_launcher_is_compared(budget):
    write_training(steps=1000)
    source = Path("train.py").read_text()
    wrap = "torch.distributed.init_process_group('gloo')\n"
    wrap += "model = nn.parallel.DistributedDataParallel(model)"
    write(source.replace("optimizer = ", f"{wrap}\noptimizer = "))
    options = ("--steps", "2", "--budget", budget)
    status, verdict = verify(*options, *TORCHRUN, GLOO_SOCKET_IFNAME="lo")
    assert (status, verdict.split(" tensors")[0]) == (0, f"Identical: {2 * 2 * (2 + 48 * 5)}")


def test_a_budget_that_is_too_small_is_no_verdict():
    write_training(batch=SMALL)
    status, verdict = verify("--budget", "10MiB")
    assert status == 3
    assert "Use a budget of at least" in verdict


@pytest.mark.parametrize(
    ("options", "variables", "reason"),
    [(["--steps", "0"], {}, "from 1 to"), ([], {"WORLD_SIZE": "2"}, "before the launcher")],
)
def test_what_cannot_be_verified_is_refused_at_once(options, variables, reason):
    write_training()
    result = call(*EBBTIDE, "verify", *options, "train.py", **variables)
    assert result.returncode == 2
    assert reason in result.stderr
