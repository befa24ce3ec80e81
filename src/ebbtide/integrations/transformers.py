"""A memory budget for Hugging Face's ``Trainer``."""

from typing import Any

from transformers import TrainerCallback

from ebbtide._stats import Stats
from ebbtide.integrations._run import RunSession


class SessionCallback(TrainerCallback):
    """Runs ``train()`` in a session, and adds its statistics to ``state.log_history``.

    It takes :class:`ebbtide.Session`'s arguments. The device defaults to the trainer's.
    """

    def __init__(self, budget: int | str = "auto", **options: Any) -> None:
        self._run = RunSession(budget, options)

    def stats(self) -> Stats | None:
        """Those of the present or the last run."""
        return self._run.stats()

    def close(self) -> None:
        """For a run that an exception ended, of which ``Trainer`` does not tell its callbacks."""
        self._run.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.open(args.device)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs.get("logs") or {}):
            metrics = self._run.metrics()
            logs.update(metrics)  # For the callbacks that follow.
            if state.log_history:
                state.log_history[-1].update(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.close()
