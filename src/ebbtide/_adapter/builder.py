"""Building the adapter into the cache, once, however many processes ask at the same time."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ebbtide._adapter import cache
from ebbtide._adapter.cmake import compile_adapter
from ebbtide._adapter.errors import AdapterError
from ebbtide._adapter.progress import progress_line, say
from ebbtide._adapter.target import Target, digest
from ebbtide._adapter.toolchain import Toolchain, find_toolchain


def build(target: Target, *, force: bool) -> Path:
    tools = find_toolchain()
    try:
        cache.prepare()
        with _build_tree(target, tools, fresh=force) as (tree, lock):
            if not force and (path := cache.find(target.fingerprint())):
                return path
            return _compile_and_store(target, tools, tree, lock)
    except OSError as error:
        raise AdapterError(
            f"the adapter can't be built into {cache.folder()}: {error}. "
            "Set EBBTIDE_CACHE_DIR to a writable folder with free space."
        ) from error


def _compile_and_store(target: Target, tools: Toolchain, tree: Path, lock: int) -> Path:
    log = tree.with_suffix(".log")
    title = f"building the adapter for torch {target.torch_version}; later runs reuse it"
    with progress_line(title) as report:
        while True:
            fingerprint = target.fingerprint()
            library = compile_adapter(target, tools, tree, log=log, lock=lock, report=report)
            # After an edit during the build, the library may match neither version of the sources.
            if target.fingerprint() == fingerprint:
                return cache.store(fingerprint, library)


@contextlib.contextmanager
def _build_tree(target: Target, tools: Toolchain, *, fresh: bool) -> Iterator[tuple[Path, int]]:
    """Yield a locked folder to build in, and the lock's descriptor.

    A checkout keeps its tree, so that an edit recompiles only what it touched.
    """
    keep = target.editable and os.access(target.source_dir, os.W_OK)
    if keep:
        key = digest(
            target.platform_fingerprint(), str(target.source_dir), str(target.torch_dir), *tools
        )
        tree = target.source_dir / "build" / f"adapter-{key}"
        tree.parent.mkdir(exist_ok=True)
    else:
        tree = cache.folder() / f"build-{target.fingerprint()}"
    with _locked(tree.with_suffix(".lock")) as lock:
        if fresh or not keep:
            shutil.rmtree(tree, ignore_errors=True)
        try:
            yield tree, lock
        finally:
            if not keep:
                shutil.rmtree(tree, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    """Hold a lock that the kernel releases when its holders die, so it is never stale."""
    with path.open("a") as file:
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
