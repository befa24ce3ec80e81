"""What an excluded call saves for backward.

A view of one of its inputs is not kept. The input goes to the checkpoint's own hook instead, as if
the region had saved it, so asking for it in backward runs the replay, which hands it over again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ebbtide._manual.nesting import KeyPath
from ebbtide._manual.originals import Original, original_of
from ebbtide._manual.saving import Saved, check_unchanged
from ebbtide._manual.views import View, shards_of
from ebbtide._torch import autograd, compiler, storages, tensor_info


class Source(NamedTuple):
    """Where a tensor lies in a call's inputs."""

    path: KeyPath
    shard: int
    view: View


class Inputs:
    """A call's input tensors, while it runs."""

    def __init__(self, tensors: dict[KeyPath, torch.Tensor]) -> None:
        self.tensors = tensors
        self.versions = {path: autograd.version(tensor) for path, tensor in tensors.items()}

    def changed(self, path: KeyPath) -> bool:
        return autograd.version(self.tensors[path]) != self.versions[path]

    def source_of(self, tensor: torch.Tensor) -> Source | None:
        shards = shards_of(tensor)
        if len(shards) != 1 or shards[0] is not tensor or tensor.numel() == 0:
            return None
        for path, given in self.tensors.items():
            if tensor_info.is_parameter(given) or self.changed(path):
                continue
            for index, shard in enumerate(shards_of(given)):
                if shard.numel() > 0 and (view := View.within(shard, tensor)):
                    return Source(path, index, view)
        return None


class Saver:
    """The pack hook. Autograd keeps it as long as any tensor that it packed, so ``close`` it."""

    def __init__(
        self, inputs: Inputs, checkpoint: autograd.Hooks, keep: Callable[[torch.Tensor], Saved]
    ) -> None:
        self.handed_over: list[KeyPath] = []  # To the checkpoint, in order.
        self._inputs = inputs
        self._checkpoint = checkpoint
        self._keep = keep

    def close(self) -> None:
        self._inputs = Inputs({})

    @compiler.never_traced
    def __call__(self, tensor: torch.Tensor) -> "Packed":
        if not any(map(self._inputs.source_of, shards_of(tensor))):
            if type(tensor) is torch.Tensor and shards_of(tensor) and tensor.numel() == 0:
                # An empty slice would keep all of its base.
                tensor = torch.empty_like(tensor.detach())
            return self._keep(tensor)
        if (source := self._inputs.source_of(tensor)) is None:
            parts, assemble = storages.take_apart(tensor)
            packed = {name: self(part) for name, part in parts.items()}
            return _Assembled(packed, assemble, original_of(tensor))
        self.handed_over.append(source.path)
        return _Rebuilt(
            self._checkpoint.pack(self._inputs.tensors[source.path]),
            self._checkpoint.unpack,
            source,
            self._inputs.versions[source.path],
            original_of(tensor),
        )


class _Rebuilt(NamedTuple):
    packed: Any
    from_checkpoint: Callable[[Any], torch.Tensor]
    source: Source
    version: int
    original: Original

    def unpack(self) -> torch.Tensor:
        replayed = self.from_checkpoint(self.packed)
        check_unchanged(replayed, self.version)
        storages.await_collectives(replayed)
        return self.source.view.of(shards_of(replayed)[self.source.shard])


class _Assembled(NamedTuple):
    parts: dict[str, Any]
    assemble: Callable[[dict[str, torch.Tensor]], torch.Tensor]
    original: Original

    def unpack(self) -> torch.Tensor:
        return self.assemble({name: part.unpack() for name, part in self.parts.items()})


Packed = Saved | _Rebuilt | _Assembled
