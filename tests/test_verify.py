"""``ebbtide verify``."""

import os
import subprocess
from pathlib import Path

import pytest
from commands import EBBTIDE, call, tight_budget, write, write_training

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


@pytest.fixture(scope="module")
def budget():
    return tight_budget()


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


def test_a_corrupted_transfer_is_caught_and_its_first_victim_named(budget):
    write_training()
    compiler = [*os.environ.get("CXX", "g++").split(), "-shared", "-fPIC", "-xc++", "-"]
    subprocess.run([*compiler, "-o", "faulty.so"], input=FAULTY_DISK, text=True, check=True)
    options = ("--budget", budget, "--no-recompute", "--steps", "1")
    status, verdict = verify(*options, LD_PRELOAD=os.path.abspath("faulty.so"))
    assert status == 1
    assert "the first difference is in step 1, at the gradient of " in verdict
    assert "the fault is ebbtide's" in verdict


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


def test_a_budget_that_is_too_small_is_no_verdict():
    write_training(batch=SMALL)
    status, verdict = verify("--budget", "10MiB")
    assert status == 3
    assert "Use a budget of at least" in verdict


@pytest.mark.parametrize(
    ("options", "variables", "reason"),
    [(["--steps", "0"], {}, "from 1 to"), ([], {"WORLD_SIZE": "2"}, "one rank")],
)
def test_what_cannot_be_verified_is_refused_at_once(options, variables, reason):
    write_training()
    result = call(*EBBTIDE, "verify", *options, "train.py", **variables)
    assert result.returncode == 2
    assert reason in result.stderr
