"""The trace and the report that ``ebbtide run`` writes."""

import os
from pathlib import Path

from ebbtide._base.files import is_stream, replace_file
from ebbtide._base.rank import rank
from ebbtide._base.stderr import say
from ebbtide._launch.job import Job
from ebbtide._launch.ledger import Ledger
from ebbtide._launch.messages import print_error
from ebbtide._session.session import Session


class Outputs:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.are_due = bool(job.trace or job.report)

    def after_step(self, session: Session) -> None:
        step = self._job.trace_step
        if self.are_due and step is not None and session.stats().steps >= step:
            self._write(session)

    def at_end(self, session: Session) -> None:
        if self.are_due and self._job.trace_step is not None:
            say(f"the program ended before step {self._job.trace_step}, so its last is recorded")
        if self.are_due:
            self._write(session)

    def _write(self, session: Session) -> None:
        from ebbtide._report import render_page
        from ebbtide._trace.file import write_trace

        self.are_due = False
        try:
            saved = session._saved_trace()
        except RuntimeError as error:
            return print_error(error)
        suffix = own_suffix(self._job)
        for name in filter(None, (self._job.trace, self._job.report)):
            path = Path(name)
            path = path if is_stream(path) else path.with_name(f"{path.stem}{suffix}{path.suffix}")
            try:
                if name == self._job.trace:
                    write_trace(path, saved)
                else:
                    replace_file(path, render_page(saved))
                say(f"wrote {path}")
            except (OSError, ValueError) as error:
                print_error(error)


def own_suffix(job: Job) -> str:
    """Ranks and children are given the same names, and would replace each other's files."""
    number, ledger = rank(), Ledger(job.ledger)
    if job.root == os.getpid():
        return f".rank{number}" if number else ""
    if number is not None:
        ledger.add("output", str(number))
        claims = [each.pid for each in ledger.entries("output") if each.text == str(number)]
        if claims[:1] in ([], [os.getpid()]):
            return f".rank{number}"
    return f".pid{os.getpid()}"
