"""Stand-ins for a module or a function, which call it in their own way."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ebbtide._torch.modules import ModuleAlias

Runner = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Proxy:
    """Forwards attributes and indexing to the original."""

    _original: Any
    _runner: Runner

    def _stand_for(self, original: Callable[..., Any], runner: Runner) -> None:
        vars(self).update(_original=original, _runner=runner)

    def __getattr__(self, name: str) -> Any:
        # An object that is being unpickled has no original yet, and must not pass for it.
        if name == "_original" or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if name in vars(self) else delattr(self._original, name)

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._original[key] = value

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._original)
        return items

    def __bool__(self) -> bool:
        return bool(self._original)

    def __repr__(self) -> str:
        return f"{self._runner!r}({self._original!r})"


class FunctionProxy(Proxy):
    """Not a module: a method of the same name would hide one, and so undo the wrapping."""

    def __init__(self, function: Callable[..., Any], runner: Runner) -> None:
        self._stand_for(function, runner)
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(function, name):
                vars(self)[name] = getattr(function, name)
        vars(self)["__wrapped__"] = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner(self._original, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._original, types.FunctionType)
        return types.MethodType(self, instance) if binds else self


class ModuleProxy(Proxy, ModuleAlias):
    """Its forward hooks are its own, and run outside the region. The original's run inside."""

    def __init__(self, module: torch.nn.Module, runner: Runner) -> None:
        ModuleAlias.__init__(self, module)
        self._stand_for(module, runner)
        del vars(self)["training"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner(self._original, args, kwargs)

    def named_modules(
        self,
        memo: set[torch.nn.Module] | None = None,
        prefix: str = "",
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        # Searches by type need the original. Listed twice, its own parameters would look tied.
        if remove_duplicate:
            memo = set() if memo is None else memo
            if self not in memo:
                memo.add(self)
                yield prefix, self
            yield from self._original.named_modules(memo, prefix)
        else:
            yield from super().named_modules(memo, prefix, remove_duplicate)
