"""The private parts of ``torch.nn.Module``."""

import sys
from collections.abc import Callable
from typing import Any, Self

import torch

from ebbtide._torch.storages import live_instances

_CONTENTS = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class ModuleAlias(torch.nn.Module):
    """Shares another module's contents, so a walk over a model finds the same names with either."""

    _original: Any

    def __init__(self, original: torch.nn.Module) -> None:
        super().__init__()
        vars(self).update({name: vars(original)[name] for name in _CONTENTS}, _original=original)
        # So that `fully_shard` on a parent skips the parameters that are sharded already.
        states = sys.modules.get("torch.distributed._composable_state")
        if states is not None and (state := states._get_module_state(original)) is not None:
            states._insert_module_state(self, state)

    # A module may override each of these, to do more than visit its parameters.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._original._apply(*args, **kwargs)
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self._original.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        return self


def live_modules() -> list[torch.nn.Module]:
    """Every module in the process whose constructor has run."""
    return [each for each in live_instances(torch.nn.Module) if "_modules" in vars(each)]


def children_by_name(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Unlike ``named_children``, it lists a child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def chosen_by_policy(model: torch.nn.Module, policy: Any) -> dict[torch.nn.Module, dict[str, Any]]:
    """The submodules that one of FSDP's wrapping policies picks, with their wrappers' options."""
    if hasattr(policy, "_run_policy"):
        return dict(policy._run_policy(model, ignored_modules=set(), root_kwargs={}))
    chosen: dict[torch.nn.Module, dict[str, Any]] = {}

    def visit(module: torch.nn.Module) -> int:
        """Return how many of its parameters' elements are in chosen modules."""
        size = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(map(visit, module.children()))
        if module is model or not policy(
            module=module, recurse=False, nonwrapped_numel=size - taken
        ):
            return taken
        chosen[module] = {}
        return size

    visit(model)
    return chosen
