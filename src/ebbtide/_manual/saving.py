"""What our saved-tensor hooks keep for backward, and the hook that swaps it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from ebbtide._manual import policy
from ebbtide._manual.originals import Original, original_of
from ebbtide._manual.policy import CheckpointPolicy
from ebbtide._manual.region import Region
from ebbtide._manual.selective import without_selective_modes
from ebbtide._torch import autograd, compiler, tensor_info

if TYPE_CHECKING:
    from ebbtide._engine import Hold

TensorPolicy = Callable[[torch.Tensor], object]


class Saved(NamedTuple):
    value: "torch.Tensor | Hold"
    version: int
    original: Original

    @staticmethod
    def in_place(tensor: torch.Tensor) -> "Saved":
        # A node that held its own output would never be freed.
        value = tensor if tensor.is_leaf else tensor.detach()
        return Saved(value, autograd.version(tensor), original_of(tensor))

    def unpack(self) -> torch.Tensor:
        tensor = self.value
        if not isinstance(tensor, torch.Tensor):
            tensor.reach()
            tensor = tensor.tensor
        check_unchanged(tensor, self.version)
        return tensor


def check_unchanged(tensor: torch.Tensor, version: int) -> None:
    """Hooks switch off autograd's own check."""
    if autograd.version(tensor) != version:
        raise RuntimeError(
            "ebbtide: one of the variables needed for gradient computation has been modified by "
            f"an inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
            f"version {autograd.version(tensor)}; expected version {version} instead. Make that "
            "operation out of place."
        )


class Swapper:
    """The pack hook of one run of a region that swaps."""

    def __init__(self, region: Region, policy_fn: TensorPolicy | None) -> None:
        self._region = region
        self._policy_fn = policy_fn

    @staticmethod
    def on_top() -> "Swapper | None":
        hooks = autograd.top_hooks()
        return hooks.pack if hooks is not None and isinstance(hooks.pack, Swapper) else None

    @compiler.never_traced
    def __call__(self, tensor: torch.Tensor) -> Saved:
        if not self._region.accepts_hints or tensor_info.is_parameter(tensor):
            return Saved.in_place(tensor)
        answer = CheckpointPolicy.MUST_SWAP
        if self._policy_fn is not None:
            with without_selective_modes():  # A replay does not ask again.
                answer = policy.for_tensor(self._policy_fn(tensor))
        alias = tensor.detach()
        # A leaf that the program still holds is a weight, a buffer or a batch, and is needed soon.
        hold = self._region.hint([alias], answer, holder=alias, even_if_shared=not tensor.is_leaf)
        return Saved(hold, autograd.version(tensor), original_of(tensor))
