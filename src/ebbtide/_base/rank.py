"""This process's rank, for messages and the names of files."""

import os

# Innermost first: srun may start mpirun's daemons, and either may start torchrun.
_RANKS = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "PMI_RANK",
    "SLURM_PROCID",
)

_in_process_group: dict[int, int] = {}  # By process, since a forked child is not that rank.


def rank() -> int | None:
    """None if the process is not one of a job's ranks."""
    if (known := _in_process_group.get(os.getpid())) is not None:
        return known
    if (launched := first_number(*_RANKS)) is not None and launched > 0:
        return launched
    # Lightning's launcher sets only the local one.
    return first_number("LOCAL_RANK", *_RANKS)


def note_rank(number: int) -> None:
    """For a rank whose launcher sets no variable, such as ``mp.spawn``."""
    _in_process_group[os.getpid()] = number


def first_number(*names: str) -> int | None:
    """The first of these environment variables that holds one."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
