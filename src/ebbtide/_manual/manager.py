"""Overriding when swapped tensors leave and come back."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ebbtide import _adapter
from ebbtide._manual import groups
from ebbtide._manual.prefetch_link import PrefetchLink

_Result = TypeVar("_Result")
_NAMES = {"first_layer": "first", "second_layer": "second", "group_name": "name"}


def _with_hyperparallels_names(method: Callable[..., _Result]) -> Callable[..., _Result]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> _Result:
        theirs = {_NAMES[name]: kwargs.pop(name) for name in _NAMES if name in kwargs}
        return method(*args, **kwargs, **theirs)

    return call


class SwapManager:
    """Sets the order and the timing of swaps, as a pipeline schedule would. It is never needed.

    All instances are the same one. Arguments may have HyperParallel's names: ``first_layer``,
    ``second_layer`` and ``group_name``. A ``copy_stream`` is ignored, since the engine has its own.
    """

    __module__ = "ebbtide"

    def __new__(cls) -> "SwapManager":
        if "_instance" not in vars(cls):
            cls._instance = super().__new__(cls)
        return cls._instance

    _instance: "SwapManager"

    @_with_hyperparallels_names
    def set_forward_prefetch_layer(self, first: torch.nn.Module, second: torch.nn.Module) -> None:
        """Load all that ``first`` swapped when the backward pass of ``second`` starts, no sooner.

        ``second`` runs after ``first`` in the forward pass. This replaces an earlier pairing.
        """
        _check_layer(first)
        _check_layer(second)
        if first is second:
            raise ValueError(
                "ebbtide: a layer cannot prefetch for itself. Pass it and the one that follows it."
            )
        PrefetchLink.of(first).link_to(PrefetchLink.of(second))

    def unregister_forward_prefetch_layer(self, module: torch.nn.Module) -> None:
        """Undo both of the layer's pairings, if it has any."""
        _check_layer(module)
        PrefetchLink.remove(module)

    @_with_hyperparallels_names
    def group_context(self, name: str) -> contextlib.AbstractContextManager[None]:
        """What this thread swaps within it joins the group, and waits for ``launch_offload``."""
        _check_name(name)
        return groups.entered(name)

    def get_current_group_name(self) -> str:
        """The name of this thread's innermost ``group_context``, or ``""``."""
        return groups.current.name

    @_with_hyperparallels_names
    def launch_offload(self, name: str, copy_stream: object = None) -> None:
        """Start swapping the group out."""
        _command("launch_offload", name)

    @_with_hyperparallels_names
    def wait_offload(self, name: str) -> None:
        """Swap the group out, and free its memory.

        Raises:
            SpillError, torch.OutOfMemoryError: A tensor could not be swapped. It is intact.
        """
        _command("wait_offload", name)
        _adapter.load().report_failed_swaps()

    @_with_hyperparallels_names
    def launch_load(self, name: str, copy_stream: object = None) -> None:
        """Start loading the group, as far as a session's budget has room."""
        _command("launch_load", name)

    @_with_hyperparallels_names
    def wait_load(self, name: str) -> None:
        """Load the group. On an accelerator the stream waits for that, and the host does not."""
        _command("wait_load", name)

    @_with_hyperparallels_names
    def abort_group(self, name: str) -> None:
        """Cancel the group's swaps and return its pooled buffers. Its tensors stay valid."""
        _check_name(name)
        if groups.number_of(name) is not None:
            _command("abort_group", name)


def _command(command: str, name: str) -> None:
    _check_name(name)
    if (number := groups.number_of(name)) is None:
        raise RuntimeError(
            f"ebbtide: the swap group {name!r} does not exist. Run the forward pass within "
            f"SwapManager().group_context({name!r}) first."
        )
    engine = _adapter.load()
    engine.command(number, getattr(engine.Command, command))


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"ebbtide: a swap group's name is text, not a {type(name).__name__}.")
    if not name:
        raise ValueError("ebbtide: a swap group's name cannot be empty, which means no group.")


def _check_layer(layer: object) -> None:
    if not isinstance(layer, torch.nn.Module):
        raise TypeError(f"ebbtide: a layer is a torch.nn.Module, not a {type(layer).__name__}.")
