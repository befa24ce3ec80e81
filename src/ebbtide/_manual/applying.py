"""Checkpointing many parts of a model at once, with the arguments of torch's own functions."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ebbtide._manual.checkpointing import checkpoint
from ebbtide._manual.proxy import Proxy
from ebbtide._manual.wrappers import checkpoint_wrapper
from ebbtide._torch import modules


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    **options: Any,
) -> Any:
    """Call ``functions`` in turn, in ``segments`` runs of which all but the last are checkpointed.

    The options are those of :func:`checkpoint`.
    """
    calls = list(functions)
    if not isinstance(segments, int) or not 1 <= segments <= len(calls):
        raise ValueError(
            f"ebbtide: segments is {segments!r}. Use from 1 to {len(calls)}, "
            "the number of functions."
        )
    length = len(calls) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        segment = functools.partial(_call_in_turn, calls[start : start + length])
        input = checkpoint(segment, input, use_reentrant=use_reentrant, **options)
    return _call_in_turn(calls[last:], input)


def apply_activation_checkpointing(
    model: torch.nn.Module,
    checkpoint_wrapper_fn: Callable[[torch.nn.Module], torch.nn.Module] = checkpoint_wrapper,
    check_fn: Callable[[torch.nn.Module], bool] = lambda _: True,
    auto_wrap_policy: Any = None,
) -> None:
    """Replace the submodules that ``check_fn`` accepts by their wrappers, in place.

    Where one is within another, only the outer is wrapped. ``auto_wrap_policy`` is one of FSDP's,
    and takes the place of ``check_fn``.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"ebbtide: the model is a torch.nn.Module, not a {type(model).__name__}.")
    chosen: dict[torch.nn.Module, dict[str, Any]]
    if auto_wrap_policy is None:
        chosen = {module: {} for module in model.modules() if check_fn(module)}
    else:
        chosen = modules.chosen_by_policy(model, auto_wrap_policy)

    @functools.cache  # A shared module gets one wrapper.
    def wrapped(module: torch.nn.Module) -> torch.nn.Module:
        # A container is never called, so its wrapper would do nothing.
        if module in chosen and type(module).forward is not torch.nn.Module.forward:
            return checkpoint_wrapper_fn(module, **chosen[module])
        wrap_children(module)
        return module

    def wrap_children(module: torch.nn.Module) -> None:
        for name, child in modules.children_by_name(module):
            if not isinstance(child, Proxy):
                module.add_module(name, wrapped(child))

    wrap_children(model)


def _call_in_turn(functions: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value
