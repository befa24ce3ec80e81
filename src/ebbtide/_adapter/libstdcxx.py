"""Linking for a C++ library that is older than the compiler's, as Anaconda's often is.

A process has one libstdc++, which torch has loaded before us. The adapter links to that one, and
takes only what it lacks from the compiler's static library. A whole copy of its own would not do,
since streams and exceptions pass between the adapter and torch.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

from ebbtide._adapter.target import LIBSTDCXX


def link_flags(compiler: str, library: Path | None) -> str:
    """What to add to the end of the link command, so that the result loads beside ``library``."""
    if library is None or _version(library) >= _version(_library_of(compiler)):
        return ""
    return shlex.join([str(library), "-static-libstdc++", "-Wl,--exclude-libs,libstdc++.a"])


def _library_of(compiler: str) -> Path:
    command = [compiler] if shutil.which(compiler) else shlex.split(compiler)
    answer = subprocess.run(
        [*command, f"-print-file-name={LIBSTDCXX}"], capture_output=True, text=True
    )
    return Path(answer.stdout.strip())


def _version(library: Path) -> int:
    """The last number of its newest symbol version, which each release of GCC raises."""
    contents = library.read_bytes() if library.is_file() else b""
    return max(map(int, re.findall(rb"\0GLIBCXX_3\.4\.(\d+)(?=\0)", contents)), default=0)
