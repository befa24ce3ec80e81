"""The runner, on the workloads that are for the CPU."""

from benchmarks.command import main

main(on_device=False)
