"""A few elements of a tensor, and whether two such samples differ by more than rounding."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ebbtide._torch import storages, tensor_info

SIZE = 128
_SLAB_BYTES = 32 << 10

Pair = tuple[torch.Tensor, torch.Tensor]  # The forward pass's sample, and the replay's.

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Few kernels take the other dtypes, so their bits are sampled.
_ORDINARY = {
    *_INTEGERS.values(),
    *(torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
_TF32_EPSILON = 2.0**-10
_MASK_FILL = 9e3  # Masks add -1e4 or less.


class Slabs:
    """Memory for the CPU's samples.

    One by one, they would be cut from the holes that large tensors leave in malloc's heap. The next
    such tensor would then not fit there, and the heap would grow by more than the model needs.
    """

    def __init__(self) -> None:
        self._last: dict[torch.dtype, tuple[torch.Tensor, int]] = {}  # With the elements in use.

    def take(self, values: torch.Tensor) -> torch.Tensor:
        """A copy of the same elements, whatever the strides."""
        positions, dtype = _positions(values.numel()), values.dtype
        count, length = positions.numel(), _SLAB_BYTES // dtype.itemsize
        slab, start = self._last.get(dtype, (None, 0))
        if slab is None or start + count > length:
            slab, start = torch.empty(length, dtype=dtype, device="cpu"), 0
        self._last[dtype] = slab, start + count
        return torch.take(values, positions, out=slab.as_strided((count,), (1,), start))


def view(values: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """For a device: the sample as a view, which needs no kernel, and the tensor's strides."""
    count, step, start, strides = _strided_sample(values.shape, values.stride())
    return values.as_strided((count,), (step,), values.storage_offset() + start), strides


def has_memory(values: torch.Tensor) -> bool:
    """Sharded training frees a gathered weight's storage while views of it remain."""
    return values.untyped_storage().nbytes() > 0


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A strided tensor with its values, if it has any that can be read now."""
    if tensor_info.is_ordinary(tensor):
        if not tensor.numel():
            return None
        return tensor if tensor.dtype in _ORDINARY else tensor.view(_INTEGERS[tensor.itemsize])
    if tensor_info.handles_operators(tensor):
        # A collective's result is not there until something has waited for it.
        if hasattr(tensor, "trigger_wait") or not hasattr(tensor, "__tensor_flatten__"):
            return None
        parts = storages.take_apart(tensor)[0].values()
        return values_of(next(iter(parts))) if parts else None
    if tensor.is_mkldnn or not (tensor.is_nested or tensor.layout is not torch.strided):
        return None
    return values_of(tensor_info.stored_values(tensor))


def _spacing(elements: int) -> tuple[int, int]:
    """A count and a step. A step with a factor of the shape would visit only a few columns."""
    step = max(elements // SIZE, 1)
    while math.gcd(step, elements) != 1:
        step += 1
    return elements // step, step


@functools.lru_cache(maxsize=1024)
def _positions(elements: int) -> torch.Tensor:
    count, step = _spacing(elements)
    return torch.arange(step // 2, count * step, step, device="cpu")


@functools.lru_cache(maxsize=1024)
def _strided_sample(
    shape: torch.Size, strides: tuple[int, ...]
) -> tuple[int, int, int, tuple[int, ...]]:
    strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    runs: list[list[int]] = []  # Strides and sizes, with adjoining dimensions merged.
    for stride, size in sorted(each for each in zip(strides, shape, strict=True) if each[0]):
        if runs and math.prod(runs[-1]) == stride:
            runs[-1][1] *= size
        else:
            runs.append([stride, size])
    if len(runs) <= 1:
        stride, size = runs[0] if runs else (1, 1)
        count, step = _spacing(size)
        return count, step * stride, step // 2 * stride, strides
    # The tensor has gaps in memory. A diagonal through its dimensions misses them.
    count = min(SIZE, max(size for _, size in runs))
    return count, sum((size - 1) // (count - 1) * stride for stride, size in runs), 0, strides


def fetch_if_unequal(pairs: Sequence[Pair]) -> list[Pair]:
    """Copies of one device's samples, or none if all pairs are equal. The host waits once."""
    indices: dict[torch.dtype, list[int]] = {}
    for index, (first, _) in enumerate(pairs):
        indices.setdefault(first.dtype, []).append(index)
    groups = [[pairs[at][side] for at in each] for each in indices.values() for side in (0, 1)]
    joined = [torch.cat(group).view(torch.uint8) for group in groups]
    starts = [0, *itertools.accumulate(map(len, joined))]
    # Not a tensor: operators on a large one would make a session think that the CPU is training.
    host = bytearray(starts[-1])
    torch.frombuffer(host, dtype=torch.uint8).copy_(torch.cat(joined), non_blocking=True)
    # CUDA has finished a copy to pageable memory when it returns, but another runtime need not.
    if not (stream := torch.accelerator.current_stream(joined[0].device)).query():
        stream.synchronize()
    pieces = [host[start:end] for start, end in itertools.pairwise(starts)]
    if pieces[::2] == pieces[1::2]:
        return []
    split = [_split_like(piece, group) for piece, group in zip(pieces, groups, strict=True)]
    copies: dict[int, Pair] = {}
    for at, firsts, seconds in zip(indices.values(), split[::2], split[1::2], strict=True):
        copies.update(zip(at, zip(firsts, seconds, strict=True), strict=True))
    return [copies[index] for index in range(len(pairs))]


def _split_like(data: bytearray, samples: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    starts = itertools.accumulate((each.nbytes for each in samples), initial=0)
    return [
        torch.frombuffer(data, dtype=each.dtype, count=len(each), offset=start)
        for each, start in zip(samples, starts, strict=False)
    ]


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def tolerance(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """How far rounding may take tensors that were computed from each other, in these dtypes.

    A kernel that adds in no fixed order is off by a few units in the last place, which later ones
    magnify, and which a cast to a finer dtype keeps. So half of the coarsest dtype's digits count.
    """
    inexact = [dtype for dtype in dtypes if is_inexact(dtype) and dtype.itemsize > 1]
    epsilon = max((torch.finfo(dtype).eps for dtype in inexact), default=0.0)
    if torch.float32 in inexact and _may_round_products(device):
        epsilon = max(epsilon, _TF32_EPSILON)
    return math.sqrt(epsilon) / 2


def _may_round_products(device: torch.device) -> bool:
    """Whether float32 products and convolutions may be computed with fewer digits, as in TF32."""
    if device.type != "cpu":
        return True  # It is cuDNN's default.
    mkldnn: Any = torch.backends.mkldnn
    return mkldnn.matmul.fp32_precision not in ("none", "ieee")


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Relative to the samples' size. For exact dtypes, the share of elements that differ."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return math.inf
    if torch.equal(first, second):
        return 0.0
    if not is_inexact(first.dtype):
        return (first != second).sum().item() / len(first)
    pair = torch.stack([first, second])
    pair = (torch.view_as_real(pair).flatten(1) if pair.is_complex() else pair).double()
    differs = (pair[0] != pair[1]) & ~pair.isnan().all(0)
    if not pair[:, differs].isfinite().all():
        return math.inf
    if not differs.any():
        return 0.0
    # A mask's fill, which is the same in both samples, must not set the scale.
    magnitudes = pair.abs().amax(0)
    pair = pair[:, differs | (magnitudes < max(_MASK_FILL, magnitudes[differs].max().item() * 1e3))]
    pair /= pair.abs().max()
    return float((pair[0] - pair[1]).norm() / pair.norm(dim=1).max())
