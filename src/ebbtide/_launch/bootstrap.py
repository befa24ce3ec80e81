"""Applying a job to this process. Every Python descendant imports this, so it imports little."""

import atexit
import importlib
import os
from typing import TYPE_CHECKING

from ebbtide._base.import_hook import after_import
from ebbtide._launch.job import Job

if TYPE_CHECKING:
    from ebbtide._launch.program_session import ProgramSession


class Bootstrap:
    """Waits for the program to import torch. It cannot do that itself: scripts first set
    ``OMP_NUM_THREADS`` and the like, and those change results."""

    current: "Bootstrap | None" = None

    def __init__(self, job: Job, *, children: bool = True) -> None:
        """A later one replaces it, as when a descendant is ``ebbtide run`` itself."""
        self.job = job
        self.session: ProgramSession | None = None
        self._children = children
        self._pid = os.getpid()
        Bootstrap.current = self
        # Exit handlers run last to first, so this one follows all of the program's.
        atexit.register(self._at_exit)

    def arm(self) -> None:
        after_import("torch", self._after_torch)

    def _after_torch(self) -> None:
        if Bootstrap.current is not self or not (self._children or os.getpid() == self._pid):
            return
        from ebbtide._launch.program_session import ProgramSession

        self.session = ProgramSession(self.job)
        self.session.after_import()
        if self._children:
            # After the session's own handler, which takes the parent's budget off the child.
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        if Bootstrap.current is self and self.session is not None:
            self.session = self.session.for_forked_child()

    def _at_exit(self) -> None:
        if Bootstrap.current is not self:
            return
        if self.session is not None:
            self.session.at_exit()
        elif self.job.root == os.getpid():
            from ebbtide._launch.outcome import report_no_torch

            report_no_torch(self.job)


def resume() -> None:
    """In a descendant, before its program starts."""
    if (job := Job.inherited()) is None:
        return
    if job.handler is not None:
        importlib.import_module(job.handler).start(job)
    else:
        Bootstrap(job).arm()
