"""Fine-tune Hugging Face models on an accelerator: ebbtide beside stock and checkpointing.

Prints Markdown. Exits with 1 if a job fails, or if ebbtide exceeds a budget or changes a loss. A
refused budget and a missed target are only reported.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.accelerator.jobs import EXTRA_WAYS, JOBS, PROFILES
from benchmarks.accelerator.report import broken_promises, jobs_report
from benchmarks.accelerator.results import Run, load
from benchmarks.job import ROOT


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add("--emulated", action="store_true", help="on the emulator, where large tensors are hollow")
    add("--profile", choices=PROFILES, action="append", help="the emulated card; default: both")
    add("--job", choices=JOBS, action="append", help="default: all but llama-1b and toy")
    add("--batch", type=int, help="default: the job's own, for a card of this size")
    add("--half-batch", action="store_true", help="halve the job's own, to save time on a card")
    add("--warmup", type=int, default=8, help="how many steps come before the timed ones")
    add("--steps", type=int, default=6, help="how many to time")
    add("--all-ways", action="store_true", help=f"add: {'; '.join(EXTRA_WAYS)}")
    add("--results", type=Path, help="keep each run here, as a line of JSON")
    add("--traces", type=Path, help="a folder for each job's trace at checkpointing's peak")
    arguments = parser.parse_args(argv)
    if arguments.profile and not arguments.emulated:
        parser.error("--profile needs --emulated")
    if arguments.steps < 1 or arguments.warmup < 0:
        parser.error("--steps must be at least 1, and --warmup at least 0")
    return arguments


def _run_job(job: str, profile: str | None, results: Path, arguments: argparse.Namespace) -> int:
    """In a process of its own, since an error on a device spoils the process."""
    command = [sys.executable, "-m", "benchmarks.accelerator.worker", job, str(results.resolve())]
    command += [f"--warmup={arguments.warmup}", f"--steps={arguments.steps}"]
    command += [f"--batch={arguments.batch}"] if arguments.batch else []
    command += [f"--traces={arguments.traces.resolve()}"] if arguments.traces else []
    command += ["--half-batch"] if arguments.half_batch else []
    command += ["--all-ways"] if arguments.all_ways else []
    if profile is not None:
        emulator = ["-m", "simulator", "--profile", profile, "--hollow", "--host-time"]
        command = [sys.executable, *emulator, *command]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    profiles = (arguments.profile or PROFILES) if arguments.emulated else [None]
    jobs = arguments.job or [name for name, job in JOBS.items() if job.by_default]
    if arguments.traces:
        arguments.traces.mkdir(parents=True, exist_ok=True)
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        results = arguments.results or Path(scratch, "jobs.jsonl")
        results.write_text("")
        for profile in profiles:
            for job in jobs:
                earlier = len(load(results, Run))
                if status := _run_job(job, profile, results, arguments):
                    failures.append(f"{job}: its process ended with status {status}")
                runs = load(results, Run)[earlier:]
                print(jobs_report(runs), end="\n\n", flush=True)
                failures += broken_promises(runs)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
