"""A folder to build in, which no other process changes, on this machine or another.

A home folder may be on a network mount that has no locks, or whose locks bind only one machine. So
a lock only saves work there: builds that it fails to keep apart have different folders.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ebbtide._adapter import cache
from ebbtide._adapter.target import Target, digest
from ebbtide._adapter.toolchain import Toolchain
from ebbtide._base.stderr import say
from ebbtide._system.spill_dir import network_backing

_ABANDONED_SECONDS = 24 * 3600


class BuildTree(NamedTuple):
    folder: Path
    log: Path
    locks: tuple[int, ...]  # Descriptors for the compilers to inherit.


@contextlib.contextmanager
def build_tree(target: Target, tools: Toolchain, *, fresh: bool) -> Iterator[BuildTree]:
    """A checkout keeps its tree, so that an edit recompiles only what it touched."""
    keep = target.editable and os.access(target.source_dir, os.W_OK)
    place = _checkout_tree(target, tools) if keep else _in_cache(target)
    place.parent.mkdir(exist_ok=True)
    with _locked(place.with_suffix(".lock")) as locks:
        if keep and locks:
            if fresh:
                shutil.rmtree(place, ignore_errors=True)
            yield BuildTree(place, place.with_suffix(".log"), locks)
            return
        _remove_abandoned()
        folder = Path(tempfile.mkdtemp(dir=cache.folder(), prefix=f"{_in_cache(target).name}-"))
        log = folder.with_suffix(".log")
        try:
            yield BuildTree(folder, log, locks)
            log.unlink(missing_ok=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _in_cache(target: Target) -> Path:
    return cache.folder() / f"build-{target.fingerprint()}"


def _checkout_tree(target: Target, tools: Toolchain) -> Path:
    # Only where machines may share it, since a container gets a new name at each start.
    machine = [os.uname().nodename] if network_backing(target.source_dir) else []
    paths = map(str, (target.source_dir, target.torch_dir))
    key = digest(target.platform_fingerprint(), *paths, *tools, *machine)
    return target.source_dir / "build" / f"adapter-{key}"


def _remove_abandoned() -> None:
    """The trees of builds that were killed, and the logs of those that failed."""
    for path in cache.folder().glob("build-*-*"):
        with contextlib.suppress(OSError):  # Another process may be at it too.
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[tuple[int, ...]]:
    """Hold a lock that the kernel releases when its holders die, so it is never stale.

    Where ``path`` can't be locked, a temporary file keeps this machine's ranks from all compiling.
    The compilers inherit the descriptor, which only the newest releases of filelock hand out.
    """
    with contextlib.ExitStack() as stack:
        try:
            locks: tuple[int, ...] = (stack.enter_context(_flock(path)),)
        except OSError:
            locks = ()
            with contextlib.suppress(OSError):
                local = Path(tempfile.gettempdir(), f"ebbtide-{os.getuid()}-{path.name}")
                stack.enter_context(_flock(local))
        yield locks


@contextlib.contextmanager
def _flock(path: Path) -> Iterator[int]:
    # Other users can put links in the temporary folder.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another process to build the adapter")
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file.fileno()
        finally:
            # Closing isn't enough if a compiler cache's daemon has inherited the descriptor.
            fcntl.flock(file, fcntl.LOCK_UN)
