"""What an operator's name and schema tell about skipping it in a replay."""

import functools
from typing import Any

import torch

_aten = torch.ops.aten

Operator = torch._ops.OpOverload | torch._ops.HigherOrderOperator

# Their results share bytes with their arguments, and no version counter.
UNDECLARED_VIEWS = {
    _aten._unsafe_view.default,
    _aten.unsafe_split.Tensor,
    _aten.unsafe_split_with_sizes.default,
}
_UNINITIALISED = ("aten.empty", "aten.new_empty")
_CONSTANT = tuple(
    f"aten.{form.format(fill)}."
    for fill in ("zeros", "ones", "full")
    for form in ("{}", "{}_like", "new_{}")
)
_COSTLY = ("aten.mm.", "aten.addmm.", "aten.bmm.", "aten.convolution.", "aten._scaled_dot_product")

_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace or op.namespace in ("_dtensor", "symm_mem")


@_remembered
def is_uninitialised(op: Any) -> bool:
    return str(op).startswith(_UNINITIALISED)


@_remembered
def makes_buffer(op: Any) -> bool:
    """Its result is there to be filled, perhaps by a kernel that torch never sees."""
    return str(op).startswith(_UNINITIALISED + _CONSTANT)


@_remembered
def always_runs(op: Any) -> bool:
    """A view must be of the replay's own tensor, and the other ranks wait for a collective."""
    is_view = getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ())
    return is_view or op in UNDECLARED_VIEWS or makes_buffer(op) or is_collective(op)


@_remembered
def may_write_undeclared(op: Any) -> bool:
    """Collectives do, and a custom operator with no result most likely does."""
    return op.namespace == "c10d" or (is_custom(op) and returns_nothing(op))


@_remembered
def is_costly(op: Any) -> bool:
    """Whether to keep its result if the budget has room, even under PREFER_RECOMPUTE."""
    return str(op).startswith(_COSTLY)


def is_custom(op: Any) -> bool:
    """Only torch's own operators can be trusted to declare all that they do."""
    return bool(op.namespace != "aten")


@_remembered
def uses_rng(op: Any) -> bool:
    return is_custom(op) or torch.Tag.nondeterministic_seeded in op.tags


def returns_nothing(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and not op._schema.returns


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The values that the operator declares that it changes."""
    if not isinstance(op, torch._ops.OpOverload) or not op._schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def casts_weight(op: Any, args: Any) -> bool:
    return bool(op is _aten._to_copy.default and args[0].is_leaf and args[0].requires_grad)
