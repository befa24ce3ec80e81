"""Running CMake on the sources, and explaining a failure."""

import os
import re
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from ebbtide._adapter.build_tree import BuildTree
from ebbtide._adapter.libstdcxx import link_flags
from ebbtide._adapter.target import Target
from ebbtide._adapter.toolchain import INSTALL_COMPILER, Toolchain
from ebbtide._base.errors import AdapterError
from ebbtide._base.sizes import format_size
from ebbtide._system.limits import find_limits

_BYTES_PER_JOB = 3 << 29
_OUT_OF_MEMORY = re.compile(
    r"out of memory|memory exhausted|cannot allocate memory|bad_alloc|killed signal|: killed"
    r"|failed to map segment",
    re.IGNORECASE,
)
_UNFIT_COMPILER = re.compile(
    r"is not able to compile a simple test|requires the language dialect"
    r"|unrecognized command.line option|fatal error: '?(span|concepts|bit|compare)\b"
)


def compile_adapter(
    target: Target, tools: Toolchain, tree: BuildTree, *, report: Callable[[int, int], None]
) -> Path:
    """Build in ``tree`` and return the library. Whatever the tree already holds is reused.

    ``report`` gets the number of finished steps, and of all.

    The children inherit the tree's locks, so that it stays locked for as long as they run, even if
    this process is killed.
    """
    library = tree.folder / "_engine.so"
    # A linker that was killed may have left half a file.
    library.unlink(missing_ok=True)
    configure = [
        *(tools.cmake, "-S", str(target.source_dir), "-B", str(tree.folder), "-G", "Ninja"),
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SKIP_RPATH=ON",
        f"-DCMAKE_MAKE_PROGRAM={tools.ninja}",
        f"-DEBBTIDE_TORCH_DIR={target.torch_dir}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_CXX_STANDARD_LIBRARIES={link_flags(tools.compiler, target.libstdcxx)}",
    ]
    jobs = str(count_jobs())
    build = [tools.cmake, "--build", str(tree.folder), "--target", "_engine", "-j", jobs]
    environment = {**os.environ, "CXX": tools.compiler, "NINJA_STATUS": "[%f/%t] ", "LC_ALL": "C"}

    with tree.log.open("w", buffering=1, encoding="utf-8") as record:
        for command in (configure, build):
            print("$", *command, file=record)
            with subprocess.Popen(
                command,
                env=environment,
                pass_fds=tree.locks,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as process:
                for line in process.stdout or ():
                    record.write(line)
                    if step := re.match(r"\[(\d+)/(\d+)\] (Building|Linking)", line):
                        report(int(step[1]), int(step[2]))
            if process.returncode != 0:
                raise AdapterError(_explain(tree.log, target))
    return library


def count_jobs() -> int:
    # An rlimit binds each compiler on its own, so it says nothing about how many may run.
    free = min(limit.free for limit in find_limits() if limit.shared)
    return max(min(len(os.sched_getaffinity(0)), free // _BYTES_PER_JOB), 1)


def _explain(log: Path, target: Target) -> str:
    output = log.read_text(encoding="utf-8")
    if _OUT_OF_MEMORY.search(output):
        advice = (
            f"The compiler ran out of memory{_describe_rlimit()}; it needs about "
            f"{format_size(_BYTES_PER_JOB)}. Run `ebbtide build` once, outside the memory limit."
        )
    elif "No space left on device" in output:
        advice = "The disk is full. Free some space, or set EBBTIDE_CACHE_DIR and TMPDIR."
    elif target.libstdcxx and re.search(r"(cannot|unable to) find (library )?-lstdc", output):
        advice = (
            f"{target.libstdcxx} is older than the compiler's, so a static libstdc++ is needed too "
            "(Fedora and RHEL: `dnf install libstdc++-static`). Or update that library "
            "(conda: `conda update libstdcxx-ng`)."
        )
    elif _UNFIT_COMPILER.search(output):
        advice = f"The compiler is too old or incomplete. {INSTALL_COMPILER}"
    else:
        first = re.search(r"^.*(\berror\b|CMake Error).*$", output, re.MULTILINE)
        advice = f"The first error was:\n  {first[0].strip()[:400]}\n" if first else ""
        advice += "Check that CXX is g++ 11 or newer and that ebbtide is up to date."
    return (
        f"the adapter failed to build for torch {target.torch_version}. {advice}\n"
        f"The full log is {log}"
    )


def _describe_rlimit() -> str:
    for kind, name in ((resource.RLIMIT_DATA, "ulimit -d"), (resource.RLIMIT_AS, "ulimit -v")):
        soft, _ = resource.getrlimit(kind)
        if soft != resource.RLIM_INFINITY:
            return f" under a `{name}` of {format_size(soft)}"
    return ""
