"""Compiling the simulator against the installed torch, once for each content.

It does not import torch, since the stand-in for CUDA must be loaded first.
"""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = shlex.split(os.environ.get("CXX") or "g++")
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-Wall", "-Wextra", f"-I{SOURCES.parent}"]
# NVIDIA's wheels leave out the compiler's part of the runtime's headers, which Triton ships.
HEADERS = [
    TORCH / "include",
    *sorted(TORCH.parent.glob("nvidia/*/include")),
    TORCH.parent / "triton/backends/nvidia/include",
]
# A layer is one translation unit, since most of the time goes on torch's headers. Each is listed
# with the layers whose headers it includes.
LAYERS = {
    "core": [],
    "cuda": ["core"],
    "kernels": ["core"],
    "cuda_kernels": ["core", "cuda", "kernels"],
    "private_use": ["core", "kernels"],
}
TORCH_LIBRARIES = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]


def build_cuda():
    """Returns a folder with the stand-ins for CUDA's libraries, and torch's plug-in."""

    def link(folder, core, cuda, kernels, cuda_kernels):
        driver = folder / "libcuda.so.1"
        _link(driver, core, cuda)
        _link(folder / "libnvidia-ml.so.1", "-Wl,--no-as-needed", driver)
        # The folder goes on PYTHONPATH, so no name in it may be a module's.
        library = folder / "cuda-kernels.so"
        _link(library, kernels, cuda_kernels, driver, *TORCH_LIBRARIES, "-lc10_cuda")
        (plugin := folder / "emulated_cuda-1.dist-info").mkdir(exist_ok=True)
        (plugin / "METADATA").write_text("Name: emulated_cuda\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text("[torch.backends]\nemulated = simulator:cuda\n")

    return _build(["core", "cuda", "kernels", "cuda_kernels"], link)


def build_private_use():
    def link(folder, *objects):
        _link(folder / "private_use.so", *objects, *TORCH_LIBRARIES)

    return _build(["core", "kernels", "private_use"], link) / "private_use.so"


def _build(layers, link):
    cache = SOURCES.parents[1] / "build" / "simulator"
    folder = cache / f"linked-{layers[-1]}-{_fingerprint(*layers)}"
    if (folder / "done").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                link(folder, *pool.map(functools.partial(_compile, cache), layers))
            (folder / "done").touch()
    return folder


def _fingerprint(*layers):
    digest = hashlib.sha256(repr([importlib.metadata.version("torch"), COMPILER, FLAGS]).encode())
    headers = {used for layer in layers for used in LAYERS[layer]}
    paths = {path for layer in headers for path in (SOURCES / layer).glob("*.h")}
    paths.update(path for layer in layers for path in (SOURCES / layer).iterdir())
    for path in sorted(paths):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(cache, layer):
    compiled = cache / f"{layer}-{_fingerprint(layer)}.o"
    if not compiled.exists():
        unit, draft = cache / f"{layer}.cpp", cache / f"{layer}.o"
        files = sorted((SOURCES / layer).glob("*.cpp"))
        unit.write_text("".join(f'#include "simulator/{layer}/{file.name}"\n' for file in files))
        _run(*FLAGS, *(f"-isystem{folder}" for folder in HEADERS), "-c", unit, "-o", draft)
        draft.rename(compiled)
    return compiled


def _link(library, *inputs):
    _run("-shared", f"-Wl,-soname,{library.name}", *inputs, "-o", library)


def _run(*arguments):
    result = subprocess.run([*COMPILER, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"the simulator failed to build:\n{result.stderr}")
