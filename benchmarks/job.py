"""The harness's side of taking turns: a worker process that runs only when told to."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.protocol import Report

ROOT = Path(__file__).resolve().parent.parent

# Huge pages, and a heap that is never returned: stock PyTorch without its page faults.
TUNED_MALLOC = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=100000000000"
)

_TURN_TIMEOUT_SECONDS = 1200


class JobError(Exception):
    """A worker raised, died or hung."""


@dataclass(frozen=True, kw_only=True)
class Command:
    label: str
    arguments: tuple[str, ...]  # To Python.
    tuned_malloc: bool = False


@dataclass(frozen=True)
class Turn:
    seconds: float
    report: Report


class Job:
    """A worker that follows `protocol.serve`. It sets up at once; `close` kills it."""

    def __init__(self, command: Command) -> None:
        self._label = command.label
        read_fd, write_fd = os.pipe()
        self._pipe = os.fdopen(read_fd)
        try:
            self._process = subprocess.Popen(
                [sys.executable, *command.arguments, "--report-fd", str(write_fd)],
                cwd=ROOT,
                env=_environment(command.tuned_malloc),
                stdin=subprocess.DEVNULL,
                pass_fds=[write_fd],
                start_new_session=True,
            )
        finally:
            os.close(write_fd)

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_stopped(self) -> Report:
        if not select.select([self._pipe], [], [], _TURN_TIMEOUT_SECONDS)[0]:
            raise JobError(f"{self._label}: no report in {_TURN_TIMEOUT_SECONDS} s")
        line = self._pipe.readline()
        report: Report = json.loads(line) if line else {}
        if "error" in report:
            raise JobError(f"{self._label}: {report['error']}")
        # WNOWAIT keeps a dead worker's id reserved until `close` has signalled its group.
        event = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert event is not None
        if event.si_code == os.CLD_EXITED:
            raise JobError(f"{self._label}: exited with status {event.si_status}")
        if event.si_code != os.CLD_STOPPED:
            raise JobError(f"{self._label}: killed by {signal.Signals(event.si_status).name}")
        return report

    def take_turn(self) -> Turn:
        """Run until the next report.

        The clock runs until the kernel says that every thread has stopped. A thread inside a disk
        transfer stops only when that transfer ends, so no background work goes uncounted.
        """
        start = time.perf_counter()
        os.killpg(self.pid, signal.SIGCONT)
        report = self.wait_until_stopped()
        return Turn(time.perf_counter() - start, report)

    def close(self) -> None:
        if self._process.returncode is not None:  # Reaped, so its id may be another's by now.
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()


@contextlib.contextmanager
def started(*commands: Command) -> Iterator[list[Job]]:
    """Give jobs that have finished setting up and are stopped. None outlives the block."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(contextlib.closing(Job(command))) for command in commands]
        for job in jobs:
            job.wait_until_stopped()
        yield jobs


def take_turns(jobs: Sequence[Job], rounds: int) -> Iterator[list[Turn]]:
    """Give each job one turn a round, so that all see the same drift in the machine's speed."""
    for _ in range(rounds):
        yield [job.take_turn() for job in jobs]


def _environment(tuned_malloc: bool) -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop("GLIBC_TUNABLES", None)
    if tuned_malloc:
        environment["GLIBC_TUNABLES"] = TUNED_MALLOC
    # A pool of compiler processes would keep running, and hold memory, while its job is stopped.
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    return environment
