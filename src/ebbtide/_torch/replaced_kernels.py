"""Notices when the program replaces one of torch's CPU kernels.

A replay would run such a kernel a second time, or in place of the one that the forward pass ran.
So while there is one, the CPU only swaps.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._torch import patch

_KEYS = frozenset(
    {
        "",
        "CPU",
        "CompositeImplicitAutograd",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    }
)


class _Seen:
    any = True  # Until the first search.


def check() -> None:
    """Tell the engine whether any kernel is replaced now. A session calls this on entering."""
    _watch()
    if _Seen.any:
        names = (name.split("/") for name in tuple(torch.library._impls))
        _report(next((op for space, op, key in names if space == "aten" and key in _KEYS), None))


def has_python_sum(device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return f"aten/sum.IntList_out/{key}" in torch.library._impls


def _report(replaced: str | None) -> None:
    _Seen.any = replaced is not None
    engine = _adapter.load()
    if engine.set_stock_kernels(replaced is None) and replaced is not None:
        warnings.warn(
            f"ebbtide: aten::{replaced} has a Python kernel on the CPU, which a replay may not "
            "run, so tensors are only swapped. Register it under a name of your own to have them "
            "recomputed too, or pass recompute=False.",
            RuntimeWarning,
            stacklevel=1,
        )


@patch.once
def _watch() -> None:
    patch.wrap(torch.library.Library, "impl", _register)


def _register(
    impl: Callable[..., Any],
    library: Any,
    /,
    op_name: Any,
    fn: Any,
    dispatch_key: str = "",
    **options: Any,
) -> Any:
    if library.ns == "aten" and (dispatch_key or library.dispatch_key) in _KEYS:
        name = op_name if isinstance(op_name, str) else op_name.name()
        _report(name.removeprefix("aten::"))  # First, while the stock kernel can still recompute.
    return impl(library, op_name, fn, dispatch_key, **options)
