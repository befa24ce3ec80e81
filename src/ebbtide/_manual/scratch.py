"""Saved tensors that a right replay need not reproduce, such as unwritten memory."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from ebbtide._manual import samples
from ebbtide._manual.nesting import tensors_in
from ebbtide._torch import autograd, dispatch, operators, storages

# By the name of autograd's node, the fields that its kernel may leave partly unwritten, fills only
# after they are saved, or updates at each call and does not use in training.
_FIELDS = {
    "BatchNorm": ("running_mean", "running_var", "result1", "result2", "result3"),
    "Attention": (
        *("philox_seed", "philox_offset", "rng_state", "unused", "cum_seq_q", "cum_seq_k"),
        *("logsumexp", "log_sumexp", "softmax_logsumexp"),
    ),
    "Rnn|LstmMps": ("dropout_state", "result3", "result4", "result5"),
    "CtcLoss": ("result1",),
    "EmbeddingBag": ("result1", "result2", "result3"),
    "NllLoss": ("total_weight",),
    "Rrelu": ("noise",),
}
_POISON = 0x5B  # Each byte of an integer. Floats get all ones, which is NaN.


def is_field_of(node: Any, packed: object) -> bool:
    """Whether one of torch's own operators saved it as such a field."""
    return any(autograd.packed_field(node, name) is packed for name in _fields(type(node).__name__))


@functools.lru_cache(maxsize=1024)
def _fields(node: str) -> tuple[str, ...]:
    found = (fields for name, fields in _FIELDS.items() if re.search(name, node))
    return next(found, ())


def leaves_rows_unwritten(node: type) -> bool:
    """Of its result, and so of whatever is computed from that."""
    return node.__name__.startswith("GroupedMm")


class Probe(dispatch.DispatchMode):  # type: ignore[no-untyped-call]
    """Finds the saved tensors that depend on unwritten memory, by a replay that poisons it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unwritten: list[bool] = []  # As far as the replay got.
        # The storages that poison may have reached, and whether it would show in them.
        self._reached: dict[object, bool] = {}

    def run(self, replay: Callable[[], None]) -> None:
        try:
            with self:
                replay()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # The function may fail on poisoned values, or on a third call.
            return

    def note(self, tensor: torch.Tensor) -> None:
        self.unwritten.append(self._is_poisoned(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.is_collective(op):
            raise RuntimeError("The other ranks do not run this replay.")
        spreads = any(map(self._is_poisoned, tensors_in((args, kwargs)).values()))
        results = dispatch.call_operator(op, args, kwargs or {})
        for values in map(samples.values_of, tensors_in(results).values()):
            if values is None:
                continue
            is_float = samples.is_inexact(values.dtype)
            if operators.is_uninitialised(op):
                storage: Any = values.untyped_storage()
                storage.fill_(0xFF if is_float else _POISON)
                self._reached[storages.weak_storage(values)] = True
            elif spreads:
                # A comparison or an index that is computed from NaN shows no trace of it.
                self._reached.setdefault(storages.weak_storage(values), is_float)
        return results

    def _is_poisoned(self, tensor: torch.Tensor) -> bool:
        with dispatch.unobserved(), dispatch.no_torch_function():
            if (values := samples.values_of(tensor)) is None:
                return False
            if not (shows := self._reached.get(storages.weak_storage(values))):
                return shows is not None
            if samples.is_inexact(values.dtype):
                return bool(values.isnan().any())
            flat = values.flatten().clone(memory_format=torch.contiguous_format)
            matches = flat.view(torch.uint8) == _POISON
            return bool(matches.unfold(0, min(len(matches), 4), 1).all(1).any())
