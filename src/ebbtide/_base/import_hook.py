"""Calling a function as soon as a program has imported a module."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call ``callback`` once, on the importing thread, before the import statement returns."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """A finder that wraps the loaders which the other finders choose.

    It also watches our own modules. If one of them is what imports that one, the callback must wait
    for it to finish, or it would find that module half defined.
    """

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback: Callable[[], None] | None = callback
        self._lock = threading.Lock()
        self._imports_running = 0
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        watched = name == self._name or name.startswith("ebbtide.")
        # Another hook of this kind would ask us again while we ask it.
        if not watched or self._callback is None or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def execute(self, loader: Any, module: ModuleType) -> None:
        with self._lock:
            self._imports_running += 1
        try:
            loader.exec_module(module)
        finally:
            with self._lock:
                self._imports_running -= 1
        with self._lock:
            if self._imports_running or self._name not in sys.modules:
                return
            # The finder stays in place, idle: another thread may be walking sys.meta_path.
            callback, self._callback = self._callback, None
        if callback is not None:
            callback()


class _WatchedLoader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.execute(self._loader, module)
