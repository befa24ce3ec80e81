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


def describe_machine() -> dict[str, str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpu": _find(r"^model name\s*: (.+)", "/proc/cpuinfo") or platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory / 2**30:.0f} GiB",
        "huge pages": _find(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled") or "none",
        "kernel": platform.release(),
        "libc": " ".join(platform.libc_ver()),
        "python": platform.python_version(),
        **{name: package_version(name) for name in ("torch", "transformers", "ebbtide")},
    }


def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _find(pattern: str, path: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text(), re.M)
    except OSError:
        return None
    return match[1] if match else None
