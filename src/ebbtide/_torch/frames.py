"""Telling the program's Python frames from torch's and ebbtide's."""

import os

import torch

import ebbtide
from ebbtide import _adapter
from ebbtide._torch import patch

# Code in these is torch's or ebbtide's, and not the program's.
OWN_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, ebbtide.__file__))


def watch() -> None:
    """Tell the engine how to find the module, optimizer and user's line behind an operator."""
    _adapter.load().watch_frames(
        patch.find(torch.nn.Module, "_wrapped_call_impl").__code__,
        patch.find(torch.optim.Optimizer, "profile_hook_step")(watch).__code__,
        [*OWN_FOLDERS, "torchinductor_", "<frozen ", f"{os.sep}contextlib.py"],
    )
