"""The session that is held open around one process of a program."""

import multiprocessing.util
import os
import sys
import threading
import time
from types import ModuleType

from ebbtide import _adapter
from ebbtide._base.budget_error import BudgetError
from ebbtide._base.sizes import format_size
from ebbtide._base.stderr import say
from ebbtide._launch import first_use, outcome, ram_shares
from ebbtide._launch.job import Job
from ebbtide._launch.ledger import Ledger
from ebbtide._launch.messages import print_error
from ebbtide._launch.outputs import Outputs
from ebbtide._launch.waits import report_long_waits
from ebbtide._session import log
from ebbtide._session.following import FollowingSession
from ebbtide._session.session import Session
from ebbtide._system.options import Options
from ebbtide._system.procfs import ROOT, read_counters

_MARGIN = 32 << 20  # Imports differ a little from run to run.


class ProgramSession:
    """Left after the program's threads and exit handlers end. A forked child needs its own."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.session: FollowingSession | None = None
        self.abandoned_torch: ModuleType | None = None  # If its import ended in our error.
        self._prepared: FollowingSession | None = None
        self._pid = os.getpid()
        self._is_root = job.root == self._pid
        self._ledger = Ledger(job.ledger)
        self._outputs = Outputs(job)
        self._start = time.monotonic()
        self._ending = threading.RLock()
        self._has_started = self._has_reported = False

    def after_import(self) -> None:
        """The first process gets its budget now, and a descendant once it shows that it trains."""
        try:
            ram_shares.watch_ranks(self._ledger, _share_ram)
            if self._is_root and self.job.hint:
                say(self.job.hint)
            if not self._is_root or self.job.is_launcher:
                return self._wait(forked=False)
            # By its parts, which gVisor lacks: its VmRSS counts all of each library.
            status = read_counters(ROOT / "proc/self/status")
            self.start(self._session_of_job(is_late=False))
            self._cover_imports(status.get("RssAnon", 0) + status.get("RssFile", 0))
        except Exception as error:
            # Raising this from `import torch` would let the program catch it and run unbudgeted.
            print_error(error)
            if threading.current_thread() is not threading.main_thread():
                os._exit(1)  # SystemExit would end only this thread.
            self.abandoned_torch = sys.modules["torch"]
            raise SystemExit(1) from None

    def for_forked_child(self) -> "ProgramSession":
        child = ProgramSession(self.job)
        child._wait(forked=True)
        return child

    def start(self, session: FollowingSession) -> None:
        log.show()
        yields, Session._yields = Session._yields, None
        try:
            session.__enter__()
        except BaseException:
            session._close(room=0)
            raise
        finally:
            Session._yields = yields
        session._after_step = self._outputs.after_step
        self.session, self._start, self._has_reported = session, time.monotonic(), False
        self._ledger.add("managed")
        if not self._has_started:
            self._has_started = True
            report_long_waits()
            _adapter.load().before_termination(self._on_sigterm)
            # A forked child of multiprocessing's runs no exit handler, but it runs these.
            if multiprocessing.parent_process() is not None:
                multiprocessing.util.Finalize(None, self.at_exit, exitpriority=-100)

    def start_at_first_use(self, session: FollowingSession) -> None:
        self._prepared = session
        self._wait(forked=False)

    def stop(self) -> None:
        """Before the program's end: swapped tensors come back."""
        if os.getpid() != self._pid:
            return
        Session._yields = None
        if self.session is None:
            first_use.stop_waiting()
        elif self.is_open():
            self._finish(room=None)

    def is_of_this_process(self) -> bool:
        return os.getpid() == self._pid

    def is_open(self) -> bool:
        return self.session is not None and self.session._is_open()

    def note_failure(self, error: BaseException | None) -> None:
        if self.session is not None and self.is_open():
            self.session._note_failure(error)

    def has_used_tensors(self) -> bool:
        return self.session is not None and self.session._ensure_record()

    def at_exit(self) -> None:
        if os.getpid() != self._pid or self.abandoned_torch is not None:
            return
        if not self._is_root and isinstance(error := getattr(sys, "last_value", None), BudgetError):
            self.note_failure(error)
        if self.session is not None and not self._has_reported:
            # Loading tensors back would break the budget, and so would keeping spare pages while
            # the libraries' destructors are paged in.
            self._finish(room=0)
        elif self._is_root and self.session is None and not outcome.managed_children(self.job):
            say(f"no memory was managed: no process used a large tensor. {outcome.CHILDREN_NEED}")

    def _wait(self, *, forked: bool) -> None:
        self._ledger.add("waits")
        Session._yields = self._yield
        device = self.job.options.get("device")
        first_use.await_first_use(self._on_first_use, device=device, forked=forked)

    def _on_first_use(self, device: str) -> None:
        with Session._lock:
            if self.session is not None or Session.get_active() is not None:
                return
            if (session := self._prepared) is None:
                session = self._session_of_job(is_late=True)
            else:  # A fork server may have prepared it.
                self._pid = os.getpid()
                session._open()
            self.start(session)
            session._on_first_use(device)

    def _session_of_job(self, *, is_late: bool) -> FollowingSession:
        options = Options(self.job.options, self.job.source)
        return FollowingSession(options, whole_run=True, is_late=is_late)

    def _yield(self) -> None:
        """The program opens a session of its own, which takes the place of an inherited one."""
        Session._yields = None
        self._ledger.add("managed")
        if self.session is None:
            first_use.stop_waiting()
        else:
            self._has_reported = True
            self.session._close(room=0)

    def _cover_imports(self, imported: int) -> None:
        """The session can release code to fit its budget, but the run's peak has passed it."""
        assert self.session is not None
        if (ram := self.session._in_ram()) is None or ram.grow_to(imported):
            return
        self.session._close(room=0)
        mebibytes = (read_counters(ROOT / "proc/self/status")["VmHWM"] + _MARGIN) >> 20
        raise BudgetError(
            f"ebbtide: a RAM budget of {format_size(ram.budget)} is too small for this process: it "
            f"held {format_size(imported)} by the time that it had imported torch, and that cannot "
            f"be moved any earlier.\nUse a budget of at least {mebibytes} MiB.",
            mebibytes << 20,
        )

    def _on_sigterm(self) -> None:
        """On a thread of its own, while the program goes on. The signal then ends the process."""
        with self._ending:
            if self.session is not None and self.is_open() and not self._has_reported:
                self._has_reported = True
                say("terminated")
                self._outputs.at_end(self.session)
                self._report(self.session)

    def _finish(self, *, room: int | None) -> None:
        session = self.session
        assert session is not None
        with self._ending:
            self._has_reported = True
            was_used = session._ensure_record()
            is_launcher = self._is_root and not was_used and outcome.managed_children(self.job)
            try:
                if not is_launcher:
                    self._outputs.at_end(session)
            finally:
                if room == 0 and session._is_open() and session._in_ram() is not None:
                    _adapter.load().make_room_for_exit()
                session._close(room)
            child = outcome.unmanaged_child(self.job) if self._is_root else None
            if child and not was_used:
                say(f"no memory was managed: {child}")
            elif not is_launcher:
                self._report(session)
                if child and session.stats().steps <= 1:
                    say(child)
                elif self._is_root and not was_used and session.stats().devices:
                    say("no memory was managed: the program used no tensor of 64 KiB or more")

    def _report(self, session: FollowingSession) -> None:
        seconds = time.monotonic() - self._start
        written = sum(each.written_bytes for each in session.stats().devices.values())
        hourly = format_size(int(written * 3600 / seconds))
        wear = f"\nwritten to disk an hour: {hourly}, over {seconds:.0f} s"
        say(session._summary() + (wear if written else ""))


def _share_ram() -> None:
    session = Session.get_active()
    if isinstance(session, FollowingSession):
        ram_shares.take_share(session, session.options.values.get("budget", "auto"))
