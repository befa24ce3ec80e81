"""Train a PyTorch model in a fraction of its memory, unchanged and bit-identical."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ebbtide._base.budget_error import BudgetError
    from ebbtide._base.errors import PlanError, SpillError
    from ebbtide._launch.enabling import disable, enable
    from ebbtide._manual.applying import apply_activation_checkpointing, checkpoint_sequential
    from ebbtide._manual.checkpointing import checkpoint
    from ebbtide._manual.errors import CheckpointError
    from ebbtide._manual.manager import SwapManager
    from ebbtide._manual.passes import is_recomputing
    from ebbtide._manual.policy import CheckpointPolicy
    from ebbtide._manual.pool import PinnedMemoryPool
    from ebbtide._manual.selective import (
        SelectiveCheckpointContext,
        create_selective_checkpoint_contexts,
    )
    from ebbtide._manual.swapping import async_save_on_cpu, swap, swap_tensor_wrapper
    from ebbtide._manual.wrappers import (
        checkpoint_exclude_wrapper,
        checkpoint_wrapper,
        swap_wrapper,
    )
    from ebbtide._session.hints import keep, skip_offload
    from ebbtide._session.offload import OffloadConfig, OffloadSession
    from ebbtide._session.session import Session
    from ebbtide._session.stats import Counters, Stats
    from ebbtide._session.swapped import empty_with_swapped_memory

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CheckpointPolicy",
    "Counters",
    "OffloadConfig",
    "OffloadSession",
    "PinnedMemoryPool",
    "PlanError",
    "SelectiveCheckpointContext",
    "Session",
    "SpillError",
    "Stats",
    "SwapManager",
    "apply_activation_checkpointing",
    "async_save_on_cpu",
    "checkpoint",
    "checkpoint_exclude_wrapper",
    "checkpoint_sequential",
    "checkpoint_wrapper",
    "create_selective_checkpoint_contexts",
    "disable",
    "empty_with_swapped_memory",
    "enable",
    "is_recomputing",
    "keep",
    "skip_offload",
    "swap",
    "swap_tensor_wrapper",
    "swap_wrapper",
]

# Imported on first use, so that `ebbtide run` leaves importing torch to the script, which may
# first set variables such as OMP_NUM_THREADS.
_HOMES = {
    "BudgetError": "_base.budget_error",
    "CheckpointError": "_manual.errors",
    "CheckpointPolicy": "_manual.policy",
    "Counters": "_session.stats",
    "OffloadConfig": "_session.offload",
    "OffloadSession": "_session.offload",
    "PinnedMemoryPool": "_manual.pool",
    "PlanError": "_base.errors",
    "SelectiveCheckpointContext": "_manual.selective",
    "Session": "_session.session",
    "SpillError": "_base.errors",
    "Stats": "_session.stats",
    "SwapManager": "_manual.manager",
    "apply_activation_checkpointing": "_manual.applying",
    "async_save_on_cpu": "_manual.swapping",
    "checkpoint": "_manual.checkpointing",
    "checkpoint_exclude_wrapper": "_manual.wrappers",
    "checkpoint_sequential": "_manual.applying",
    "checkpoint_wrapper": "_manual.wrappers",
    "create_selective_checkpoint_contexts": "_manual.selective",
    "disable": "_launch.enabling",
    "empty_with_swapped_memory": "_session.swapped",
    "enable": "_launch.enabling",
    "is_recomputing": "_manual.passes",
    "keep": "_session.hints",
    "skip_offload": "_session.hints",
    "swap": "_manual.swapping",
    "swap_tensor_wrapper": "_manual.swapping",
    "swap_wrapper": "_manual.wrappers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "planning":
            return importlib.import_module("ebbtide.planning")
        if name not in _HOMES:
            raise AttributeError(f"module 'ebbtide' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"ebbtide.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
