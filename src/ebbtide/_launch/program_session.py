"""The session that ``ebbtide run`` holds open around a program."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ebbtide._base.import_hook import after_import
from ebbtide._base.sizes import format_size
from ebbtide._base.stderr import say
from ebbtide._launch.messages import print_error
from ebbtide._launch.waits import report_long_waits
from ebbtide._system.limits import resolve_budget
from ebbtide._system.procfs import ROOT, read_counters
from ebbtide._system.ranks import local_ranks

if TYPE_CHECKING:
    from ebbtide import Session

_MARGIN = 32 << 20  # Imports differ a little from run to run.


class ProgramSession:
    """Entered when the program imports torch, and left after its threads and exit handlers end.

    It belongs to the process that made it: a forked child neither starts one nor reports.
    """

    def __init__(
        self,
        *,
        at_end: "Callable[[Session], None] | None" = None,
        device: str | None,
        **options: Any,
    ) -> None:
        """``at_end`` is called once the program is over, while the budget still holds."""
        self._at_end = at_end
        self._start = time.monotonic()
        self._device = device
        self._options = options
        self._pid = os.getpid()
        self._interrupted = False
        self._local_ranks = local_ranks()
        self._session: Session | None = None
        self._abandoned_torch: ModuleType | None = None

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        """Run the program's main thread inside this. The session outlasts the block."""
        # Exit handlers run last to first, so this one follows all of the program's.
        atexit.register(self._leave)
        # Scripts set OMP_NUM_THREADS and the like before they import torch, and those change
        # results. So it can't be imported for them.
        after_import("torch", self._enter)
        try:
            yield
        except BaseException as error:
            self._interrupted = isinstance(error, KeyboardInterrupt)
            if self._session is not None and os.getpid() == self._pid:
                self._session._note_failure(error)
            raise
        finally:
            # Python forgets a module whose import raised, but torch can't be imported twice,
            # and its exit handlers import it.
            if self._abandoned_torch is not None:
                sys.modules.setdefault("torch", self._abandoned_torch)

    def share_ram(self) -> None:
        """Once other ranks are known of, a budget that is a share of RAM becomes this rank's."""
        session, budget = self._session, self._options["budget"]
        if session is None or os.getpid() != self._pid or local_ranks() == self._local_ranks:
            return
        self._local_ranks = local_ranks()
        if _is_on_ram(session) and resolve_budget(budget) < session.stats().budget_bytes:
            from ebbtide._session.following import session_for_program

            session._close(room=0)
            self._session = session_for_program("cpu", **self._options).__enter__()

    def _enter(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            from ebbtide._session.following import session_for_program

            # By its parts, which gVisor lacks: its VmRSS counts all of each library.
            status = read_counters(ROOT / "proc/self/status")
            imported = status.get("RssAnon", 0) + status.get("RssFile", 0)
            session = session_for_program(self._device, **self._options).__enter__()
            _refuse_if_already_over(session, imported)
            self._session = session
            self._start = time.monotonic()
            report_long_waits()
        except Exception as error:
            # Raising this from `import torch` would let the program catch it and run unbudgeted.
            print_error(error)
            if threading.current_thread() is not threading.main_thread():
                os._exit(1)  # SystemExit would end only this thread.
            self._abandoned_torch = sys.modules["torch"]
            raise SystemExit(1) from None

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._abandoned_torch is not None:
            return
        if self._session is None:
            say("the program did not import torch in this process, so no memory was managed")
            return
        seconds = time.monotonic() - self._start
        try:
            if self._at_end is not None:
                self._at_end(self._session)
        finally:
            if _is_on_ram(self._session):
                from ebbtide import _adapter

                _adapter.load().make_room_for_exit()
            # Loading tensors back would break the budget, and so would keeping spare pages while
            # the libraries' destructors are paged in.
            self._session._close(room=0)
        written = sum(each.written_bytes for each in self._session.stats().devices.values())
        hourly = format_size(int(written * 3600 / seconds))
        wear = f"\nwritten to disk an hour: {hourly}, over {seconds:.0f} s"
        say(self._session._summary() + (wear if written else ""))
        if self._interrupted:
            # Python ends by SIGINT only if the last string that it ran raised this, and imports
            # have run others since.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


def _is_on_ram(session: "Session") -> bool:
    return "cpu" in session.stats().devices


def _refuse_if_already_over(session: "Session", imported: int) -> None:
    """The session can release code to get under its budget, but the run's peak has passed it."""
    from ebbtide import BudgetError

    budget = session.stats().budget_bytes
    if not _is_on_ram(session) or imported <= budget:
        return
    session._close(room=0)
    mebibytes = (read_counters(ROOT / "proc/self/status")["VmHWM"] + _MARGIN) >> 20
    raise BudgetError(
        f"ebbtide: a RAM budget of {format_size(budget)} is too small for this process: it held "
        f"{format_size(imported)} by the time that it had imported torch, and that cannot be moved "
        f"any earlier.\nUse a budget of at least {mebibytes} MiB.",
        mebibytes << 20,
    )
