"""What the callbacks share: a session for each run, and its figures for a logger."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ebbtide._session.devices import resolve_device_budget
from ebbtide._session.session import Session
from ebbtide._session.stats import Stats


class RunSession:
    # The one that entered a session and has not closed it, and whether its run is still going.
    _owner: ClassVar["tuple[RunSession, Callable[[], bool]] | None"] = None

    def __init__(self, budget: int | str, options: dict[str, Any]) -> None:
        # A mistake should not wait for the training to start.
        inspect.signature(Session).bind(budget, **options)
        resolve_device_budget(budget, torch.device("cpu"))
        self._budget = budget
        self._options = options
        self._session: Session | None = None

    def open(self, device: torch.device, *, is_running: Callable[[], bool]) -> None:
        """A session that is entered already, as under ``ebbtide run``, is used as it is.

        But one that an interrupted run left behind is closed first.
        """
        if RunSession._owner is not None:
            owner, owner_is_running = RunSession._owner
            if not owner_is_running() or owner._session is not Session.get_active():
                owner.close()
        self._session = Session.get_active()
        if self._session is not None:
            return
        self._session = Session(self._budget, **{"device": device, **self._options})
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
        del counters["steps"]
        return {f"ebbtide/{name}": value for name, value in counters.items()}
