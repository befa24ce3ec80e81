"""Building the adapter into the cache, once, however many processes ask at the same time."""

from pathlib import Path

from ebbtide._adapter import cache
from ebbtide._adapter.build_tree import BuildTree, build_tree
from ebbtide._adapter.cmake import compile_adapter
from ebbtide._adapter.progress import show_progress
from ebbtide._adapter.target import Target
from ebbtide._adapter.toolchain import Toolchain, find_toolchain
from ebbtide._base.errors import AdapterError


def build(target: Target, *, force: bool) -> Path:
    tools = find_toolchain()
    try:
        cache.prepare()
        with build_tree(target, tools, fresh=force) as tree:
            if not force and (path := cache.find(target.fingerprint())):
                return path
            return _compile_and_store(target, tools, tree)
    except OSError as error:
        raise AdapterError(
            f"the adapter can't be built into {cache.folder()}: {error}. "
            "Set EBBTIDE_CACHE_DIR to a writable folder with free space."
        ) from error


def _compile_and_store(target: Target, tools: Toolchain, tree: BuildTree) -> Path:
    title = f"building the adapter for torch {target.torch_version}; later runs reuse it"
    with show_progress(title) as report:
        while True:
            fingerprint = target.fingerprint()
            library = compile_adapter(target, tools, tree, report=report)
            # After an edit during the build, the library may match neither version of the sources.
            if target.fingerprint() == fingerprint:
                return cache.store(fingerprint, library)
