"""Worker processes that run only when told to: a worker reports, and stops until continued."""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

# Huge pages, and a heap that is never returned: stock PyTorch without its page faults.
TUNED_MALLOC = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=100000000000"
)

_REPORT_FD = "BENCHMARK_REPORT_FD"
_TURN_TIMEOUT_SECONDS = 1200
_PR_SET_PDEATHSIG = 1

Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Command:
    arguments: Sequence[str]
    tuned_malloc: bool = False


@dataclass(kw_only=True)
class Transcript:
    """A worker's reports, each with the `turn_seconds` that it took."""

    reports: list[Report] = field(default_factory=list)
    error: str | None = None  # If it raised, died or hung.


def run_workers(commands: Sequence[Command], *, in_turns: bool) -> list[Transcript]:
    """Run workers to their ends. One that fails does not end the others, and none outlives this.

    All run up to their first report at once. From there on only one runs at a time: for one report
    each if `in_turns`, so that all see the same drift in the machine's speed, and else to its end.
    """
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(_Worker(each))) for each in commands]
        waiting = [worker for worker in workers if worker.wait_for_report()]
        while waiting:
            worker = waiting.pop(0)
            if worker.take_turn():
                waiting.insert(len(waiting) if in_turns else 0, worker)
    return [worker.transcript for worker in workers]


def serve(reports: Iterable[Report]) -> None:
    """The worker's side: spend one turn on each report. Started by hand, it only prints them."""
    if _REPORT_FD not in os.environ:
        for report in reports:
            print(json.dumps(report), flush=True)
        return

    die_with_parent()
    descriptor = int(os.environ.pop(_REPORT_FD))
    os.set_inheritable(descriptor, False)
    with open(descriptor, "w", buffering=1) as pipe:
        try:
            for report in reports:
                pipe.write(json.dumps(report) + "\n")
                os.killpg(os.getpid(), signal.SIGSTOP)
        except Exception as error:
            traceback.print_exc()
            pipe.write(json.dumps({"raised": f"{type(error).__name__}: {error}"}) + "\n")
            raise SystemExit(1) from error


def die_with_parent() -> None:
    """A stopped process cannot notice that its parent was killed, so the kernel has to end it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


class _Worker:
    """A process that follows `serve`. It starts at once, and `close` kills its whole group."""

    def __init__(self, command: Command) -> None:
        self.transcript = Transcript()
        read_fd, write_fd = os.pipe()
        self._pipe = os.fdopen(read_fd)
        try:
            self._process = subprocess.Popen(
                command.arguments,
                cwd=ROOT,
                env={**_environment(command.tuned_malloc), _REPORT_FD: str(write_fd)},
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # Standard output is for the results.
                pass_fds=[write_fd],
                start_new_session=True,
            )
        finally:
            os.close(write_fd)

    def take_turn(self) -> bool:
        """Run until the next report. False if it ended instead.

        The clock runs until the kernel says that every thread has stopped. A thread inside a disk
        transfer stops only when that transfer ends, so no background work goes uncounted.
        """
        start = time.perf_counter()
        os.killpg(self._process.pid, signal.SIGCONT)
        if has_reported := self.wait_for_report():
            self.transcript.reports[-1]["turn_seconds"] = time.perf_counter() - start
        return has_reported

    def wait_for_report(self) -> bool:
        if not select.select([self._pipe], [], [], _TURN_TIMEOUT_SECONDS)[0]:
            return self._end(f"no report in {_TURN_TIMEOUT_SECONDS} s")
        report: Report = json.loads(self._pipe.readline() or "{}")
        if "raised" in report:
            return self._end(report["raised"])
        # WNOWAIT keeps a dead worker's id reserved until `close` has signalled its group.
        event = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert event is not None
        if event.si_code == os.CLD_STOPPED:
            self.transcript.reports.append(report)
            return True
        if event.si_code != os.CLD_EXITED:
            return self._end(f"killed by {signal.Signals(event.si_status).name}")
        # The emulator gives its verdict on races in this status, after the last report.
        return self._end(f"exited with status {event.si_status}" if event.si_status else None)

    def close(self) -> None:
        if self._process.returncode is not None:  # Reaped, so its id may be another's by now.
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()

    def _end(self, error: str | None) -> bool:
        self.transcript.error = error
        self.close()
        return False


def _environment(tuned_malloc: bool) -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop("GLIBC_TUNABLES", None)
    if tuned_malloc:
        environment["GLIBC_TUNABLES"] = TUNED_MALLOC
    # A pool of compiler processes would keep running, and hold memory, while its worker is stopped.
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    paths = filter(None, [environment.get("PYTHONPATH"), str(ROOT / "tests")])  # The emulator.
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}
