"""Views of an excluded call's inputs, described so that they can be made from other tensors."""

from typing import NamedTuple

import torch

from ebbtide._torch import storages, tensor_info


class Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool
    negative: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        shape, strides = tuple(tensor.shape), tensor.stride()
        return Layout(
            tensor.dtype, tensor.device, shape, strides, tensor.is_conj(), tensor.is_neg()
        )

    def __str__(self) -> str:
        bits = ", conjugate" * self.conjugate + ", negated" * self.negative
        return (
            f"{self.dtype} of shape {list(self.shape)} and strides {list(self.strides)} on "
            f"{self.device}{bits}"
        )


class View(NamedTuple):
    layout: Layout
    start: int  # In bytes, from where its base starts.

    @staticmethod
    def within(base: torch.Tensor, tensor: torch.Tensor) -> "View | None":
        """``None`` unless the tensor lies between the base's first and last bytes."""
        if storages.identity(tensor) != storages.identity(base):
            return None
        (start, end), (low, high) = _extent(tensor), _extent(base)
        return View(Layout.of(tensor), start - low) if low <= start and end <= high else None

    def of(self, base: torch.Tensor) -> torch.Tensor:
        layout = self.layout
        offset = (_extent(base)[0] + self.start) // layout.dtype.itemsize
        view = torch.empty(0, dtype=layout.dtype, device=layout.device)
        view.set_(base.untyped_storage(), offset, layout.shape, layout.strides)
        return tensor_info.with_bits(view, conjugate=layout.conjugate, negative=layout.negative)


def shards_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors that hold its values: itself, or a DTensor's local shard."""
    return [part for part in storages.parts_of(tensor) if not (part.is_nested or part.is_quantized)]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size()
