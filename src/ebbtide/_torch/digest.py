"""A hash of tensors' bits, for comparing runs. It takes little memory, on any device."""

import ctypes
import hashlib
from collections.abc import Iterable, Iterator

import torch

from ebbtide._torch import storages

_PIECE_BYTES = 4 << 20


def digest(tensors: Iterable[torch.Tensor | None]) -> str:
    """Of their dtypes, shapes and values, in order."""
    total = hashlib.sha256()
    with torch.no_grad():
        for tensor in tensors:
            for data in _bytes_of(tensor):
                total.update(data)
    return total.hexdigest()


def _bytes_of(tensor: torch.Tensor | None) -> Iterator[bytes]:
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        yield b"no values"
    elif tensor.is_nested and tensor.layout == torch.strided:
        for item in tensor.detach().unbind():
            yield from _bytes_of(item)
    else:
        yield f"{tensor.dtype} {tuple(tensor.shape)}".encode()
        for part in _dense_parts(tensor.detach()):
            for piece in _pieces(part):
                # Taking the tensor's own address would change how it is managed, so read a copy.
                copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
                yield ctypes.string_at(copy.data_ptr(), copy.nbytes)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout not in (torch.strided, torch.jagged):
        return [tensor.to_dense()]
    storages.await_collectives(tensor)
    return [part for part in storages.parts_of(tensor) if not part.is_meta]


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover it in order, small enough for their copies to fit any budget."""
    if tensor.nbytes <= _PIECE_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        yield from _pieces(tensor[: len(tensor) // 2])
        yield from _pieces(tensor[len(tensor) // 2 :])
