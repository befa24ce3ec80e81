"""``enable`` and ``disable``."""

import inspect
from typing import Any

from ebbtide._launch.bootstrap import Bootstrap
from ebbtide._launch.job import Job
from ebbtide._launch.program_session import ProgramSession
from ebbtide._session.following import FollowingSession
from ebbtide._session.session import Session
from ebbtide._system.options import Options, from_environment
from ebbtide._torch import workers


def enable(budget: int | str | None = None, **options: Any) -> Session:
    """Open a session for the rest of the process, and return it.

    Called again, as when a cell is run twice, it changes that session's budget and options. If
    that fails, the session stays as it was.

    Args:
        budget: As for :class:`Session`. The default is that of ``ebbtide run`` if that started the
            program, else ``EBBTIDE_BUDGET``, else ``"auto"``.
        options: The other arguments of :class:`Session`, whose defaults are found likewise. With no
            ``device``, each device that the program uses gets the budget.
    """
    inspect.signature(Session).bind(**options)
    given = {"budget": budget, **options}
    with Session._lock:
        bootstrap = Bootstrap.current or Bootstrap(Job({}, ""), children=False)
        job = bootstrap.job
        defaults = Options(job.options, job.source) if job.root else from_environment(but=given)
        wanted = defaults.updated(given, "enable()")
        held = bootstrap.session
        if held is not None and held.session is not None and held.is_open():
            held.session.reconfigure(wanted)
            session = held.session
        else:
            if held is None or not held.is_of_this_process():
                held = bootstrap.session = ProgramSession(job)
            session = FollowingSession(wanted, whole_run=False)
            if workers.is_starting():  # It is importing its parent's script, and may be a worker.
                held.start_at_first_use(session)
                return session
            held.start(session)
        Session._yields = None  # It is the program's own now.
        return session


def disable() -> None:
    """Close the session that :func:`enable` opened, if there is one. Tensors stay valid."""
    if Bootstrap.current is not None and Bootstrap.current.session is not None:
        Bootstrap.current.session.stop()
