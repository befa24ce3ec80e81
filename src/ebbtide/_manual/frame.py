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

from ebbtide._manual import backward_pass, originals, samples, scratch
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.replay_check import (
    SAME_AGAIN,
    Comparison,
    Record,
    check_layout,
    metadata_of,
    name_of,
    settle,
)
from ebbtide._manual.sampler import Sampler
from ebbtide._session.session import Session
from ebbtide._torch import autograd, compiler, dispatch, tensor_info, torch_checkpoint

_TRIGGER = torch.empty(0, device="cpu")
# How many of the last saved tensors are looked at again when the forward pass ends.
_TAIL = 2


class Checks(NamedTuple):
    metadata: bool
    values: bool
    may_wait: bool  # To sample a device's tensors together. Not if any is to leave it meanwhile.

    def sampler(self) -> Sampler:
        return Sampler(may_wait=self.may_wait and Session.get_active() is None)


class _Replayed(NamedTuple):
    tensor: torch.Tensor
    version: int
    comparison: Comparison | None


class Slot:
    """What autograd keeps in place of a saved tensor. It frees the replay's when it dies."""

    __slots__ = ("__weakref__", "base", "frame", "original", "place", "replayed", "version")

    def __init__(self, frame: "Frame", place: int, tensor: torch.Tensor) -> None:
        self.frame = frame
        self.place = place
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
        self.writes_unseen = False
        self._code = getattr(function, "__code__", type(function))
        self.records: list[Record] = []
        self._sampler = checks.sampler()
        self._tail: collections.deque[tuple[torch.Tensor, torch.Tensor, int]]
        self._tail = collections.deque(maxlen=_TAIL)
        self._requests: dict[int, _Replay] = {}  # By thread.

    def run_forward(self, function: Callable[[], Any], torchs: autograd.Hooks) -> Any:
        self.below = torchs.pack
        self._trigger = functools.partial(torchs.unpack, torchs.pack(_TRIGGER))
        try:
            with autograd.pushed_hooks(self, originals.unpack):
                result = function()
            self.writes_unseen = any(_was_written(*each) for each in self._tail)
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
                self._sampler.add(slot.place, tensor)
        self.slots.append(weakref.ref(slot))
        self.records.append(record)
        sample = self._sampler.samples.get(slot.place)
        if sample is not None and sample.is_cpu and not record.is_parameter:
            self._tail.append((sample, tensor, slot.version))
        return slot

    def run_replay(self, function: Callable[[], Any], torchs: autograd.Hooks) -> None:
        replay = self._requests[threading.get_ident()]
        replay.run(function, torchs)
        # Raised from here, an error gets the operators of both passes if `debug` asks for them.
        check_layout(self.records, replay.records, compares_metadata=self.checks.metadata)
        torchs.pack(_TRIGGER)

    def unpack(self, slot: Slot) -> torch.Tensor:
        key, node = torch_checkpoint.replay_key(), autograd.current_node()
        if key not in slot.replayed:
            self._replay_for(key)
        tensor, version, comparison = slot.replayed[key]
        if autograd.version(tensor) != version:  # Hooks switch off autograd's own check.
            raise CheckpointError(
                "ebbtide: one of the variables needed for gradient computation has been modified "
                f"by an inplace operation: {name_of(node)} saved {self.records[slot.place]}, "
                "which the checkpointed function then changed. Make that operation out of place."
            )
        if comparison is not None:
            comparison.read(slot.place, node, slot, self._is_unwritten)
        if (current := backward_pass.current()) is None:
            self._release(key)
            settle([comparison] if comparison else [])
        elif autograd.keeps_graph():  # Otherwise the slot dies with its node's work.
            current.after_node(node, functools.partial(slot.replayed.pop, key, None))
        return tensor

    def _replay_for(self, key: object) -> None:
        replay, stepped = _Replay(self), self._stepped()
        self._request(replay)
        comparison = None
        if self.checks.values:
            self._sampler.flush()  # The forward pass may still be running.
            comparison = Comparison(
                self.records, self._sampler, replay.sampler, replay.lasting, stepped
            )
        for slot, tensor, version in replay.saved:
            slot.replayed[key] = _Replayed(tensor, version, comparison)
        if (current := backward_pass.current()) is not None:
            if comparison is not None and comparison.is_pending:
                current.check_later(comparison)
            if not torch_checkpoint.in_pass_group():  # Whose later passes read the rest.
                current.at_end(functools.partial(_release_if_alive, weakref.ref(self), key))

    def _stepped(self) -> set[int]:
        """The places of the parameters that have been changed in place since they were saved."""
        slots = (self.slots[at]() for at, each in enumerate(self.records) if each.is_parameter)
        return {
            slot.place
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

    def _is_unwritten(self, place: int) -> bool | None:
        """The answer is remembered, so that a training loop pays for the probe once."""
        known = _unwritten.setdefault(self._code, {})
        layout = tuple((record.source.__name__, record.metadata[1]) for record in self.records)
        if layout not in known or known[layout].get(place) is False:
            probe = scratch.Probe()
            with torch_checkpoint.separate_replay():
                probe.run(lambda: self._request(_Replay(self, probe)))
            known[layout] = dict(enumerate(probe.unwritten))
        return known[layout].get(place)


# By the function's code, and then by the kinds of tensor that it saves.
_unwritten: weakref.WeakKeyDictionary[Any, dict[object, dict[int, bool]]]
_unwritten = weakref.WeakKeyDictionary()


def _release_if_alive(frame: weakref.ref[Frame], key: object) -> None:
    if (alive := frame()) is not None:
        alive._release(key)


def _was_written(sample: torch.Tensor, tensor: torch.Tensor, version: int) -> bool:
    """Since it was saved, and in a way that autograd does not count, as through ``.data``."""
    with dispatch.unobserved(), dispatch.no_torch_function():
        values = samples.values_of(tensor)
        if values is None or not samples.is_there(values) or autograd.version(tensor) != version:
            return False
        return samples.distance(sample, samples.Slabs().take(values)) > 0


class _Replay(torch_checkpoint.CheckpointHook):
    """The pack hook of one replay."""

    def __init__(self, frame: Frame, probe: scratch.Probe | None = None) -> None:
        self.has_started = False
        self.records: list[Record] = []
        self.saved: list[tuple[Slot, torch.Tensor, int]] = []
        self.lasting: set[int] = set()
        self.sampler = frame.checks.sampler()
        self._frame = frame
        self._probe = probe
        self._buffers: list[weakref.ref[torch.Tensor]] = []

    def run(self, function: Callable[[], Any], torchs: autograd.Hooks) -> None:
        self.has_started, self.below = True, torchs.pack
        # The replay's graph keeps its hook, and a module may keep that graph in an attribute.
        hook = torch_checkpoint.WeakHook(self)
        with (
            contextlib.suppress(torch_checkpoint.StopReplay),
            autograd.pushed_hooks(hook, _as_it_is),
        ):
            function()
        self.sampler.flush()

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        frame, place = self._frame, len(self.records)
        # A gradient that is taken within the function asks for a replay before the rest is known.
        is_extra = place >= len(frame.slots)
        if is_extra and frame.early_stop:
            raise torch_checkpoint.StopReplay
        with dispatch.no_torch_function():
            record = None if is_extra else frame.records[place]
            if record is None or record.metadata != metadata_of(tensor):
                record = Record.of(tensor)
            if is_extra and frame.is_complete:
                raise CheckpointError(
                    f"ebbtide: the replay saves more than the {place} tensors of the forward pass, "
                    f"starting with {record}. {SAME_AGAIN}"
                )
            if frame.checks.values and not is_extra:
                self.sampler.add(place, tensor)
            base, version = tensor_info.base_of(tensor), autograd.version(tensor)
        alias = tensor.detach()
        if is_extra:
            return alias
        self.records.append(record)
        if self._probe is not None:
            self._probe.note(tensor)
        elif (slot := frame.slots[place]()) is not None:
            self.saved.append((slot, alias, version))
            if slot.base() is not base:
                if not (record.has_history or record.is_parameter):
                    self._buffers.append(weakref.ref(base))
            elif slot.version == version:
                self.lasting.add(place)
        if frame.early_stop and place + 1 == len(frame.slots) and not self._may_yet_be_filled():
            raise torch_checkpoint.StopReplay
        return alias

    def _may_yet_be_filled(self) -> bool:
        """A tensor can be saved before it is written, as RReLU's noise is, if anything holds it."""
        return self._frame.writes_unseen or any(each() is not None for each in self._buffers)


@compiler.never_traced
def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
