"""Deciding for each operator of a checkpointed region whether its replay runs it again."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from ebbtide import _adapter
from ebbtide._manual import composites, policy
from ebbtide._manual.cached import Cached
from ebbtide._manual.calls import Log, Matcher
from ebbtide._manual.nesting import tensors_in
from ebbtide._manual.policy import RECOMPUTING, CheckpointPolicy
from ebbtide._manual.pool import PinnedMemoryPool
from ebbtide._manual.region import Region, SwapOptions, check_flag
from ebbtide._manual.rng import RngAdvance
from ebbtide._session.session import Session
from ebbtide._torch import compiler, dispatch, operators, storages, torch_checkpoint

OperatorPolicy = Callable[..., object]
_Context = contextlib.AbstractContextManager[Any]

_aten = torch.ops.aten


class SelectiveCheckpointContext(torch.utils.checkpoint.SelectiveCheckpointContext):
    """A policy's first argument. It is asked once, after the operator has run in forward."""

    __module__ = "ebbtide"

    def __init__(self, *, is_recompute: bool = False, op_output: Any = None) -> None:
        self.is_recompute = is_recompute
        self.op_output = op_output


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
    swap_options = SwapOptions(group_swap, cpu_pool).checked()
    if compiler.is_tracing():
        return native_contexts(policy_fn)
    composites.hide_from(_Selection)
    log: Log = {}
    return (
        _Forward(log, allow_cache_entry_mutation, policy_fn, swap_options),
        _Replay(log, allow_cache_entry_mutation),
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
        if not isinstance(op, operators.Operator):
            raise ValueError(
                f"ebbtide: {op} in the policy's list is not one overload of an operator. Name it "
                "in full, as in torch.ops.aten.mm.default."
            )
    saved = frozenset(policy_fn_or_list)
    return lambda _, op, /, *args, **kwargs: op in saved


def without_selective_modes() -> _Context:
    """For operators that only one of the two passes runs, which would upset the matching."""
    return dispatch.without_modes((_Selection, *torch_checkpoint.SELECTIVE_MODES))


def selections() -> int:
    """How many selective checkpoints are watching this thread's operators."""
    return sum(
        isinstance(mode, (_Selection, *torch_checkpoint.SELECTIVE_MODES))
        for mode in dispatch.modes()
    )


class _Selection(dispatch.DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, log: Log, may_be_mutated: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log = log
        self._may_be_mutated = may_be_mutated

    def __enter__(self) -> Any:
        self._matcher = Matcher(self._log)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        del self._matcher
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autocast remembers its casts of weights, so one pass may have them and the other not.
        if operators.casts_weight(op, args) or op in torch.utils.checkpoint.SAC_IGNORED_OPS:
            return op(*args, **kwargs)
        return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Forward(_Selection):  # type: ignore[no-untyped-call]
    def __init__(
        self, log: Log, may_be_mutated: bool, policy_fn: OperatorPolicy, swap_options: SwapOptions
    ) -> None:
        super().__init__(log, may_be_mutated)
        self._policy_fn = policy_fn
        self._swap_options = swap_options
        self._by_storage: dict[int, list[Cached]] = {}
        self._unfilled: set[int] = set()  # The storages of buffers that torch has not written.

    def __enter__(self) -> Any:
        self._region = Region(self._swap_options)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._by_storage.clear()
        self._unfilled.clear()
        self._region.__exit__(*exception)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = None if operators.always_runs(op) else self._matcher.record(op, args, kwargs)
        written = operators.written_arguments(op, args, kwargs)
        self._prepare_writes(op, written, (args, kwargs))
        rng = None
        if call is not None and operators.uses_rng(op):
            with without_selective_modes():
                rng = RngAdvance(tensors_in((args, kwargs)).values())
        results = dispatch.call_operator(op, args, kwargs)
        with without_selective_modes():
            context = SelectiveCheckpointContext(op_output=results)
            answer = policy.for_operator(self._policy_fn(context, op, *args, **kwargs), op)
            if answer is CheckpointPolicy.PREFER_RECOMPUTE and torch_checkpoint.has_effects(op):
                answer = CheckpointPolicy.MUST_SAVE
            if op in operators.UNDECLARED_VIEWS:
                self._watch(results)
            elif operators.makes_buffer(op):
                self._unfilled |= _storage_keys(results)
            elif self._unfilled and call is not None and not operators.is_custom(op):
                # It has filled a buffer, or got the address of a freed one.
                self._unfilled -= _storage_keys(results)
            is_wanted = answer not in RECOMPUTING or (
                not written and self._has_room(answer, op, results)
            )
            if call and is_wanted and self._can_be_skipped(op, (args, kwargs), written, results):
                call.cached = self._keep(results, answer, rng, copied=bool(written))
        return results

    def _can_be_skipped(self, op: Any, arguments: Any, written: list[Any], results: Any) -> bool:
        """Only if it has no side effect, or writes just its result, which a copy can repeat."""
        if written:
            return len(written) == 1 and written[0] is results
        given = _storage_keys(arguments)
        if operators.is_custom(op) and given & self._unfilled:
            return False
        if operators.returns_nothing(op):
            return torch_checkpoint.has_effects(op)
        return not given & _storage_keys(results)

    def _keep(
        self, results: Any, answer: CheckpointPolicy, rng: RngAdvance | None, *, copied: bool
    ) -> Cached:
        if rng is not None:
            rng.finish()
        # One change in place is often followed by another, as within dropout.
        kept = results.clone() if copied else results
        binding = None if answer in RECOMPUTING else answer
        cached = Cached(kept, policy=binding, region=self._region, rng=rng)
        for storage in _storage_keys(kept):
            self._by_storage.setdefault(storage, []).append(cached)
        return cached

    def _has_room(self, answer: CheckpointPolicy, op: Any, results: Any) -> bool:
        if answer is CheckpointPolicy.MUST_RECOMPUTE or Session.get_active() is None:
            return False
        if not self._region.accepts_hints or not operators.is_costly(op):
            return False
        engine = _adapter.load()
        parts = storages.parts_of(next(iter(tensors_in(results).values())))
        return any(engine.grant(storages.tensor_address(part)) for part in parts)

    def _prepare_writes(self, op: Any, written: list[Any], arguments: Any) -> None:
        if not self._by_storage:
            return
        # These write to their arguments without saying so, and their replay will do so again.
        undeclared = not written and operators.may_write_undeclared(op)
        for storage in _storage_keys(arguments if undeclared else written):
            for cached in self._by_storage.pop(storage, ()):
                if undeclared or self._may_be_mutated:
                    with without_selective_modes():
                        cached.copy_before_write()
                else:
                    cached.note_write()

    def _watch(self, views: Any) -> None:
        for view in tensors_in(views).values():
            for storage in _storage_keys(view):
                for cached in self._by_storage.get(storage, ()):
                    cached.watch(view)


class _Replay(_Selection):  # type: ignore[no-untyped-call]
    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        cached = None if operators.always_runs(op) else self._matcher.find(op, args, kwargs)
        if cached is None or not cached.is_usable(op, may_be_mutated=self._may_be_mutated):
            return dispatch.call_operator(op, args, kwargs)
        with without_selective_modes():
            results = cached.replay(may_be_mutated=self._may_be_mutated)
            if not (written := operators.written_arguments(op, args, kwargs)):
                return results
            if written[0].shape != results.shape:  # An empty tensor that was passed as `out`.
                written[0].resize_as_(results, memory_format=torch.preserve_format)
            return dispatch.call_operator(_aten.copy_.default, (written[0], results), {})


def _storage_keys(value: Any) -> set[int]:
    tensors = tensors_in(value).values()
    return {storages.identity(part) for tensor in tensors for part in storages.parts_of(tensor)}
