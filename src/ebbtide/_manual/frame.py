"""The tensors that one checkpointed call saves: dropped in its forward pass, made by its replays.

torch's checkpoint keeps the inputs and restores the random and autocast state. It is shown a single
saved tensor, and asking for that one runs a replay. The real ones go through the hooks here.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ebbtide._manual import backward_pass, originals, scratch
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.replay_check import (
    MUST_REPEAT,
    Comparison,
    Record,
    check_layout,
    compare_on_devices,
    metadata_of,
    name_of,
)
from ebbtide._manual.sampler import Sampler
from ebbtide._session.session import Session
from ebbtide._torch import autograd, compiler, dispatch, tensor_info, torch_checkpoint

_TRIGGER = torch.empty(0, device="cpu")
# This many of the last saved tensors are checked for untracked writes when the forward pass ends.
_TAIL = 2


class Checks(NamedTuple):
    metadata: bool
    values: bool
    may_wait: bool  # To batch a device's samples. False if a tensor may be swapped meanwhile.

    def sampler(self) -> Sampler:
        return Sampler(may_wait=self.may_wait and Session.get_active() is None)


class _Replayed(NamedTuple):
    tensor: torch.Tensor
    version: int
    comparison: Comparison | None


class Slot:
    """What autograd keeps in place of a saved tensor. It frees the replay's when it dies."""

    __slots__ = ("__weakref__", "base", "frame", "index", "original", "replayed", "version")

    def __init__(self, frame: "Frame", index: int, tensor: torch.Tensor) -> None:
        self.frame = frame
        self.index = index
        self.original = originals.original_of(tensor)
        self.base = weakref.ref(tensor_info.base_of(tensor))
        self.version = autograd.version(tensor)
        self.replayed: dict[object, _Replayed] = {}  # By backward pass.

    def unpack(self) -> torch.Tensor:
        return self.frame.unpack(self)


class Frame(torch_checkpoint.CheckpointHook):
    """The pack hook of the forward pass. The slots own it."""

    def __init__(self, function: object, checks: Checks, *, early_stop: bool) -> None:
        self.checks = checks
        self.early_stop = early_stop
        self.slots: list[weakref.ref[Slot]] = []
        self.is_complete = False
        self.has_untracked_writes = False
        self._code = getattr(function, "__code__", type(function))
        self.records: list[Record] = []
        self._sampler = checks.sampler()
        self._tail: collections.deque[tuple[int, torch.Tensor, int]]
        self._tail = collections.deque(maxlen=_TAIL)
        self._requests: dict[int, _Replay] = {}  # By thread.

    def run_forward(self, function: Callable[[], Any], torch_hooks: autograd.Hooks) -> Any:
        self.below = torch_hooks.pack
        self._trigger = functools.partial(torch_hooks.unpack, torch_hooks.pack(_TRIGGER))
        try:
            with autograd.pushed_hooks(self, originals.unpack):
                result = function()
            self.has_untracked_writes = any(self._was_written(*each) for each in self._tail)
            self._sampler.flush()
        finally:
            self._sampler.discard()
            self._tail.clear()
        self.is_complete = True
        return result

    @compiler.never_traced
    def __call__(self, tensor: torch.Tensor) -> Slot:
        with dispatch.no_torch_function():
            slot = Slot(self, len(self.slots), tensor)
            record = Record.of(tensor)
            if self.checks.values:
                self._sampler.add(slot.index, tensor)
        self.slots.append(weakref.ref(slot))
        self.records.append(record)
        sample = self._sampler.samples.get(slot.index)
        if sample is not None and sample.is_cpu and not record.is_parameter:
            self._tail.append((slot.index, tensor, slot.version))
        return slot

    def _was_written(self, index: int, tensor: torch.Tensor, version: int) -> bool:
        """Whether it changed after it was saved without autograd noticing, as through ``.data``."""
        with dispatch.no_torch_function():
            return autograd.version(tensor) == version and self._sampler.differs(index, tensor)

    def run_replay(self, function: Callable[[], Any], torch_hooks: autograd.Hooks) -> None:
        replay = self._requests[threading.get_ident()]
        replay.run(function, torch_hooks)
        # Raised from here, an error gets the operators of both passes if `debug` asks for them.
        check_layout(self.records, replay.records, compares_metadata=self.checks.metadata)
        torch_hooks.pack(_TRIGGER)

    def unpack(self, slot: Slot) -> torch.Tensor:
        key, node = torch_checkpoint.replay_key(), autograd.current_node()
        if key not in slot.replayed:
            self._replay_for(key)
        tensor, version, comparison = slot.replayed[key]
        if autograd.version(tensor) != version:  # Hooks switch off autograd's own check.
            raise CheckpointError(
                "ebbtide: one of the variables needed for gradient computation has been modified "
                f"by an inplace operation: {name_of(node)} saved {self.records[slot.index]}, "
                "which the checkpointed function then changed. Make that operation out of place."
            )
        if comparison is not None:
            comparison.read(slot.index, node, slot, self._is_unwritten)
        if (current := backward_pass.current()) is None:
            self._release(key)
            compare_on_devices([comparison] if comparison else [])
        elif autograd.keeps_graph():  # Otherwise autograd frees the slot after the node.
            current.after_node(node, functools.partial(slot.replayed.pop, key, None))
        return tensor

    def _replay_for(self, key: object) -> None:
        replay, updated = _Replay(self), self._updated_parameters()
        self._request(replay)
        comparison = None
        if self.checks.values:
            self._sampler.flush()  # The forward pass may still be running.
            comparison = Comparison(
                self.records, self._sampler, replay.sampler, replay.unchanged, updated
            )
        for slot, tensor, version in replay.saved:
            slot.replayed[key] = _Replayed(tensor, version, comparison)
        if (current := backward_pass.current()) is not None:
            if comparison is not None and comparison.is_pending:
                current.check_later(comparison)
            if not torch_checkpoint.in_pass_group():  # A group's later passes use it too.
                current.at_end(functools.partial(_release_if_alive, weakref.ref(self), key))

    def _updated_parameters(self) -> set[int]:
        """The indices of the parameters that have been changed in place since they were saved."""
        slots = (self.slots[at]() for at, each in enumerate(self.records) if each.is_parameter)
        return {
            slot.index
            for slot in slots
            if slot and (base := slot.base()) is not None and autograd.version(base) != slot.version
        }

    def _request(self, replay: "_Replay") -> None:
        self._requests[threading.get_ident()] = replay
        try:
            self._trigger()
        except RuntimeError as error:
            if replay.has_started or "modified by an inplace operation" not in str(error):
                raise
            raise CheckpointError(
                "ebbtide: an input of a checkpoint was changed in place, so there can be no replay "
                f"for {name_of(autograd.current_node())}. Pass a clone. {error}"
            ) from error
        finally:
            del self._requests[threading.get_ident()]

    def _release(self, key: object) -> None:
        for reference in self.slots:
            if (slot := reference()) is not None:
                slot.replayed.pop(key, None)

    def _is_unwritten(self, index: int) -> bool | None:
        """Whether it depends on uninitialised memory. Cached, since finding out takes a replay."""
        known = _probe_results.setdefault(self._code, {})
        layout = tuple((record.source.__name__, record.metadata[1]) for record in self.records)
        if layout not in known or known[layout].get(index) is False:
            probe = scratch.Probe()
            with torch_checkpoint.separate_replay():
                probe.run(lambda: self._request(_Replay(self, probe)))
            known[layout] = dict(enumerate(probe.unwritten))
        return known[layout].get(index)


# By the function's code, and then by the kinds of tensor that it saves.
_probe_results: weakref.WeakKeyDictionary[Any, dict[object, dict[int, bool]]]
_probe_results = weakref.WeakKeyDictionary()


def _release_if_alive(frame: weakref.ref[Frame], key: object) -> None:
    if (alive := frame()) is not None:
        alive._release(key)


class _Replay(torch_checkpoint.CheckpointHook):
    """The pack hook of one replay."""

    def __init__(self, frame: Frame, probe: scratch.Probe | None = None) -> None:
        self.has_started = False
        self.records: list[Record] = []
        self.saved: list[tuple[Slot, torch.Tensor, int]] = []
        self.unchanged: set[int] = set()
        self.sampler = frame.checks.sampler()
        self._frame = frame
        self._probe = probe
        self._buffers: list[weakref.ref[torch.Tensor]] = []

    def run(self, function: Callable[[], Any], torch_hooks: autograd.Hooks) -> None:
        self.has_started, self.below = True, torch_hooks.pack
        # The replay's graph keeps its hook, and a module may keep that graph in an attribute.
        hook = torch_checkpoint.WeakHook(self)
        with (
            contextlib.suppress(torch_checkpoint.StopReplay),
            autograd.pushed_hooks(hook, _identity),
        ):
            function()
        self.sampler.flush()

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        frame, index = self._frame, len(self.records)
        # A gradient that is taken within the function asks for a replay before the rest is known.
        is_extra = index >= len(frame.slots)
        if is_extra and frame.early_stop:
            raise torch_checkpoint.StopReplay
        with dispatch.no_torch_function():
            record = None if is_extra else frame.records[index]
            if record is None or record.metadata != metadata_of(tensor):
                record = Record.of(tensor)
            if is_extra and frame.is_complete:
                raise CheckpointError(
                    f"ebbtide: the replay saves more than the {index} tensors of the forward pass, "
                    f"starting with {record}. {MUST_REPEAT}"
                )
            if frame.checks.values and not is_extra:
                self.sampler.add(index, tensor)
            base, version = tensor_info.base_of(tensor), autograd.version(tensor)
        alias = tensor.detach()
        if is_extra:
            return alias
        self.records.append(record)
        if self._probe is not None:
            self._probe.note(tensor)
        elif (slot := frame.slots[index]()) is not None:
            self.saved.append((slot, alias, version))
            if slot.base() is not base:
                if not (record.has_history or record.is_parameter):
                    self._buffers.append(weakref.ref(base))
            elif slot.version == version:
                self.unchanged.add(index)
        if frame.early_stop and index + 1 == len(frame.slots) and not self._may_yet_be_filled():
            raise torch_checkpoint.StopReplay
        return alias

    def _may_yet_be_filled(self) -> bool:
        """A tensor that is still referred to may be written after it is saved, as in RReLU."""
        return self._frame.has_untracked_writes or any(each() is not None for each in self._buffers)


@compiler.never_traced
def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
