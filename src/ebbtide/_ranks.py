"""This process's place among the ranks of a job, from its launcher's variables."""

import os
import re

# Innermost first: srun may start mpirun's daemons, and either may start torchrun.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",  # torchrun
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "PALS_LOCAL_SIZE",  # HPE Cray's mpiexec
)
_RANKS = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "PMI_RANK",
    "SLURM_PROCID",
)


def rank() -> int:
    return _first_number(*_RANKS) or 0


def local_ranks() -> int:
    """How many ranks share this machine's RAM."""
    return _first_number(*_LOCAL_SIZES) or _slurm_tasks_here() or 1


def torchrun_local_rank() -> int | None:
    return _first_number("LOCAL_RANK")


def torchrun_local_ranks() -> int:
    """How many ranks share the cores and devices that this one sees.

    SLURM and MPI can bind each rank to its own, so their counts say nothing of that.
    """
    return _first_number("LOCAL_WORLD_SIZE") or 1


def _slurm_tasks_here() -> int | None:
    """Those of srun's step. A batch script has only the job's count, and runs alone."""
    tasks: list[int] = []
    # "2(x3),1" means two tasks on each of three nodes, and one on the fourth.
    for part in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        if (match := re.fullmatch(r"(\d+)(?:\(x(\d{1,6})\))?", part.strip())) is None:
            return None
        tasks += [int(match[1])] * int(match[2] or 1)
    node = _first_number("SLURM_NODEID")
    return tasks[node] if node is not None and node < len(tasks) else max(tasks, default=None)


def _first_number(*names: str) -> int | None:
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
