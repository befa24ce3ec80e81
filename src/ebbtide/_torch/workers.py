"""Telling the processes that work for a training process from one that trains."""

import multiprocessing
import sys

import torch.utils.data


def is_worker() -> bool:
    """Of a DataLoader, or of Inductor's compiler."""
    is_compilers = any("torch/_inductor/" in word for word in sys.orig_argv[1:2])
    return is_compilers or torch.utils.data.get_worker_info() is not None


def is_starting() -> bool:
    """A spawned process first imports its parent's script, and only then learns what it is for."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))
