"""``ebbtide doctor``: show what ebbtide finds on this machine, and what would stop it."""

import argparse
import os
import platform
import sys
from collections.abc import Iterator

import ebbtide
from ebbtide import _adapter
from ebbtide._adapter import cache
from ebbtide._adapter.toolchain import find_toolchain
from ebbtide._base.sizes import format_size
from ebbtide._base.stderr import unprefixed
from ebbtide._system.limits import find_limits, resolve_budget
from ebbtide._system.spill_dir import (
    NoFolder,
    find_spill_dir,
    free_bytes,
    network_backing,
    network_warning,
)

_PROBE_BYTES = 256 << 20

_Rows = Iterator[tuple[str, str]]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ebbtide doctor",
        description="Show torch, the adapter, memory limits and disk speed. "
        "The exit code is 1 if something would stop a run.",
    )
    parser.add_argument("--spill-dir", metavar="DIR", help="the folder to check and measure")
    options = parser.parse_args(arguments)

    healthy = [
        _show("Software", _software()),
        _show("Adapter", _adapter_and_kernel()),
        _show("Memory", _memory()),
        _show("Disk", _disk(options.spill_dir)),
    ]
    print("Ready." if all(healthy) else "Not ready: see each problem above.")
    return 0 if all(healthy) else 1


def _show(title: str, rows: _Rows) -> bool:
    """Print one section. A problem ends its section only, so that one run shows them all."""
    print(title, flush=True)
    try:
        for name, value in rows:
            print(f"  {name:<18} {value}", flush=True)
    except (RuntimeError, OSError, ImportError) as error:
        print(f"  {'problem':<18} {unprefixed(error)}", flush=True)
        return False
    return True


def _software() -> _Rows:
    yield "ebbtide", ebbtide.__version__
    yield "Python", f"{platform.python_version()} ({sys.executable})"
    yield "system", f"{platform.system()} {platform.release()} {platform.machine()}"
    target = _adapter.find_target()
    yield "torch", f"{target.torch_version} ({target.torch_dir})"


def _adapter_and_kernel() -> _Rows:
    yield "cache", f"{cache.describe()}; `ebbtide cache clear` empties it"
    path = _adapter.ensure_built(_adapter.find_target())
    engine = _adapter.load()
    yield "library", str(path)
    try:
        yield "compiler", find_toolchain().compiler
    except _adapter.AdapterError as error:
        yield "compiler", f"not needed until torch changes; then {unprefixed(error)}"
    for feature, present in engine.kernel_features().items():
        yield feature, "yes" if present else "no"


def _memory() -> _Rows:
    for limit in find_limits():
        yield "limit", f"{format_size(limit.total)}, {format_size(limit.free)} free ({limit.name})"
    yield "automatic budget", format_size(resolve_budget("auto"))


def _disk(spill_dir: str | None) -> _Rows:
    folder = find_spill_dir(spill_dir)
    if isinstance(folder, NoFolder):
        from ebbtide._session.devices import may_have_accelerator

        if not may_have_accelerator():
            folder.fail()
        yield "spill folder", f"none, so the accelerator has only the host: ebbtide {folder.reason}"
        return
    free = free_bytes(folder)
    yield "spill folder", str(folder)
    if kind := network_backing(folder):
        yield "warning", network_warning(folder, kind)
    yield "free space", "unknown" if free is None else format_size(free)
    if "ebbtide._engine" not in sys.modules:
        yield "speed", "not measured without the adapter"
        return
    size = _PROBE_BYTES if free is None else min(_PROBE_BYTES, free // 2)
    write, read, direct = _adapter.load().probe_disk(os.fsencode(folder), size)
    yield "write speed", f"{format_size(int(write))}/s"
    yield "read speed", f"{format_size(int(read))}/s"
    yield "direct I/O", "yes" if direct else "no, so transfers pass through the page cache"
