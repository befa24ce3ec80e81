"""Running CMake and Ninja on the simulator, for the installed torch.

It does not import torch, since the stand-in for CUDA must be loaded first.
"""

import fcntl
import importlib.util
import os
import subprocess
import zlib
from pathlib import Path

import ninja

SOURCES = Path(__file__).resolve().parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
NINJA = Path(ninja.BIN_DIR, "ninja")


def build(target):
    """Brings a target of CMakeLists.txt up to date. Returns the folder of the libraries."""
    # A configured tree is tied to all of these.
    key = zlib.crc32(repr([SOURCES, TORCH, NINJA, os.environ.get("CXX")]).encode())
    tree = SOURCES.parents[1] / "build" / "simulator" / f"{key:08x}"
    tree.mkdir(parents=True, exist_ok=True)
    with (tree / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two Ninjas in one tree would spoil each other's files.
        if not (tree / "build.ninja").exists():
            from cmake import CMAKE_BIN_DIR

            options = [f"-DCMAKE_MAKE_PROGRAM={NINJA}", f"-DEBBTIDE_TORCH_DIR={TORCH}"]
            _run(Path(CMAKE_BIN_DIR, "cmake"), "-G", "Ninja", "-S", SOURCES, "-B", tree, *options)
        _run(NINJA, "-C", tree, target)
    return tree / "lib"


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"the simulator failed to build:\n{result.stdout}{result.stderr}")
