"""Run finetune.py twice, stock and then under `ebbtide run`, and compare the two.

Arguments that are not listed here go to finetune.py. Exits with 1 if the weights differ or the
budget is exceeded.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("finetune.py")
MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class Outcome:
    peak_bytes: int
    step_seconds: float
    last_loss: float
    weights: Path


def run_python(*arguments: str) -> int:
    """Run Python to its end, and return its peak resident memory as the kernel counted it."""
    with subprocess.Popen([sys.executable, *arguments]) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"demo: `python {shlex.join(arguments)}` ended with status {process.returncode}")
    return usage.ru_maxrss * 1024


def finetune(launcher: list[str], output: Path, options: list[str]) -> Outcome:
    command = [*launcher, os.path.relpath(SCRIPT), str(output), *options]
    print(f"\n$ python {shlex.join(command)}", flush=True)
    peak_bytes = run_python(*command)
    history = json.loads((output / "history.json").read_text())
    # The first step also creates the optimizer's state.
    steady = history[1:] or history
    return Outcome(
        peak_bytes=peak_bytes,
        step_seconds=statistics.median(step["seconds"] for step in steady),
        last_loss=history[-1]["loss"],
        weights=output / "weights.pt",
    )


def same_bits(first: Path, second: Path) -> bool:
    # Imported only now, since a child's peak starts from the memory of its parent.
    import torch

    ours, theirs = (torch.load(path, mmap=True) for path in (first, second))
    return ours.keys() == theirs.keys() and all(
        torch.equal(*(state[name].reshape(-1).view(torch.uint8) for state in (ours, theirs)))
        for name in ours
    )


def print_comparison(outcomes: dict[str, Outcome], base_bytes: int) -> None:
    print(f"\n{'':8}{'peak':>11}{'above imports':>16}{'step':>10}{'last loss':>12}")
    for name, outcome in outcomes.items():
        print(
            f"{name:8}{outcome.peak_bytes / MIB:7.0f} MiB"
            f"{(outcome.peak_bytes - base_bytes) / MIB:12.0f} MiB"
            f"{outcome.step_seconds:8.2f} s{outcome.last_loss:12.6f}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--share",
        type=float,
        default=0.4,
        help="the budget, as a fraction of the memory that stock adds to imports (default: 0.4)",
    )
    arguments, options = parser.parse_known_args()

    # Ahead of time, so that a compiler's memory is not counted as training's.
    run_python("-m", "ebbtide", "build")
    print("Measuring the memory that imports take", flush=True)
    # It skips shutdown, where the destructors of torch's libraries can page in 100 MiB more.
    base_bytes = run_python("-c", f"import os, runpy; runpy.run_path({str(SCRIPT)!r}); os._exit(0)")

    with tempfile.TemporaryDirectory(prefix="ebbtide-demo-") as folder:
        stock = finetune([], Path(folder, "stock"), options)
        budget_mib = int(base_bytes + arguments.share * (stock.peak_bytes - base_bytes)) // MIB
        launcher = ["-m", "ebbtide", "run", "--device", "cpu", "--budget", f"{budget_mib}MiB"]
        managed = finetune(launcher, Path(folder, "ebbtide"), options)
        identical = same_bits(stock.weights, managed.weights)

    within_budget = managed.peak_bytes <= budget_mib * MIB
    print_comparison({"stock": stock, "ebbtide": managed}, base_bytes)
    print(f"\nWithin the budget of {budget_mib} MiB: {'yes' if within_budget else 'NO'}")
    print(f"Weights identical, bit for bit: {'yes' if identical else 'NO'}")
    return 0 if identical and within_budget else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
