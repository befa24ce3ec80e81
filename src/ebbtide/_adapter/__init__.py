"""Loading the compiled adapter, which is built on first use for the exact torch in use.

An adapter built for another torch aborts the interpreter, so its stamp is checked before it is
loaded. Importing this package does not import torch.
"""

import ctypes
import functools
import importlib.util
import re
import sys
import threading
from pathlib import Path
from types import ModuleType

from ebbtide._adapter import cache
from ebbtide._adapter.target import Target, find_target
from ebbtide._base.errors import AdapterError, SpillError

__all__ = ["AdapterError", "Target", "ensure_built", "find_target", "load", "load_planner"]

_MODULE = "ebbtide._engine"
_TOO_OLD = re.compile(r"(.*libstdc\+\+\.so[.\d]*): version `\S+' not found")
_load_lock = threading.Lock()


def load() -> ModuleType:
    """Return the adapter, building it if need be. Afterwards ``ebbtide._engine`` is importable."""
    # With no lock, which a fork may have left held.
    if (loaded := sys.modules.get(_MODULE)) is not None:
        return loaded
    # The adapter has no search path of its own: it binds to the libraries that this loads.
    import torch  # noqa: F401

    from ebbtide._base.budget_error import make_error

    with _load_lock:
        if _MODULE not in sys.modules:
            engine = _library()
            engine.set_error_types(make_error, SpillError)
            vars(sys.modules["ebbtide"])["_engine"] = engine
            sys.modules[_MODULE] = engine
        return sys.modules[_MODULE]


def load_planner() -> ModuleType:
    """Return the adapter for planning alone, without the seconds that importing torch takes."""
    if "torch" in sys.modules:
        return load()
    try:
        ctypes.CDLL(str(find_target().torch_dir / "lib" / "libtorch_cpu.so"))
    except OSError:  # Some builds find their other libraries only through Python.
        return load()
    with _load_lock:
        return _library()


@functools.cache
def _library() -> ModuleType:
    target = find_target()
    try:
        return _import(ensure_built(target))
    except AdapterError as error:
        # LD_LIBRARY_PATH or an earlier import may have chosen another libstdc++ than we foresaw.
        if (older := _TOO_OLD.match(str(error.__cause__))) is None:
            raise
    return _import(ensure_built(target._replace(libstdcxx=Path(older[1]).resolve())))


def ensure_built(target: Target, *, force: bool = False) -> Path:
    """Return the path of an intact adapter for ``target``, building it if there is none."""
    if not force and (path := cache.find(target.fingerprint())):
        return path
    from ebbtide._adapter.builder import build  # A warm start has no use for it.

    return build(target, force=force)


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise AdapterError(
            f"the adapter could not be loaded: {error}. If its folder is mounted noexec, set "
            "EBBTIDE_CACHE_DIR to another. If a symbol or a version is missing, set CXX to a "
            "compiler that matches this system, and run `ebbtide build --force`."
        ) from error
    return module
