"""Comparing what a replay saves with what the forward pass saved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ebbtide._manual import samples, scratch
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.sampler import Sampler
from ebbtide._manual.samples import Pair
from ebbtide._torch import autograd, dispatch, tensor_info

MUST_REPEAT = (
    "A checkpointed function must run the same operators on the same values both times. Look for "
    "a hook, mode, adapter, cache, weight or random generator that changes in between, and pass it "
    "as an argument, or put that part in checkpoint_exclude_wrapper."
)
# How much a later operator, such as a softmax, may magnify a difference in rounding.
_MAX_MAGNIFICATION = 32
# The largest difference that is put down to rounding. For an index or a mask, it is the share of
# elements that may flip.
_MAX_DISTANCE = 1 / 4
_CPU = torch.device("cpu")


Metadata = tuple[torch.Size, torch.dtype, torch.device]


def metadata_of(tensor: torch.Tensor) -> Metadata:
    # A jagged dimension is a new symbol in each pass, so nested shapes are not compared.
    return torch.Size() if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device


class Record(NamedTuple):
    """One saved tensor, in one pass."""

    metadata: Metadata
    source: type  # Of the node that made it.
    has_history: bool
    is_parameter: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Record":
        source, is_parameter = type(tensor.grad_fn), tensor_info.is_parameter(tensor)
        return Record(metadata_of(tensor), source, tensor.requires_grad, is_parameter)

    def __str__(self) -> str:
        shape, dtype, device = self.metadata
        kind = "parameter" if self.is_parameter else "tensor"
        made = "" if self.source is type(None) else f" from {self.source.__name__}"
        return f"a {dtype} {kind} of shape {list(shape)} on {device}{made}"


def check_layout(
    forward: Sequence[Record], replay: Sequence[Record], *, compares_metadata: bool
) -> None:
    for first, second in zip(forward, replay, strict=False):
        if compares_metadata and first.metadata != second.metadata:
            raise CheckpointError(
                f"ebbtide: the replay for {name_of(autograd.current_node())} saves {second} where "
                f"the forward pass saved {first}. {MUST_REPEAT}"
            )
    if len(replay) < len(forward):
        raise CheckpointError(
            f"ebbtide: the replay for {name_of(autograd.current_node())} saves {len(replay)} "
            f"tensors, and the forward pass saved {len(forward)}. The first that is missing is "
            f"{forward[len(replay)]}. {MUST_REPEAT}"
        )


def name_of(node: Any) -> str:
    return "a reader outside backward" if node is None else str(node.name())


class Comparison:
    """Compares one replay with the forward pass. Only tensors that backward reads must agree.

    The CPU's samples are compared at once, and so fail before a wrong gradient exists. A device's
    are left to ``compare_on_devices``, so that the host does not wait for each replay.
    """

    def __init__(
        self,
        records: Sequence[Record],
        forward: Sampler,
        replay: Sampler,
        unchanged: set[int],
        updated: set[int],
    ) -> None:
        """At the ``unchanged`` indices, both passes saved the very same tensor. At the
        ``updated`` ones is a parameter that was changed in place between them."""
        self._updated_parameters = updated
        self._records = records
        self._unchanged = unchanged
        self._pairs: dict[torch.device, dict[int, Pair]] = {}
        self._streams = forward.streams | replay.streams
        self._readers: dict[int, str] = {}
        for index, record in enumerate(records):
            if scratch.leaves_rows_unwritten(record.source):
                break
            first, second = forward.samples.get(index), replay.samples.get(index)
            if first is None or second is None or first.dtype != second.dtype:
                continue
            if forward.strides.get(index) == replay.strides.get(index):
                self._pairs.setdefault(first.device, {})[index] = (first, second)
        with dispatch.unobserved(), dispatch.no_torch_function():
            self._differing = self._compare(self._pairs.pop(_CPU, {}), _CPU)

    @property
    def is_pending(self) -> bool:
        return bool(self._pairs)

    def read(
        self, index: int, node: Any, packed: object, is_unwritten: Callable[[int], bool | None]
    ) -> None:
        """Notes that ``node`` reads that tensor. ``is_unwritten`` is costly, and may not know."""
        if index in self._differing:
            if self._must_agree(index, node, packed, is_unwritten):
                raise self._error(index, name_of(node), self._differing)
        elif self._pairs and self._must_agree(index, node, packed, lambda _: None):
            self._readers[index] = name_of(node)

    def _compare_and_raise(self, pairs: dict[int, Pair], device: torch.device) -> None:
        differing = self._compare(pairs, device)
        self._differing.update(differing)  # For reads that follow an optimizer's step.
        if read := differing.keys() & self._readers.keys():
            raise self._error(min(read), self._readers[min(read)], differing)

    def _must_agree(
        self, index: int, node: Any, packed: object, is_unwritten: Callable[[int], bool | None]
    ) -> bool:
        record = self._records[index]
        if record.is_parameter:
            return True
        if scratch.is_field_of(node, packed):
            return False
        # Such a node may have saved a workspace, or state that it does not use.
        may_be_scratch = not record.has_history and autograd.is_opaque(node)
        if may_be_scratch and index in self._unchanged:
            return False  # Plain autograd would read these very bytes.
        if may_be_scratch and autograd.is_compiled(node):
            # Seeds and running statistics have fewer than two dimensions.
            shape, dtype, _ = record.metadata
            return len(shape) > 1 and dtype is not torch.uint8
        unwritten = is_unwritten(index)
        return not (may_be_scratch if unwritten is None else unwritten)

    def _compare(self, pairs: dict[int, Pair], device: torch.device) -> dict[int, float]:
        """The distances at the indices that differ by more than rounding."""
        unequal = [index for index, pair in pairs.items() if not torch.equal(*pair)]
        if not unequal:
            return {}
        tolerance = samples.tolerance({record.metadata[1] for record in self._records}, device)
        distances = {index: samples.distance(*pairs[index]) for index in unequal}
        floats = {index for index in unequal if samples.is_inexact(pairs[index][0].dtype)}
        rounded = {at: distances[at] for at in floats if 0 < distances[at] <= tolerance}

        def allowed(index: int) -> float:
            if index in self._updated_parameters:  # An optimizer's step is as small as rounding.
                return 0.0
            if index not in floats:
                return _MAX_DISTANCE if rounded else 0.0
            earlier = max((each for at, each in rounded.items() if at < index), default=0.0)
            return max(tolerance, min(earlier * _MAX_MAGNIFICATION, _MAX_DISTANCE))

        return {index: each for index, each in distances.items() if each > allowed(index)}

    def _error(self, index: int, reader: str, differing: dict[int, float]) -> CheckpointError:
        record = self._records[index]
        earlier = [at for at in differing if self._records[at].has_history and at < index]
        origin = f" The first to differ is {self._records[min(earlier)]}." if earlier else ""
        return CheckpointError(
            f"ebbtide: the replay of a checkpoint gives other values than its forward pass, so the "
            f"gradients would be wrong. {reader} saved {record}, whose samples differ by "
            f"{differing[index]:.2g} of their size.{origin} {MUST_REPEAT} "
            'determinism_check="none" turns this check off.'
        )


def compare_on_devices(comparisons: Sequence[Comparison]) -> None:
    """Compares the devices' samples. The host waits once for each device."""
    streams = {stream for each in comparisons for stream in each._streams}
    for device in {device for each in comparisons for device in each._pairs}:
        current = torch.accelerator.current_stream(device)
        for stream in streams - {current}:
            if stream.device == device:
                current.wait_stream(stream)
        pending = [(each, each._pairs.pop(device, {})) for each in comparisons]
        with dispatch.unobserved(), dispatch.no_torch_function():
            on_device = [pair for _, pairs in pending for pair in pairs.values()]
            if not (on_host := samples.fetch_if_unequal(on_device)):
                continue
            copies = iter(on_host)
            for comparison, pairs in pending:
                comparison._compare_and_raise({index: next(copies) for index in pairs}, device)
