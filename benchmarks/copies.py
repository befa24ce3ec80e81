"""Count what `group_swap` saves on the emulated device, which needs a process of its own."""

from benchmarks.job import Command, JobError, started
from benchmarks.progress import Progress
from benchmarks.results import CopyCounts, Failure

GROUP_SWAP = "group-swap"
MIN_REDUCTION = 10


def count_copies(progress: Progress) -> CopyCounts | Failure:
    command = Command(label="emulated device", arguments=("-m", "benchmarks.copies_worker"))
    progress.begin(GROUP_SWAP, [command.label])
    try:
        with started(command) as (job,):
            return CopyCounts(**job.take_turn().report)
    except JobError as error:
        return Failure(workload="small llama", case=GROUP_SWAP, error=str(error))
