"""Train a Llama of 1B parameters, with 16 GB of weights, gradients and AdamW state, in 3 GiB.

Exits with 1 if the disk lacks the space, or if the run fails or exceeds its budget.
"""

import argparse
import shutil
import sys

from benchmarks.job import Command, JobError, started
from benchmarks.text import mebibytes, section
from ebbtide._system.disk import resolve_disk

BUDGET = 3 << 30
SPACE = 24 << 30


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    steps = parser.parse_args().steps
    folder = resolve_disk(None, "auto", None).folder or "."
    if (free := shutil.disk_usage(folder).free) < SPACE:
        print(
            f"This needs {mebibytes(SPACE)} of disk, and {folder} has {mebibytes(free)}. "
            "Set EBBTIDE_SPILL_DIR to a roomier folder."
        )
        return 1
    options = (f"--steps={steps}", f"--budget={BUDGET}", "--no-digests")
    command = Command(label="llama-1b", arguments=("-m", "benchmarks.worker", "llama-1b", *options))
    try:
        with started(command) as (job,):
            turns = [job.take_turn() for _ in range(steps)]
    except JobError as error:
        print(error)
        return 1
    rows = [
        [
            str(number),
            f"{turn.seconds:.1f} s",
            f"{turn.report['loss']:.4f}",
            mebibytes(turn.report["peak_bytes"]),
            mebibytes(turn.report["stats"]["written_bytes"]),
            f"{turn.report['stats']['stall_seconds']:.1f} s",
        ]
        for number, turn in enumerate(turns, 1)
    ]
    columns = ["step", "time", "loss", "peak", "written", "stall"]
    print(section(f"Llama 1B within {mebibytes(BUDGET)}.", columns, rows))
    return int(turns[-1].report["peak_bytes"] > BUDGET)


if __name__ == "__main__":
    sys.exit(main())
