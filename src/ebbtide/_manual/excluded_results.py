"""An excluded call's results, kept for the replay."""

from typing import Any, NoReturn

import torch

from ebbtide._manual import nesting
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.excluded_saves import Inputs
from ebbtide._manual.nesting import KeyPath
from ebbtide._torch import autograd


class Result:
    """One tensor. If it is an input, or a view of one, it is taken from the replay's."""

    def __init__(self, tensor: torch.Tensor, inputs: Inputs) -> None:
        self._requires_grad = tensor.requires_grad
        self.cached: torch.Tensor | None = None
        self._view = None
        self.path = next((at for at, given in inputs.tensors.items() if given is tensor), None)
        if self.path is not None:
            return
        source = inputs.source_of(tensor)
        if source is not None and _can_stride(inputs.tensors[source.path], tensor):
            self.path, self._view = source.path, source.view
        else:
            self.cached = tensor if tensor.is_leaf else tensor.detach()
            self._version = autograd.version(tensor)

    def replay(self, inputs: dict[KeyPath, torch.Tensor], name: str) -> torch.Tensor:
        if self.path is not None:
            given = inputs[self.path]
            if self._view is None:
                return given
            offset = given.storage_offset() + self._view.start // given.element_size()
            given = given if self._requires_grad else given.detach()
            return given.as_strided(self._view.layout.shape, self._view.layout.strides, offset)
        assert self.cached is not None
        if autograd.version(self.cached) != self._version:
            raise CheckpointError(
                f"ebbtide: a tensor cached for the replay has been mutated: the result of the "
                f"excluded {name} was changed in place. Make that change out of place, or exclude "
                "it too."
            )
        if self.cached.requires_grad == self._requires_grad:
            return self.cached
        return with_history(self.cached)


class Elided:
    """What a replay gets in place of a result that was not cached. It can only be passed on."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise CheckpointError(
            f"ebbtide: the replay uses the result of the excluded {self._name}, which has "
            "save_output=False. Pass that result straight to another excluded part, or save it."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = __neg__ = __getitem__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
        return nesting.replace((args, kwargs), cls, cls._refuse)


def with_history(tensor: torch.Tensor) -> torch.Tensor:
    """What an operator saves depends on which of its inputs need gradients."""
    with torch.enable_grad():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        result: torch.Tensor = _Replayed.apply(anchor, tensor)
    return result


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise CheckpointError(
            "ebbtide: a checkpointed function takes a gradient through an excluded part, which "
            "its replay skips. Exclude the gradient's computation too, or nothing."
        )


def _can_stride(base: torch.Tensor, view: torch.Tensor) -> bool:
    same_bits = (base.is_conj(), base.is_neg()) == (view.is_conj(), view.is_neg())
    same_kind = type(base) is torch.Tensor and base.dtype == view.dtype and same_bits
    return same_kind and (base.requires_grad or not view.requires_grad)
