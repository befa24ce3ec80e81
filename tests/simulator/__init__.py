"""A simulated machine with accelerators, harsher than a real one. See docs/emulator.md.

It has two fronts. The emulated CUDA runs under torch's own CUDA back end:

- `python -m simulator [--devices N] [--profile P] [--hollow] [--host-time] COMMAND...` runs a
  command on it, and `environment(...)` gives the variables that do the same for a subprocess.
- `start_cuda(...)` puts this process on it, before torch is imported.
- `cuda()` returns the controls, in a process for which `is_emulated()`.

A process that ends with unread races prints them, and fails.

`install_private_use()` registers a thin back end named "sim", as other vendors' are. It becomes the
process's accelerator for good, so call it only in a process of its own, before the first backward
pass and before anything that hooks torch's operators.
"""

from simulator._controls import SCHEDULES, Counters
from simulator._cuda import cuda, environment, is_emulated, start_cuda
from simulator._private_use import install_private_use
from simulator._profiles import PROFILES

__all__ = [
    "PROFILES",
    "SCHEDULES",
    "Counters",
    "cuda",
    "environment",
    "install_private_use",
    "is_emulated",
    "start_cuda",
]
