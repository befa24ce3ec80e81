"""Learning when a process becomes a rank."""

from collections.abc import Callable
from typing import Any

import torch

from ebbtide._torch import patch


def watch(before: Callable[[], None], after: Callable[[int], None]) -> None:
    """Call these around ``init_process_group``, the second with the rank."""

    def initialize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before()
        result = original(*args, **kwargs)
        after(torch.distributed.get_rank())
        return result

    if torch.distributed.is_available():
        patch.wrap(torch.distributed, "init_process_group", initialize)


def size() -> int:
    """The number of ranks in this process's job."""
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if in_group else 1
