"""The runner, on the workloads that are for an accelerator."""

from benchmarks.command import main

main(on_device=True)
