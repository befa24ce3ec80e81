"""What the callbacks share: a session for each run, and its figures for a logger."""

import dataclasses
import inspect
from typing import Any

import torch

from ebbtide._devices import resolve_device_budget
from ebbtide._session import Session
from ebbtide._stats import Stats


class RunSession:
    def __init__(self, budget: int | str, options: dict[str, Any]) -> None:
        # A mistake should not wait for the training to start.
        inspect.signature(Session).bind(budget, **options)
        resolve_device_budget(budget, torch.device("cpu"))
        self._budget = budget
        self._options = options
        self._session: Session | None = None
        self._own = False

    def open(self, device: torch.device) -> None:
        """A session that is entered already, as under ``ebbtide run``, is used as it is."""
        if self._own and self._session is Session.get_active():
            return  # An exception ended the last run.
        self._own, self._session = False, Session.get_active()
        if self._session is not None:
            return
        session = Session(self._budget, **{"device": device, **self._options})
        try:
            session.__enter__()
        except BaseException:
            session.close()
            raise
        self._own, self._session = True, session

    def close(self) -> None:
        """Tensors stay swapped until they are used, since they may not fit in memory together."""
        if self._own and self._session is not None:
            self._own = False
            self._session._close(room=0)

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
