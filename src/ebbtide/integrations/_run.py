"""What the callbacks share: a session for each run, and its figures for a logger."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ebbtide._session import log
from ebbtide._session.session import Session
from ebbtide._session.stats import Stats
from ebbtide._system.limits import resolve_budget
from ebbtide._system.options import SMALLEST_STORAGE, from_environment


class RunSession:
    # The one that entered a session and has not closed it, and whether its run is still going.
    _owner: ClassVar["tuple[RunSession, Callable[[], bool]] | None"] = None

    def __init__(self, budget: int | str | None, options: dict[str, Any]) -> None:
        # A mistake should not wait for the training to start.
        inspect.signature(Session).bind(budget, **options)
        given = {"budget": budget, **options}
        self._options = from_environment(but=given).updated(given, "the callback")
        resolve_budget(self._options.values.get("budget", "auto"))
        self._has_own_budget = budget is not None
        self._session: Session | None = None

    def open(self, device: torch.device, *, is_running: Callable[[], bool]) -> None:
        """A session that is entered already, as under ``ebbtide run``, is used as it is.

        But one that an interrupted run left behind is closed first, and one that was inherited from
        a parent process gives way to a budget of the callback's own.
        """
        if RunSession._owner is not None:
            owner, owner_is_running = RunSession._owner
            if not owner_is_running() or owner._session is not Session.get_active():
                owner.close()
        if Session._yields is not None and not self._has_own_budget:
            torch.empty(SMALLEST_STORAGE, device=device)  # An inherited session may await this.
        self._session = Session.get_active()
        if self._session is not None and not (Session._yields and self._has_own_budget):
            return
        log.show()
        self._session = Session(**{"device": device, **self._options.values})
        self._session._source = self._options.source
        RunSession._owner = self, is_running
        try:
            self._session.__enter__()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Tensors stay swapped until they are used, since they may not fit in memory together."""
        if self._session is not None and RunSession._owner and RunSession._owner[0] is self:
            self._session._close(room=0)
            RunSession._owner = None

    def stats(self) -> Stats | None:
        return None if self._session is None else self._session.stats()

    def metrics(self) -> dict[str, float]:
        """The last step's counters."""
        if (stats := self.stats()) is None:
            return {}
        counters = dataclasses.asdict(stats.last_step)
        counters["unmanaged_bytes"] = sum(counters["unmanaged_bytes"].values())
        del counters["steps"], counters["inferred_steps"]
        return {f"ebbtide/{name}": value for name, value in counters.items()}
