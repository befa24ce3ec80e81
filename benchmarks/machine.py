"""What the kernel says about this process and this machine."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path


def process_memory(field: str) -> int:
    """A field of /proc/self/status, such as VmHWM, in bytes."""
    match = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.M)
    if match is None:
        raise LookupError(f"this kernel does not report {field}")
    return int(match[1]) * 1024


def describe() -> str:
    cpu = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    parts = [
        cpu[1] if cpu else platform.machine(),
        f"{len(os.sched_getaffinity(0))} cores",
        f"{memory / 2**30:.0f} GiB",
        f"Linux {platform.release()}",
        *(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers")),
    ]
    return ", ".join(parts)
