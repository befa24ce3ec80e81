"""A memory budget for Hugging Face's ``Trainer``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer, TrainerCallback

from ebbtide._session.stats import Stats
from ebbtide.integrations._run import RunSession


class SessionCallback(TrainerCallback):
    """Runs ``train()`` in a session, and adds its statistics to what the trainer logs.

    It takes :class:`ebbtide.Session`'s arguments. Their defaults are ``EBBTIDE_BUDGET`` and so
    on, and the trainer's device.
    """

    def __init__(self, budget: int | str | None = None, **options: Any) -> None:
        self._run = RunSession(budget, options)
        self._in_train = False

    def stats(self) -> Stats | None:
        """Those of the present or the last run."""
        return self._run.stats()

    def close(self) -> None:
        """After an exception in a ``train()`` of your own that does not call ``Trainer``'s."""
        self._run.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.open(args.device, is_running=lambda: self._in_train)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs.get("logs") or {}):
            metrics = self._run.metrics()
            logs.update(metrics)  # For the callbacks that follow.
            if state.log_history:
                state.log_history[-1].update(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.close()

    @contextlib.contextmanager
    def _around_train(self, args: Any) -> Iterator[None]:
        self._in_train = True
        try:
            self._run.open(args.device, is_running=lambda: self._in_train)
            yield
        finally:
            self._in_train = False
            self._run.close()


def _in_sessions(train: Callable[..., Any]) -> Callable[..., Any]:
    """No event of a callback comes before a checkpoint is loaded, or after an exception."""

    @functools.wraps(train)
    def train_in_session(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            callbacks = self.callback_handler.callbacks
            # The `report_to` loggers come first, and would miss what is added to the logs later.
            callbacks.sort(key=lambda callback: not isinstance(callback, SessionCallback))
            for callback in callbacks:
                if isinstance(callback, SessionCallback):
                    stack.enter_context(callback._around_train(self.args))
            return train(self, *args, **kwargs)

    return train_in_session


Trainer.train = _in_sessions(Trainer.train)  # type: ignore[method-assign]
