"""Finding the programs and headers that a build needs."""

import importlib
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from ebbtide._base.errors import AdapterError

INSTALL_COMPILER = (
    "Install g++ 11 or newer (Debian and Ubuntu: `apt install g++`; Fedora and RHEL: "
    "`dnf install gcc-c++`; conda: `conda install cxx-compiler`), or set CXX to a C++20 compiler."
)


class Toolchain(NamedTuple):
    compiler: str  # As CXX spells it: a program, perhaps with arguments.
    cmake: str
    ninja: str


def find_toolchain() -> Toolchain:
    toolchain = Toolchain(
        compiler=_find_compiler(),
        cmake=_find_tool("cmake", "CMAKE_BIN_DIR"),
        ninja=_find_tool("ninja", "BIN_DIR"),
    )
    _check_python_headers()
    return toolchain


def _find_compiler() -> str:
    if chosen := os.environ.get("CXX", "").strip():
        if shutil.which(chosen) or shutil.which(shlex.split(chosen)[0]):
            return chosen
        raise AdapterError(f"the C++ compiler CXX={chosen} was not found. {INSTALL_COMPILER}")
    for name in ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return path
    raise AdapterError(
        f"a C++ compiler is needed to build the adapter, and none was found. {INSTALL_COMPILER}"
    )


def _find_tool(name: str, folder_attribute: str) -> str:
    """Prefer the copy that pip installed with us: its environment may not be on PATH.

    A checkout that is run in place, as by ``scripts/gpu-check``, has only the system's.
    """
    try:
        folder = getattr(importlib.import_module(name), folder_attribute, None)
    except ImportError:
        folder = None
    if path := (folder and shutil.which(name, path=folder)) or shutil.which(name):
        return path
    raise AdapterError(
        f"{name} is needed to build the adapter. Install it with `pip install {name}`."
    )


def _check_python_headers() -> None:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").is_file():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise AdapterError(
            f"Python's headers are needed to build the adapter, and {folder} has no Python.h. "
            f"Install them (Debian and Ubuntu: `apt install python{version}-dev`; "
            f"Fedora and RHEL: `dnf install python{version}-devel`)."
        )
