"""Compiling the simulator against the running torch, once for each content."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[1] / "build" / "simulator"
TORCH = Path(torch.__file__).parent
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
LAYERS = ["torch", "core"]


def build_library():
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    library = CACHE / f"sim-{_fingerprint(compiler)}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                objects = list(pool.map(lambda layer: _compile(compiler, layer), LAYERS))
            linked = CACHE / "linked"
            libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            _run([*compiler, "-shared", *objects, *libraries, "-o", linked])
            linked.rename(library)
    return library


def _fingerprint(compiler):
    digest = hashlib.sha256(
        repr([torch.__version__, torch.version.git_version, compiler, FLAGS]).encode()
    )
    for layer in LAYERS:
        for path in sorted((SOURCES / layer).iterdir()):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(compiler, layer):
    """A layer is one translation unit, since most of the time goes on torch's headers."""
    unit = CACHE / f"{layer}.cpp"
    files = sorted((SOURCES / layer).glob("*.cpp"))
    unit.write_text("".join(f'#include "simulator/{layer}/{file.name}"\n' for file in files))
    includes = [f"-I{SOURCES.parent}", "-isystem", TORCH / "include"]
    _run([*compiler, *FLAGS, *includes, "-c", unit, "-o", unit.with_suffix(".o")])
    return unit.with_suffix(".o")


def _run(command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"the simulator failed to build:\n{result.stderr}")
