"""The functions of torch that reach a tensor's bytes in RAM without calling an operator."""

import atexit
import faulthandler
import gc
import inspect
import os
import sys
from types import ModuleType

import torch

from ebbtide import _adapter
from ebbtide._torch import libraries, patch, storages
from ebbtide._torch.frames import OWN_FOLDERS


@patch.once
def watch() -> None:
    """Wrap them for good, and the functions that install signal handlers or load libraries."""
    engine, native, signals = _adapter.load(), torch._C, sys.modules["_signal"]
    tensor, storage = native.TensorBase, native.StorageBase
    engine.watch_ram_routes(
        tensor,
        storage,
        torch.nn.Parameter,
        patch.find(tensor, "tolist"),
        [
            patch.find(tensor, "numpy"),
            patch.find(native, "_to_dlpack"),
            patch.find(native, "_to_dlpack_versioned"),
        ],
        [patch.find(storage, "data_ptr"), *storages.data_ptr_methods()],
        [os.fsencode(folder) for folder in (*OWN_FOLDERS, "/site-packages/", "/dist-packages/")],
    )
    exported = storages.exported_storages()
    for address in storages.addresses(exported):
        engine.mark_external_view(address)
    atexit.register(engine.before_finalizing)
    libraries.watch()
    engine.watch_signal_setters(
        [
            _built_in(faulthandler, "enable"),
            _built_in(faulthandler, "disable"),
            _built_in(signals, "signal"),
            patch.find(native, "_set_worker_signal_handlers"),
        ],
        _built_in(signals, "pthread_sigmask"),
    )


def _built_in(module: ModuleType, name: str) -> object:
    """The module's own function, even if a wrapper has taken its name, as Jupyter's kernel does."""
    function = getattr(module, name)
    if inspect.isbuiltin(function):
        return function
    own = (each for each in gc.get_referrers(module) if inspect.isbuiltin(each))
    return next((each for each in own if each.__name__ == name), function)
