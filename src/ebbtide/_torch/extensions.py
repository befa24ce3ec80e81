"""Finds the functions of C++ extensions, which the engine must see as it does operators."""

import gc
import os
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType

import torch

from ebbtide import _adapter
from ebbtide._torch import patch

_METHOD_TYPES = ("instancemethod", "staticmethod")


@patch.once
def watch() -> None:
    """Watch the extensions that are loaded now, and each one that is imported later."""
    patch.wrap(ExtensionFileLoader, "exec_module", _load_and_watch)
    # cpp_extension.load leaves its modules out of sys.modules.
    for module in [each for each in gc.get_objects() if type(each) is ModuleType]:
        if isinstance(vars(module).get("__loader__"), ExtensionFileLoader):
            _watch_module(module)


def _load_and_watch(load: Callable[..., None], loader: object, /, module: ModuleType) -> None:
    load(loader, module)
    _watch_module(module)


def _watch_module(module: ModuleType) -> None:
    path = vars(module).get("__file__")
    if not isinstance(path, str) or module.__name__.partition(".")[0] in ("torch", "ebbtide"):
        return
    if _adapter.load().links_torch_python(os.fsencode(path)):
        _watch_members(module, module.__name__, set())


def _watch_members(owner: ModuleType | type, name: str, seen: set[int]) -> None:
    """Its functions, and those of its own submodules and classes."""
    seen.add(id(owner))
    for key, member in list(vars(owner).items()):
        if isinstance(member, ModuleType | type):
            home = member.__module__ if isinstance(member, type) else member.__name__
            if id(member) not in seen and home.partition(".")[0] == name.partition(".")[0]:
                _watch_members(member, f"{name}.{key}", seen)
        else:
            function = member.__func__ if type(member).__name__ in _METHOD_TYPES else member
            _adapter.load().watch_extension_function(function, torch.Tensor, f"{name}.{key}")
