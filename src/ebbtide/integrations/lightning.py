"""A memory budget for Lightning's ``Trainer``."""

import importlib.util
import sys
import weakref
from typing import TYPE_CHECKING, Any

from ebbtide._session.stats import Stats
from ebbtide._system.ranks import known_local_ranks
from ebbtide.integrations._run import RunSession

# The library comes under two names, and a trainer takes only callbacks from its own.
if TYPE_CHECKING or (
    importlib.util.find_spec("lightning") is not None
    and ("lightning" in sys.modules or "pytorch_lightning" not in sys.modules)
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback


class SessionCallback(Callback):
    """Runs each stage, such as ``fit()``, in a session, and logs its statistics.

    It takes :class:`ebbtide.Session`'s arguments. Their defaults are ``EBBTIDE_BUDGET`` and so
    on, and the trainer's device.
    """

    def __init__(self, budget: int | str | None = None, **options: Any) -> None:
        self._run = RunSession(budget, options)

    def stats(self) -> Stats | None:
        """Those of the present or the last stage."""
        return self._run.stats()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        reference = weakref.ref(trainer)

        def is_running() -> bool:
            owner = reference()
            return owner is not None and owner.state.status == "running" and self in owner.callbacks

        with known_local_ranks(trainer.world_size // trainer.num_nodes):
            self._run.open(trainer.strategy.root_device, is_running=is_running)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        pl_module.log_dict({name: float(value) for name, value in self._run.metrics().items()})

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._run.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._run.close()
