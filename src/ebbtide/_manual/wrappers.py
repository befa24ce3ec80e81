"""Wrapping a module or a function, so that each call of it is a region."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ebbtide._manual.checkpointing import Options, run_checkpointed
from ebbtide._manual.excluding import ExcludeOptions, run_excluded
from ebbtide._manual.policy import check_policy_fn
from ebbtide._manual.pool import PinnedMemoryPool
from ebbtide._manual.proxy import FunctionProxy, ModuleProxy, Proxy, Runner
from ebbtide._manual.region import SwapOptions, check_callable, check_flag
from ebbtide._manual.saving import TensorPolicy
from ebbtide._manual.swapping import run_swapped

# For the id of each module below a region's own, that region's wrapper.
_enclosing_wrappers: weakref.WeakValueDictionary[int, ModuleProxy] = weakref.WeakValueDictionary()


def checkpoint_wrapper(module: Callable[..., Any], **checkpoint_options: Any) -> Any:
    """Return a stand-in for a module or a function, whose calls go through :func:`checkpoint`."""
    # torch.distributed's way to say use_reentrant.
    if (implementation := checkpoint_options.pop("checkpoint_impl", None)) is not None:
        checkpoint_options["use_reentrant"] = getattr(implementation, "name", "") != "NO_REENTRANT"
    if unknown := sorted(checkpoint_options.keys() - set(Options._fields)):
        raise TypeError(
            f"ebbtide: checkpoint_wrapper has no option {', '.join(unknown)}. It takes "
            f"{', '.join(Options._fields)}."
        )
    options = Options(**checkpoint_options)
    options.checked()
    return _wrap(module, _Checkpoint(options))


def swap_wrapper(
    module: Callable[..., Any],
    policy_fn: TensorPolicy | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
) -> Any:
    """Return a stand-in for a module or a function, whose calls go through :func:`swap`."""
    check_policy_fn(policy_fn)
    return _wrap(module, _Swap(policy_fn, SwapOptions(group_swap, cpu_pool).checked()))


def checkpoint_exclude_wrapper(
    module: Callable[..., Any],
    save_output: bool = True,
    swap: bool = False,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
) -> Any:
    """Return a stand-in for a module or a function that a checkpoint's replay does not run again.

    The replay gets its cached results. What it saved of its own inputs is not kept, but rebuilt
    from the replay's. Outside :func:`checkpoint` it is a plain call.

    Args:
        save_output: ``False`` caches no result. The results may then only be passed on to another
            excluded part, or returned from the checkpoint.
        swap: Swaps what it saves and caches, with ``group_swap`` and ``cpu_pool`` as for
            :func:`swap`.
    """
    check_flag("save_output", save_output)
    check_flag("swap", swap)
    swap_options = SwapOptions(group_swap, cpu_pool).checked()
    return _wrap(module, _Exclude(ExcludeOptions(save_output, swap_options if swap else None)))


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    options: Options

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_checkpointed(self.options, function, args, kwargs)

    def __repr__(self) -> str:
        return "checkpoint_wrapper"


@dataclasses.dataclass(frozen=True)
class _Swap:
    policy_fn: TensorPolicy | None
    swap_options: SwapOptions

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_swapped(self.policy_fn, self.swap_options, function, args, kwargs)

    def __repr__(self) -> str:
        return "swap_wrapper"


@dataclasses.dataclass(frozen=True)
class _Exclude:
    options: ExcludeOptions

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_excluded(self.options, function, args, kwargs)

    def __repr__(self) -> str:
        return "checkpoint_exclude_wrapper"


def _wrap(original: Callable[..., Any], runner: Runner) -> Proxy:
    check_callable(repr(runner), original)
    is_region = not isinstance(runner, _Exclude)
    if is_region:
        _refuse_overlap(original, runner)
    if not isinstance(original, torch.nn.Module):
        return FunctionProxy(original, runner)
    proxy = ModuleProxy(original, runner)
    if is_region:
        _enclosing_wrappers.update({id(part): proxy for name, part in _region(original) if name})
    return proxy


def _refuse_overlap(original: Callable[..., Any], runner: Runner) -> None:
    what = getattr(original, "__name__", None) or type(original).__name__
    reason = None
    if inner := next(((name, part) for name, part in _region(original) if _is_region(part)), None):
        name, wrapper = inner
        subject = f"{name!r} in this {what}" if name else "its argument"
        reason = f"{subject} is already in a {wrapper._runner!r}"
    # The id may be that of a module which has since died, or been taken out.
    elif (outer := _enclosing_wrappers.get(id(original))) is not None:
        for name, part in _region(outer._original):
            if part is original:
                owner = type(outer._original).__name__
                reason = f"this {what} is {name!r} in a {owner} that is in a {outer._runner!r}"
    if reason is not None:
        raise ValueError(
            f"ebbtide: {runner!r} would overlap another: {reason}. Wrapping overlapping regions "
            "is not allowed. Wrap one of the two; to mix saving, swapping and recomputing in it, "
            "give it a policy_fn, or use checkpoint_exclude_wrapper on a part."
        )


def _is_region(value: object) -> bool:
    return isinstance(value, Proxy) and not isinstance(value._runner, _Exclude)


def _region(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """It and its submodules, with their names, but for those within a wrapper."""
    yield name, value
    if isinstance(value, Proxy) or not isinstance(value, torch.nn.Module):
        return
    for key, part in value.named_children():
        yield from _region(part, f"{name}.{key}" if name else key)
