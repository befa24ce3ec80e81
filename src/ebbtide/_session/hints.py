"""Hints that a program gives about single tensors and functions."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ebbtide import _adapter
from ebbtide._session.session import Session
from ebbtide._torch import storages

_Kept = TypeVar("_Kept", bound=torch.Tensor | torch.nn.Module)
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def keep(tensor_or_module: _Kept) -> _Kept:
    """Hold a tensor's storage, or those of a module's parameters and buffers, in memory.

    It lasts as long as the storages, in this session and later ones. Returns its argument.
    """
    tensors: list[torch.Tensor]
    if isinstance(tensor_or_module, torch.Tensor):
        tensors = [tensor_or_module]
    elif isinstance(tensor_or_module, torch.nn.Module):
        tensors = [*tensor_or_module.parameters(), *tensor_or_module.buffers()]
    else:
        kind = type(tensor_or_module).__name__
        raise TypeError(f"ebbtide: keep takes a tensor or a module, not {kind}")
    _adapter.load()
    from ebbtide import _engine

    kept = storages.storages_of(tensors)
    _engine.keep(storages.addresses(kept))
    return tensor_or_module


def skip_offload(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function one opaque operator in the trace, forward and backward.

    What it does inside may vary from step to step and is not planned. The budget still holds there.
    """
    if not callable(function):
        raise TypeError(f"ebbtide: skip_offload takes a callable, not {type(function).__name__}")

    name = str(getattr(function, "__name__", type(function).__name__))

    @functools.wraps(
        function, updated=() if isinstance(function, torch.nn.Module) else ["__dict__"]
    )
    def opaque(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_compiling() or Session.get_active() is None:
            return function(*args, **kwargs)
        from ebbtide import _engine

        _engine.enter_opaque(name)
        try:
            return function(*args, **kwargs)
        finally:
            _engine.leave_opaque()

    return opaque
