"""The session with no budget that the manual controls use when the program has entered none."""

import atexit
import threading

import torch

from ebbtide import _adapter
from ebbtide._session.setup import setup_without_budget

_POLL_SECONDS = 0.25

_lock = threading.Lock()
_exiting = threading.Event()
_unpinner: threading.Thread | None = None


def open_standby_session(device: torch.device) -> None:
    options = setup_without_budget(device).prepare_engine()
    _adapter.load().stand_by(str(device), options)


def start_unpinning() -> None:
    """Start a thread that frees a device's idle pinned memory. The engine has none for that."""
    global _unpinner
    with _lock:
        if _unpinner is None:
            _unpinner = threading.Thread(
                target=_unpin_while_idle, name="ebbtide-unpin", daemon=True
            )
            _unpinner.start()


def _unpin_while_idle() -> None:
    global _unpinner
    while not _exiting.wait(_POLL_SECONDS):
        with _lock:
            if not _adapter.load().rest():
                _unpinner = None
                return


@atexit.register
def _stop_unpinning() -> None:
    _exiting.set()
    if (unpinner := _unpinner) is not None:
        unpinner.join()
