"""The ways to a tensor's bytes in RAM that pass no operator. It uses torch's private names."""

import atexit
import faulthandler
import functools
import os
import sys

import torch

from ebbtide import _adapter
from ebbtide._torch import storages
from ebbtide._torch.install import OWN_FOLDERS, attributes


@functools.cache
def watch() -> None:
    """Wrap them for the rest of the process, with what could take the engine's signals away."""
    engine, native, signals = _adapter.load(), torch._C, sys.modules["_signal"]
    tensor, storage = native.TensorBase, native.StorageBase
    engine.watch_ram_routes(
        tensor,
        storage,
        torch.nn.Parameter,
        tensor.tolist,
        [tensor.numpy, native._to_dlpack, native._to_dlpack_versioned],
        [vars(storage)["data_ptr"], *attributes(tensor, "data_ptr", "const_data_ptr")],
        [os.fsencode(folder) for folder in (*OWN_FOLDERS, "/site-packages/", "/dist-packages/")],
    )
    exported = storages.exported_storages()
    for address in storages.addresses(exported):
        engine.mark_lent(address)
    atexit.register(engine.stop_sharing_views)
    engine.watch_signal_setters(
        [
            faulthandler.enable,
            faulthandler.disable,
            signals.signal,
            native._set_worker_signal_handlers,
        ],
        signals.pthread_sigmask,
    )
