"""The inner workings of ``torch.utils.checkpoint``, on which our checkpoint is built."""

import contextlib
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from ebbtide._torch import patch
from ebbtide._torch.autograd import Hooks, backward_number
from ebbtide._torch.compiler import never_traced

_torch: Any = torch
_checkpoint: Any = torch.utils.checkpoint
_is_cacheable_effect = patch.find_recent(_checkpoint, "_is_cacheable_effect")

StopReplay: type[Exception] = _checkpoint._StopRecomputationError
SELECTIVE_MODES = (_checkpoint._CachingTorchDispatchMode, _checkpoint._CachedTorchDispatchMode)


class CheckpointHook:
    """A pack hook in front of that of torch's checkpoint. torch must not take it for a user's."""

    _checkpoint_internal = True
    below: Any

    @property
    def _user_hooks(self) -> Any:
        return self.below._user_hooks


class WeakHook(CheckpointHook):
    def __init__(self, hook: Any) -> None:
        self.below = hook.below
        self._hook = weakref.proxy(hook)

    @never_traced
    def __call__(self, tensor: torch.Tensor) -> Any:
        return self._hook(tensor)


def is_torchs_checkpoint(hooks: Hooks) -> bool:
    return getattr(hooks.pack, "__module__", None) == torch.utils.checkpoint.__name__


def leave_checkpoints(error: BaseException) -> None:
    """torch 2.11 keeps a failed checkpoint's hooks in force for as long as the traceback lives."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        is_torchs = frame.f_globals is vars(_checkpoint) and frame.f_code.co_name == "checkpoint"
        if is_torchs and (forward := frame.f_locals.get("gen")) is not None:
            forward.close()


def stops_early(asked: bool) -> bool:
    """``set_checkpoint_early_stop`` outranks the argument."""
    everywhere = _checkpoint._enable_checkpoint_early_stop
    return asked if everywhere is None else bool(everywhere)


def in_pass_group() -> bool:
    return _torch._C._get_graph_exec_group() is not None


def replay_key() -> object:
    """Identifies the backward passes that share one replay, by the rule of torch's checkpoint."""
    if (group := _torch._C._get_graph_exec_group()) is not None:
        return group
    return object() if (number := backward_number()) == -1 else number


@contextlib.contextmanager
def separate_replay() -> Iterator[None]:
    """Within it, torch's checkpoint replays again, even if this backward pass has replayed."""
    outer = _torch._C._get_graph_exec_group()
    _torch._C._set_graph_exec_group(_checkpoint.GraphExecGroup())
    try:
        yield
    finally:
        _torch._C._set_graph_exec_group(outer)


def has_effects(op: Any) -> bool:
    """Whether torch's own selective checkpointing would see that it runs once."""
    return _is_cacheable_effect is not None and bool(_is_cacheable_effect(op))
