"""What ``ebbtide run`` says if no process had a budget."""

import resource

from ebbtide._base.sizes import format_size
from ebbtide._base.stderr import say
from ebbtide._launch.job import Job
from ebbtide._launch.ledger import Ledger
from ebbtide._system.procfs import ROOT, read_counters

NOTHING_MANAGED = 3  # The exit code.

CHILDREN_NEED = (
    "A child gets the budget if it is a Python that has ebbtide installed, keeps PYTHONPATH and "
    "the rest of its environment, and runs without -E, -I and -S. --no-children turns that off."
)

# A child's peak starts from its parent's memory.
_MARGIN = 32 << 20


def _largest_child() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10


def note_start(job: Job) -> None:
    """The children so far were compilers."""
    Ledger(job.ledger).add("start", str(_largest_child()))


def managed_children(job: Job) -> bool:
    return any(entry.pid != job.root for entry in Ledger(job.ledger).entries("managed"))


def unmanaged_child(job: Job) -> str | None:
    """A message, if the bootstrap reached no child, and one took more memory than this process."""
    earlier = [int(entry.text) for entry in Ledger(job.ledger).entries("start")]
    own = read_counters(ROOT / "proc/self/status").get("VmHWM", 0)
    reached = any(entry.pid != job.root for entry in Ledger(job.ledger).entries("waits"))
    if (
        reached
        or managed_children(job)
        or (peak := _largest_child()) <= max([own + _MARGIN, *earlier])
    ):
        return None
    return f"a child process took {format_size(peak)}, and had no budget. {CHILDREN_NEED}"


def report_no_torch(job: Job) -> None:
    if child := unmanaged_child(job):
        say(f"no memory was managed: {child}")
    elif not managed_children(job):
        say("the program did not import torch in this process, so no memory was managed")
