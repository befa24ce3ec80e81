"""A worker's other ranks. They are its children, so they stop and go on when it does."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist

_RANK, _STORE = "BENCHMARK_RANK", "BENCHMARK_STORE"


def own() -> int:
    return int(os.environ.get(_RANK, 0))


@contextlib.contextmanager
def joined(count: int) -> Iterator[None]:
    """The first rank starts the others, with its own command line."""
    if count == 1:
        yield
        return
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["LOCAL_WORLD_SIZE"] = str(count)  # As torchrun does.
    with contextlib.ExitStack() as stack:
        if own() == 0:
            os.environ[_STORE] = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            for rank in range(1, count):
                other = subprocess.Popen(sys.orig_argv, env={**os.environ, _RANK: str(rank)})
                stack.callback(other.kill)
        dist.init_process_group(
            "gloo", f"file://{os.environ[_STORE]}", rank=own(), world_size=count
        )
        yield
        dist.destroy_process_group()


def most(value: int) -> int:
    """Over all ranks, for which this waits."""
    if not dist.is_initialized():
        return value
    dist.all_reduce(largest := torch.tensor(value), dist.ReduceOp.MAX)
    return int(largest)
