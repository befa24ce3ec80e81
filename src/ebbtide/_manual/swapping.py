"""Swapping what a region saves for backward, and single tensors."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from ebbtide._manual import originals
from ebbtide._manual.nesting import tensors_in
from ebbtide._manual.policy import CheckpointPolicy, check_policy_fn
from ebbtide._manual.pool import PinnedMemoryPool
from ebbtide._manual.region import Region, SwapOptions, check_callable
from ebbtide._manual.saving import Swapper, TensorPolicy
from ebbtide._torch import autograd, compiler, tensor_info

_T = TypeVar("_T")


class async_save_on_cpu:
    """A context in which what autograd saves is swapped out, and comes back ahead of backward.

    An accelerator's tensors go to pinned host memory, and the CPU's to disk. Parameters, their
    views and storages under 64 KiB stay.

    Args:
        policy_fn: Takes each saved tensor, and returns ``MUST_SWAP`` or ``MUST_SAVE``.
        group_swap: Packs storages under 32 MiB into few large transfers.
        cpu_pool: Holds an accelerator's swapped tensors, in place of the engine's own memory.
    """

    __module__ = "ebbtide"

    def __init__(
        self,
        policy_fn: TensorPolicy | None = None,
        group_swap: bool = False,
        cpu_pool: PinnedMemoryPool | None = None,
    ) -> None:
        check_policy_fn(policy_fn)
        self._policy_fn = policy_fn
        self._swap_options = SwapOptions(group_swap, cpu_pool).checked()
        self._entered: dict[int, list[contextlib.ExitStack]] = {}  # By thread.

    @compiler.not_compiled
    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            if autograd.hooks_allowed():
                swapper = Swapper(stack.enter_context(Region(self._swap_options)), self._policy_fn)
                stack.enter_context(autograd.pushed_hooks(swapper, originals.unpack))
            else:
                warnings.warn(
                    "ebbtide: nothing is swapped by hand under torch.func.grad, which allows no "
                    "saved-tensor hooks. A Session swaps there too.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            self._entered.setdefault(threading.get_ident(), []).append(stack.pop_all())

    @compiler.not_compiled
    def __exit__(self, *exception: Any) -> None:
        stacks = self._entered[threading.get_ident()]
        if len(stacks) == 1:
            del self._entered[threading.get_ident()]
        stacks.pop().__exit__(*exception)


def swap(
    function: Callable[..., _T],
    /,
    *args: Any,
    policy_fn: TensorPolicy | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
    **kwargs: Any,
) -> _T:
    """Call ``function`` within :class:`async_save_on_cpu`."""
    check_callable("swap", function)
    return run_swapped(policy_fn, SwapOptions(group_swap, cpu_pool), function, args, kwargs)


def _run_swapped(
    policy_fn: TensorPolicy | None,
    swap_options: SwapOptions,
    function: Callable[..., _T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _T:
    with async_save_on_cpu(policy_fn, *swap_options):
        return function(*args, **kwargs)


# A compiled graph ends here, and the function gets one of its own, whose saved tensors are swapped.
run_swapped = compiler.not_compiled(_run_swapped, recursive=False)


@compiler.not_compiled
def swap_tensor_wrapper(
    target: _T,
    tag: str | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
) -> _T:
    """Swap out the tensors in ``target`` once they are idle, until a backward pass needs them.

    Returns ``target`` itself. Parameters and their views stay. ``tag`` is only a label for readers.
    """
    with Region(SwapOptions(group_swap, cpu_pool).checked()) as region:
        if region.accepts_hints:
            tensors = [t for t in tensors_in(target).values() if not tensor_info.is_parameter(t)]
            region.hint(tensors, CheckpointPolicy.MUST_SWAP, even_if_shared=True, lapses=True)
    return target
