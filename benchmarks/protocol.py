"""The worker's side of taking turns: report one line of JSON, then stop until continued."""

import argparse
import ctypes
import json
import os
import signal
import sys
from collections.abc import Iterable
from typing import Any

Report = dict[str, Any]

_PR_SET_PDEATHSIG = 1


def add_protocol_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report-fd", type=int, help=argparse.SUPPRESS)


def _die_with_parent() -> None:
    """A stopped worker cannot notice that the harness was killed, so the kernel has to end it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def follow(reports: Iterable[Report]) -> None:
    """For a worker's child, which keeps step with it and reports nothing."""
    _die_with_parent()
    for _ in reports:
        pass


def serve(reports: Iterable[Report], report_fd: int | None) -> None:
    """Spend one turn on each of `reports`. With no descriptor, print them without stopping."""
    if report_fd is None:
        for report in reports:
            print(json.dumps(report), flush=True)
        return

    _die_with_parent()
    os.set_inheritable(report_fd, False)
    with open(report_fd, "w", buffering=1) as pipe:
        try:
            for report in reports:
                pipe.write(json.dumps(report) + "\n")
                os.killpg(os.getpid(), signal.SIGSTOP)
        except Exception as error:
            if not hasattr(error, "needed_bytes"):  # A refused budget explains itself.
                sys.excepthook(type(error), error, error.__traceback__)
            pipe.write(json.dumps({"error": f"{type(error).__name__}: {error}"}) + "\n")
            raise SystemExit(1) from error
