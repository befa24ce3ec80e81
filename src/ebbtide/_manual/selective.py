"""Deciding for each operator of a checkpointed region whether its replay runs it again."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils.checkpoint import CheckpointError

from ebbtide import _adapter, _storages
from ebbtide._manual import policy, private
from ebbtide._manual.cached import Cached
from ebbtide._manual.draws import Draws
from ebbtide._manual.nesting import tensors_in
from ebbtide._manual.policy import RECOMPUTING, CheckpointPolicy
from ebbtide._manual.region import Region, Route, check_flag
from ebbtide._pool import PinnedMemoryPool
from ebbtide._session import Session

OperatorPolicy = Callable[..., object]
_Context = contextlib.AbstractContextManager[Any]
_Cache = dict[tuple[Any, int], Cached]  # By operator, and how often it had been called.

_aten = torch.ops.aten
# Their results share bytes with their arguments, and no version counter.
_UNDECLARED_VIEWS = {
    _aten._unsafe_view.default,
    _aten.unsafe_split.Tensor,
    _aten.unsafe_split_with_sizes.default,
}
# Worth a budget's spare room, although the policy prefers to recompute them.
_COSTLY = ("aten.mm.", "aten.addmm.", "aten.bmm.", "aten.convolution.", "aten._scaled_dot_product")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyContext:
    """A policy's first argument. It is asked once, after the operator has run in forward."""

    op_output: Any
    is_recompute: bool = False


def create_selective_checkpoint_contexts(
    policy_fn_or_list: OperatorPolicy | Sequence[Any],
    allow_cache_entry_mutation: bool = False,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
) -> tuple[_Context, _Context]:
    """Return the forward and the replay context of one checkpointed call, for its ``context_fn``.

    Args:
        policy_fn_or_list: ``policy_fn(ctx, op, *args, **kwargs)``, which returns a
            ``CheckpointPolicy``; or the operators to save.
        allow_cache_entry_mutation: A saved result that the region changes in place is copied first,
            and one that is changed later is used as it is. Otherwise both are errors.
        group_swap: Packs swapped storages under 32 MiB into few large transfers.
        cpu_pool: Holds an accelerator's swapped tensors, in place of the engine's own memory.
    """
    policy_fn = as_policy_fn(policy_fn_or_list)
    check_flag("allow_cache_entry_mutation", allow_cache_entry_mutation)
    route = Route(group_swap, cpu_pool).checked()
    if private.is_tracing():
        return native_contexts(policy_fn)
    cache: _Cache = {}
    return (
        _Forward(cache, allow_cache_entry_mutation, policy_fn, route),
        _Replay(cache, allow_cache_entry_mutation),
    )


def native_contexts(policy_fn: OperatorPolicy) -> tuple[_Context, _Context]:
    """torch's own, which tell its compiler what to save."""

    def translated(context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer = policy.for_operator(policy_fn(context, op, *args, **kwargs), op)
        if answer is CheckpointPolicy.MUST_SWAP:
            raise ValueError(
                f"ebbtide: policy_fn returned MUST_SWAP for {op}, which torch.compile cannot "
                "honour. Save or recompute it, or put swap_wrapper around the compiled module."
            )
        return torch.utils.checkpoint.CheckpointPolicy[answer.name]

    create: Any = torch.utils.checkpoint.create_selective_checkpoint_contexts
    contexts: tuple[_Context, _Context] = create(translated)
    return contexts


def as_policy_fn(policy_fn_or_list: OperatorPolicy | Sequence[Any]) -> OperatorPolicy:
    if callable(policy_fn_or_list):
        return policy_fn_or_list
    if not isinstance(policy_fn_or_list, list | tuple | set | frozenset):
        raise TypeError(
            "ebbtide: a policy is a function or a list of operators, not a "
            f"{type(policy_fn_or_list).__name__}."
        )
    for op in policy_fn_or_list:
        if not isinstance(op, private.Operator):
            raise ValueError(
                f"ebbtide: {op} in the policy's list is not one overload of an operator. Name it "
                "in full, as in torch.ops.aten.mm.default."
            )
    saved = frozenset(policy_fn_or_list)
    return lambda _, op, /, *args, **kwargs: op in saved


def unselected() -> _Context:
    """For operators that only one of the two passes runs. The others are matched by counting."""
    return private.without_modes((_Selection, *private.TORCH_SELECTION))


def selections() -> int:
    """How many selective checkpoints are watching this thread's operators."""
    return sum(isinstance(mode, (_Selection, *private.TORCH_SELECTION)) for mode in private.modes())


class _Selection(private.DispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __init__(self, cache: _Cache, may_be_mutated: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._cache = cache
        self._may_be_mutated = may_be_mutated
        self._calls: collections.Counter[Any] = collections.Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        self._calls.clear()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autocast remembers its casts of weights, so one pass may have them and the other not.
        casts_weight = op is _aten._to_copy.default and args[0].is_leaf and args[0].requires_grad
        if casts_weight or op in torch.utils.checkpoint.SAC_IGNORED_OPS:
            return op(*args, **kwargs)
        self._calls[op] += 1
        return self._run((op, self._calls[op]), args, kwargs)

    def _run(self, key: tuple[Any, int], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Forward(_Selection):
    def __init__(
        self, cache: _Cache, may_be_mutated: bool, policy_fn: OperatorPolicy, route: Route
    ) -> None:
        super().__init__(cache, may_be_mutated)
        self._policy_fn = policy_fn
        self._route = route
        self._by_storage: dict[int, list[Cached]] = {}

    def __enter__(self) -> Any:
        self._region = Region(self._route)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._by_storage.clear()
        self._region.__exit__(*exception)

    def _run(self, key: tuple[Any, int], args: Any, kwargs: dict[str, Any]) -> Any:
        op = key[0]
        written = private.written_arguments(op, args, kwargs)
        if written and self._may_be_mutated:
            self._copy_before_writing(written)
        draws = None
        if _may_draw(op):
            with unselected():
                draws = Draws(tensors_in((args, kwargs)).values())
        results = op(*args, **kwargs)
        with unselected():
            context = PolicyContext(op_output=results)
            answer = policy.for_operator(self._policy_fn(context, op, *args, **kwargs), op)
            if answer is CheckpointPolicy.PREFER_RECOMPUTE and private.has_effects(op):
                answer = CheckpointPolicy.MUST_SAVE
            if op in _UNDECLARED_VIEWS:
                self._watch(results)
            elif _can_be_skipped(op, written, results) and (
                answer not in RECOMPUTING or (not written and self._has_room(answer, op, results))
            ):
                if draws is not None:
                    draws.finish()
                # One change in place is often followed by another, as within dropout.
                kept = results.clone() if written else results
                self._cache[key] = cached = Cached(
                    kept,
                    signature=_signature(args, kwargs),
                    policy=None if answer in RECOMPUTING else answer,
                    region=self._region,
                    draws=draws,
                )
                for storage in _storage_keys(kept):
                    self._by_storage.setdefault(storage, []).append(cached)
        return results

    def _has_room(self, answer: CheckpointPolicy, op: Any, results: Any) -> bool:
        if answer is CheckpointPolicy.MUST_RECOMPUTE or Session.get_active() is None:
            return False
        if not self._region.takes_orders or not str(op).startswith(_COSTLY):
            return False
        engine = _adapter.load()
        parts = _storages.parts_of(next(iter(tensors_in(results).values())))
        return bool(engine.watches_addresses) and any(
            engine.grant(_storages.tensor_address(part)) for part in parts
        )

    def _copy_before_writing(self, written: list[Any]) -> None:
        with unselected():
            for storage in _storage_keys(written):
                for cached in self._by_storage.pop(storage, ()):
                    cached.copy_before_write()

    def _watch(self, views: Any) -> None:
        for view in tensors_in(views).values():
            for storage in _storage_keys(view):
                for cached in self._by_storage.get(storage, ()):
                    cached.watch(view)


class _Replay(_Selection):  # type: ignore[no-untyped-call]
    def _run(self, key: tuple[Any, int], args: Any, kwargs: dict[str, Any]) -> Any:
        op, cached = key[0], self._cache.get(key)
        if cached is None or not cached.is_good(op, may_be_mutated=self._may_be_mutated):
            return op(*args, **kwargs)
        if (signature := _signature(args, kwargs)) != cached.signature:
            raise CheckpointError(
                f"ebbtide: call {key[1]} of {op} got {cached.signature} in the forward pass, and "
                f"{signature} in the replay. A checkpointed function must run the same operators "
                "both times."
            )
        with unselected():
            results = cached.replay(may_be_mutated=self._may_be_mutated)
            if written := private.written_arguments(op, args, kwargs):
                return written[0].copy_(results)
        return results


def _may_draw(op: Any) -> bool:
    """Only torch's own operators say whether they do."""
    return op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags


def _can_be_skipped(op: Any, written: list[Any], results: Any) -> bool:
    """A view must be of the replay's own tensor, and a change must be one that a copy repeats."""
    if getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ()):
        return False
    if str(op).startswith(("aten.empty", "aten.new_empty")):  # There is nothing to save.
        return False
    return not written or (len(written) == 1 and written[0] is results)


def _signature(args: Any, kwargs: dict[str, Any]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    tensors = tensors_in((args, kwargs)).values()
    return [(tensor.dtype, () if tensor.is_nested else tuple(tensor.shape)) for tensor in tensors]


def _storage_keys(value: Any) -> set[int]:
    tensors = tensors_in(value).values()
    return {_storages.identity(part) for tensor in tensors for part in _storages.parts_of(tensor)}
