"""One run of a part of the program whose tensors get hints: to be swapped, or to be kept."""

import itertools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch

from ebbtide import _adapter
from ebbtide._base.errors import SpillError
from ebbtide._manual import groups
from ebbtide._manual.policy import CheckpointPolicy
from ebbtide._manual.pool import PinnedMemoryPool
from ebbtide._manual.standby import open_standby_session, start_unpinning
from ebbtide._session.session import Session
from ebbtide._torch import autograd, storages

if TYPE_CHECKING:
    from ebbtide._engine import Hold

_numbers = itertools.count(1)


class SwapOptions(NamedTuple):
    """Whether swapped tensors are packed together, and which pool holds them."""

    group_swap: bool = False
    cpu_pool: PinnedMemoryPool | None = None

    def checked(self) -> "SwapOptions":
        check_flag("group_swap", self.group_swap)
        if self.cpu_pool is not None and not isinstance(self.cpu_pool, PinnedMemoryPool):
            raise TypeError(
                "ebbtide: cpu_pool is an ebbtide.PinnedMemoryPool or None, not a "
                f"{type(self.cpu_pool).__name__}."
            )
        return self


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"ebbtide: {name} is True or False, not {value!r}.")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(
            f"ebbtide: {name} takes a module or a function, not a {type(value).__name__}."
        )


class Region:
    """A context manager. One that starts in a backward pass, as in a replay, accepts no hints."""

    def __init__(self, swap_options: SwapOptions) -> None:
        self.accepts_hints = not autograd.in_backward()
        self._swap_options = swap_options
        self._number = next(_numbers)
        self._first_node = autograd.next_node()
        self._swaps = False
        self._on_device = False

    def __enter__(self) -> "Region":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.accepts_hints = False
        if not self._swaps:
            return
        engine = _adapter.load()
        engine.end_region(self._number, self._first_node)
        if self._on_device and Session.get_active() is None:
            start_unpinning()
        try:
            engine.report_failed_swaps()
        except (SpillError, torch.OutOfMemoryError) as failure:
            if error_type is None:
                message = f"{failure} A tensor that was to be swapped stays in memory."
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def hint(
        self,
        tensors: Iterable[torch.Tensor],
        policy: CheckpointPolicy | None,
        *,
        holder: object = None,
        for_replay: bool = False,
        even_if_shared: bool = False,
        lapses: bool = False,
    ) -> "Hold":
        """The hints last as long as the result, which keeps ``holder`` and so the tensors alive."""
        engine = _adapter.load()
        swaps = policy is CheckpointPolicy.MUST_SWAP
        pool = None if self._swap_options.cpu_pool is None else self._swap_options.cpu_pool._pool
        if swaps and not self._swaps:
            self._swaps = True
            if pool is not None:
                pool.poll()  # The engine cannot query events that the program made.
        hint = engine.SwapHint(
            policy=None if policy is None else policy.name,
            region=self._number,
            group=groups.current.number,
            for_replay=for_replay,
            even_if_shared=even_if_shared,
            lapses=lapses,
            packed=self._swap_options.group_swap,
            pool=pool,
        )
        hold: Hold = engine.Hold(holder)
        for tensor in tensors:
            for part in storages.parts_of(tensor):
                self._on_device = self._on_device or not part.is_cpu
                address = storages.tensor_address(part)
                if not hold.give(address, hint) and swaps:
                    open_standby_session(part.device)
                    hold.give(address, hint)
        return hold
