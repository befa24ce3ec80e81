"""This process's place among the ranks of a job, from its launcher's variables."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ebbtide._base.rank import first_number
from ebbtide._system.procfs import ROOT, read_counters

# Innermost first: srun may start mpirun's daemons, and either may start torchrun.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",  # torchrun
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "PALS_LOCAL_SIZE",  # HPE Cray's mpiexec
)
# Which GPUs or NPUs a process sees, as each vendor spells it.
_VISIBLE_DEVICES = re.compile(r"\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK")

_known_local_ranks = contextvars.ContextVar("known_local_ranks", default=1)


def local_ranks() -> int:
    """How many ranks share this machine's RAM."""
    # A library may start several ranks from each of a launcher's.
    launched = first_number(*_LOCAL_SIZES) or _slurm_tasks_here() or 1
    return max(launched, _ranks_on_loopback(), _known_local_ranks.get())


@contextlib.contextmanager
def known_local_ranks(count: int) -> Iterator[None]:
    """For a library that knows how many ranks it has started here, and sets no variable."""
    token = _known_local_ranks.set(count)
    try:
        yield
    finally:
        _known_local_ranks.reset(token)


def note_local_ranks(count: int) -> None:
    """Likewise, for the rest of this thread."""
    _known_local_ranks.set(count)


def torchrun_local_rank() -> int | None:
    return first_number("LOCAL_RANK")


def torchrun_local_ranks() -> int:
    """How many ranks share the cores and devices that this one sees.

    SLURM and MPI can bind each rank to its own, so their counts say nothing of that.
    """
    return first_number("LOCAL_WORLD_SIZE") or 1


def launchers_devices(*, root: Path = ROOT) -> list[str] | None:
    """Those that the launcher saw, if this rank has chosen its own. Empty means all there are.

    A wrapper or the script itself may do that, as in ``CUDA_VISIBLE_DEVICES=$LOCAL_RANK``.
    """
    if (launcher := _launchers_environment(root)) is None:
        return None
    for name, value in os.environ.items():
        if _VISIBLE_DEVICES.fullmatch(name) and value and value != launcher.get(name):
            return [device for device in launcher.get(name, "").split(",") if device.strip()]
    return None


def _launchers_environment(root: Path) -> dict[str, str] | None:
    """That of the nearest process, from this one up, that did not start as a rank."""
    process = root / "proc/self"
    while True:
        try:
            entries = os.fsdecode((process / "environ").read_bytes()).split("\0")
        except OSError:
            return None
        environment = dict(entry.partition("=")[::2] for entry in entries)
        if "LOCAL_RANK" not in environment:
            return environment
        process = root / f"proc/{read_counters(process / 'status').get('PPid', 0)}"


def _ranks_on_loopback() -> int:
    """Ranks that meet at a loopback address are all here. Lightning's launcher says no more."""
    default = "localhost" if "LOCAL_RANK" in os.environ else ""
    address = os.environ.get("MASTER_ADDR", default).strip().lower()
    on_loopback = re.fullmatch(r"localhost|127(\.\d+){3}|\[?::1\]?", address)
    return (first_number("WORLD_SIZE") or 1) if on_loopback else 1


def _slurm_tasks_here() -> int | None:
    """Those of srun's step. A batch script has only the job's count, and runs alone."""
    tasks: list[int] = []
    # "2(x3),1" means two tasks on each of three nodes, and one on the fourth.
    for part in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        if (match := re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", part.strip())) is None:
            return None
        tasks += [int(match[1])] * int(match[2] or 1)
    node = first_number("SLURM_NODEID")
    return tasks[node] if node is not None and node < len(tasks) else max(tasks, default=None)
