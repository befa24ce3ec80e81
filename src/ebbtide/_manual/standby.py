"""The tiers that the manual controls use where no session is current."""

import atexit
import threading

import torch

from ebbtide import _adapter
from ebbtide._session.setup import setup_without_budget

_REST_SECONDS = 0.25

_lock = threading.Lock()
_exiting = threading.Event()
_rester: threading.Thread | None = None


def stand_by(device: torch.device) -> None:
    options = setup_without_budget(device).prepare_engine()
    _adapter.load().stand_by(str(device), options)


def start_resting() -> None:
    """RAM has the engine's watchdog, but a device's runtime has no thread to unpin idle memory."""
    global _rester
    with _lock:
        if _rester is None:
            _rester = threading.Thread(target=_rest, name="ebbtide-rest", daemon=True)
            _rester.start()


def _rest() -> None:
    global _rester
    while not _exiting.wait(_REST_SECONDS):
        with _lock:
            if not _adapter.load().rest():
                _rester = None
                return


@atexit.register
def _stop_resting() -> None:
    _exiting.set()
    if (rester := _rester) is not None:
        rester.join()
