"""Run finetune.py stock, with checkpointing and a chunked loss, and under `ebbtide run`.

It uses a GPU if there is one. Arguments that are not listed here go to finetune.py. Exits with 1 if
ebbtide's weights differ from stock's, or it exceeds its budget.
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
    on_gpu: bool
    peak_bytes: int
    step_seconds: float
    last_loss: float
    weights: Path


def run_python(*arguments: str) -> int:
    """Run Python to its end, and return its peak resident memory as the kernel counted it."""
    environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ}  # For repeatable products.
    with subprocess.Popen([sys.executable, *arguments], env=environment) as process:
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
    # The first steps run cold code, and have no plan.
    steady = history["steps"][len(history["steps"]) // 2 :]
    return Outcome(
        on_gpu=history["gpu_peak_bytes"] is not None,
        peak_bytes=history["gpu_peak_bytes"] or peak_bytes,
        step_seconds=statistics.median(step["seconds"] for step in steady),
        last_loss=steady[-1]["loss"],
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


def print_comparison(outcomes: dict[str, Outcome]) -> None:
    stock = outcomes["stock"]
    print(f"\n{'GPU' if stock.on_gpu else 'CPU':28}{'peak':>11}{'step':>10}{'last loss':>12}  bits")
    for name, outcome in outcomes.items():
        print(
            f"{name:28}{outcome.peak_bytes / MIB:7.0f} MiB{outcome.step_seconds:8.2f} s"
            f"{outcome.last_loss:12.6f}  "
            + ("stock's" if same_bits(stock.weights, outcome.weights) else "others")
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--share",
        type=float,
        default=0.9,
        help="the budget, as a fraction of checkpointing's peak (default: 0.9)",
    )
    arguments, options = parser.parse_known_args()

    # Ahead of time, so that a compiler's memory is not counted as training's.
    run_python("-m", "ebbtide", "build")
    with tempfile.TemporaryDirectory(prefix="ebbtide-demo-") as folder:
        stock = finetune([], Path(folder, "stock"), options)
        rival = finetune([], Path(folder, "checkpointing"), [*options, "--checkpointing"])
        budget_mib = int(arguments.share * rival.peak_bytes) // MIB
        launcher = ["-m", "ebbtide", "run", "--budget", f"{budget_mib}MiB"]
        launcher += ["--device", "cuda" if stock.on_gpu else "cpu"]
        ours = finetune(launcher, Path(folder, "ebbtide"), options)
        print_comparison({"stock": stock, "checkpointing, chunked loss": rival, "ebbtide": ours})
        identical = same_bits(stock.weights, ours.weights)

    within_budget = ours.peak_bytes <= budget_mib * MIB
    print(f"\nWithin the budget of {budget_mib} MiB: {'yes' if within_budget else 'NO'}")
    print(f"Weights identical to stock's, bit for bit: {'yes' if identical else 'NO'}")
    return 0 if identical and within_budget else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
