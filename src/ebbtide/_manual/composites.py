"""Operators that choose other kernels, which round differently, whenever a dispatch mode is on.

torch takes them apart before a mode sees them, so a policy would change their values. In those
cases they run with the policy's mode switched off, and a replay runs them again.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ebbtide._torch import dispatch


def _needs_no_vectors(matrix: torch.Tensor, *_: object, **__: object) -> bool:
    """Under a mode, the vectors are computed anyway, in case a gradient is asked for."""
    return not (matrix.requires_grad and torch.is_grad_enabled())


def _broadcasts_a_constant(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Under a mode, a batch of one is taken for a plain matrix, as if it needed a gradient."""
    if first.dim() != 3 or second.dim() != 3 or first.is_nested or second.is_nested:
        return False
    return any(
        len(one) == 1 and len(other) != 1 and not one.requires_grad
        for one, other in ((first, second), (second, first))
    )


_DEPEND_ON_MODES: dict[str, Callable[..., bool]] = {
    "linalg_svdvals": _needs_no_vectors,
    "linalg_eigvalsh": _needs_no_vectors,
    "matmul": _broadcasts_a_constant,
}


@functools.cache
def hide_from(kind: type) -> None:
    """Hide them from that kind of mode, for good. Calls with no mode are untouched."""
    for name, depends in _DEPEND_ON_MODES.items():
        op = getattr(torch.ops.aten, name).default
        dispatch.intercept_under_modes(op, functools.partial(_run, kind, op, depends))


def _run(
    kind: type,
    op: Any,
    depends: Callable[..., bool],
    proceed: Callable[[], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if any(isinstance(mode, kind) for mode in dispatch.modes()):
        with dispatch.no_torch_function():
            if depends(*args, **kwargs):
                with dispatch.without_modes((kind,)):
                    return op(*args, **kwargs)
    return proceed()
