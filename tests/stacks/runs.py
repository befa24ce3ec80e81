"""Running the examples of training stacks, stock and under `ebbtide run`."""

import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from support import TESTS, assert_bit_identical, run_python

from ebbtide._base.sizes import parse_size

BIN = Path(sys.executable).parent
EXAMPLES = TESTS.parent / "examples" / "stacks"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


class Outcome(NamedTuple):
    peak: int  # Of the largest process.
    errors: str
    code: int


def launch(*arguments, check=True, **variables):
    """From a small process, since a child starts with its parent's peak."""
    command = [sys.executable, *map(str, arguments)]
    result = run_python(
        f"""
        import resource, subprocess, sys
        code = subprocess.run({command!r}, stdout=sys.stderr).returncode
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
        sys.exit(code)
        """,
        check=check,
        GLOO_SOCKET_IFNAME="lo",
        PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
        **variables,
    )
    return Outcome(int(result.stdout), result.stderr, result.returncode)


def saved(folder):
    results = [torch.load(path) for path in sorted(folder.glob("rank-*.pt"))]
    assert results
    return results


def totals(outcome, row):
    """From each process's summary."""
    sizes = re.findall(rf"^(?:\[rank\d+\]: )?{row} +([\d.]+ \w+)", outcome.errors, re.MULTILINE)
    return [0 if size == "0 B" else parse_size(size) for size in sizes]


def least_budget(outcome):
    return parse_size(re.search(r"least budget that would do on \S+: (\w+)", outcome.errors)[1])


@functools.cache
def _after_imports():
    return launch("-c", "import torch._dynamo").peak


def budget_for(stock):
    return _after_imports() + int(0.45 * (stock.peak - _after_imports()))


def check_example(folder, name, *arguments, must_evict=True, before=(), stock_runs=1):
    for _ in range(stock_runs):
        stock = launch(*before, EXAMPLES / name, folder / "stock", *arguments)
    budget = budget_for(stock)
    command = ["-m", "ebbtide", "run", f"--budget={budget}"]
    ours = launch(*before, *command, EXAMPLES / name, folder / "ours", *arguments)
    assert_bit_identical(saved(folder / "ours"), saved(folder / "stock"))
    assert ours.peak <= budget, ours.errors
    evicted = sum(totals(ours, "swapped out") + totals(ours, "dropped"))
    assert evicted > 0 or not must_evict, ours.errors
    return ours


def check_resumes_without_ebbtide(folder, name, *arguments):
    launch(EXAMPLES / name, folder / "ours", *arguments, "resume")
    ours, stock = saved(folder / "ours")[0], saved(folder / "stock")[0]
    assert_bit_identical(ours[0], stock[0])
    # Lightning does not restore the generator's state.
    assert name == "lightning_module.py" or torch.equal(ours[1], stock[1])
