"""An operator's results, kept from the forward pass for a replay."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ebbtide._manual import nesting
from ebbtide._manual.errors import CheckpointError
from ebbtide._manual.policy import CheckpointPolicy
from ebbtide._manual.region import Region
from ebbtide._manual.rng import RngAdvance
from ebbtide._session.session import Session
from ebbtide._torch import autograd

if TYPE_CHECKING:
    from ebbtide._engine import Hold


class _Index(NamedTuple):
    position: int


class Cached:
    """With no ``policy`` it is optional: if it has changed or is gone, the operator runs again."""

    def __init__(
        self,
        results: Any,
        *,
        policy: CheckpointPolicy | None,
        region: Region,
        rng: RngAdvance | None,
    ) -> None:
        self._policy = policy
        self._region = region
        self._rng = rng
        self._is_copy = False
        self._hold: Hold | None = None
        tensors: list[torch.Tensor] = []

        def note(tensor: torch.Tensor) -> _Index:
            tensors.append(autograd.detach(tensor))
            return _Index(len(tensors) - 1)

        self._shape = nesting.replace(results, torch.Tensor, note)
        self._keep(tensors)

    def _keep(self, tensors: list[torch.Tensor]) -> None:
        self._tensors: list[torch.Tensor] | None = None
        self._versions = [autograd.version(tensor) for tensor in tensors]
        self._aliases: list[torch.Tensor] = []
        self._was_written = False
        in_session = Session.get_active() is not None
        if self._region.accepts_hints and (
            in_session or self._policy is CheckpointPolicy.MUST_SWAP
        ):
            self._hold = self._region.hint(
                tensors, self._policy, holder=tensors, for_replay=True, even_if_shared=True
            )
        else:
            self._hold, self._tensors = None, tensors

    def peek(self) -> list[torch.Tensor]:
        return (self._tensors if self._hold is None else self._hold.tensor) or []

    def watch(self, alias: torch.Tensor) -> None:
        """For a new view that does not share its base's version counter."""
        counter = autograd.detach(alias)
        counter.data = counter.new_empty(0)
        self._aliases.append(counter)

    def copy_before_write(self) -> None:
        self._keep([tensor.clone() for tensor in self.peek()])
        self._is_copy = True

    def note_write(self) -> None:
        """A write through ``.data`` does not change the version, so it is noted here."""
        self._was_written = True

    def is_usable(self, op: object, *, may_be_mutated: bool) -> bool:
        """Whether a replay can use it. If it must and cannot, this raises."""
        if not (tensors := self.peek()) and self._versions:
            return False  # An earlier backward pass has used it up.
        changed = [autograd.version(tensor) for tensor in tensors] != self._versions
        changed = changed or self._was_written or any(map(autograd.version, self._aliases))
        if self._policy is None:
            return not changed and self._hold is not None and self._hold.unchanged()
        if changed and not may_be_mutated:
            raise CheckpointError(
                f"ebbtide: a tensor cached during selective activation checkpoint has been "
                f"mutated: the result of {op} was changed in place. Have the policy recompute "
                "that operator, or make the change out of place, or pass "
                "allow_cache_entry_mutation=True to create_selective_checkpoint_contexts."
            )
        return True

    def replay(self, *, may_be_mutated: bool) -> Any:
        tensors = self.peek()
        if not autograd.keeps_graph():
            self._tensors = None
            if self._hold is not None:
                self._hold.take()
        elif may_be_mutated or self._is_copy:
            tensors = [tensor.clone() for tensor in tensors]
        if self._rng is not None:
            self._rng.skip()
        return nesting.replace(
            self._shape, _Index, lambda at: autograd.detach(tensors[at.position])
        )
