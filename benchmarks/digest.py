"""Hashes of training state, for comparing processes bit for bit."""

import hashlib
from collections.abc import Iterable

import torch


def digest_state(model: torch.nn.Module) -> dict[str, str]:
    return {
        "weights": _digest(model.parameters()),
        "gradients": _digest(parameter.grad for parameter in model.parameters()),
        "buffers": _digest(model.buffers()),
        "rng": _digest([torch.get_rng_state()]),
    }


def _digest(tensors: Iterable[torch.Tensor | None]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor is None:
            digest.update(b"None")
            continue
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        # NumPy gets a short-lived copy: exporting the original would hold it in memory.
        copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        digest.update(copy.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
