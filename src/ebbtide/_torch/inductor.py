"""Showing the engine what code from ``torch.compile`` does.

Inductor generates a Python module that allocates buffers and calls kernels, both past the
dispatcher. Here each becomes an operator, so a compiled graph is planned and budgeted kernel by
kernel. The graph and its guards are not touched.
"""

import ast
import enum
import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._base.budget_error import BudgetError
from ebbtide._base.import_hook import after_import
from ebbtide._torch import kernels, patch
from ebbtide._torch.pointer_uses import Use, pointer_uses

_CODE_CACHE = "torch._inductor.codecache"
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\])", re.MULTILINE)
_ALLOCATORS = {f"empty_strided_{kind}": kind for kind in ("cpu", "cuda", "xpu", "mtia")}
_DONE = "_seen_by_ebbtide"
_UTILS = "torch._inductor.utils"
_ALIGNMENT = 16  # Bytes, as Inductor's kernels assume.

_torch: Any = torch


@functools.cache
def watch() -> None:
    """Wrap Inductor's modules from now on."""
    kernels.define()
    after_import(_CODE_CACHE, _watch_code_cache)


def _watch_code_cache() -> None:
    cache = patch.find(importlib.import_module(_CODE_CACHE), "PyCodeCache")
    patch.wrap(cache, "load_by_key_path", lambda load, /, *a, **k: instrument(load(*a, **k)))
    for module in patch.find(cache, "modules"):
        instrument(module)
    patch.wrap(importlib.import_module(_UTILS), "copy_misaligned_inputs", _copy_misaligned_inputs)


def _is_aligned(tensor: Any) -> bool:
    """Inductor asks each input's address, which would hold it in place and count as a write."""
    return bool(
        isinstance(tensor, torch.Tensor)
        and not tensor.is_cpu
        and tensor.untyped_storage().resizable()  # So the allocator has placed it.
        and tensor.storage_offset() * tensor.element_size() % _ALIGNMENT == 0
    )


def _copy_misaligned_inputs(
    copy: Callable[..., Any], inputs: list[Any], indices: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    return copy(inputs, [i for i in indices if not _is_aligned(inputs[i])], *args, **kwargs)


def _copy_if_misaligned(copy: Callable[[Any], Any], tensor: Any) -> Any:
    return tensor if _is_aligned(tensor) else copy(tensor)


def instrument(module: ModuleType) -> ModuleType:
    scope = vars(module)
    if "call" not in scope or scope.get(_DONE):
        return module
    scope[_DONE] = True
    for name, types in _CPP_KERNEL.findall(_source_of(module)):
        if name in scope:
            only_read = [each.startswith("const ") for each in ast.literal_eval(types)]
            scope[name] = functools.partial(_launch, name, scope[name], only_read)
    for name, value in list(scope.items()):
        if name in _ALLOCATORS:
            scope[name] = functools.partial(_allocate, value, _ALLOCATORS[name])
        elif name == "copy_if_misaligned":
            scope[name] = functools.partial(_copy_if_misaligned, value)
        elif name.startswith("triton_") and callable(getattr(value, "run", None)):
            scope[name] = _TritonKernel(name, value)
    return module


def _source_of(module: ModuleType) -> str:
    try:
        return Path(module.__file__ or "").read_text()
    except OSError:  # Its kernels still run correctly, on the spill file's mappings.
        return ""


class _Role(enum.Enum):
    """Of a kernel's argument, in the order that `kernels.run_repeatable` takes them."""

    READ = enum.auto()
    CHANGED = enum.auto()
    FILLED = enum.auto()
    NUMBER = enum.auto()


def _uses_of(kernel: Any) -> Mapping[str, Use]:
    source = getattr(getattr(kernel, "fn", None), "src", None)
    return {} if source is None else pointer_uses(source)


def _roles_of(uses: Mapping[str, Use], mutated: Collection[str]) -> list[_Role]:
    """Each parameter's, if it gets a tensor. Only in Inductor's own kernels is an output whole."""

    def role(name: str, use: Use) -> _Role:
        if name.startswith("in_ptr") and name not in mutated and use in Use.LOAD:
            return _Role.READ
        whole = name.startswith("in_out_ptr") or (
            name.startswith("out_ptr") and name not in mutated
        )
        return _Role.FILLED if whole and use is Use.STORE else _Role.CHANGED

    return [role(name, use) for name, use in uses.items()]


def _current_stream() -> int:
    return _torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())  # type: ignore[no-any-return]


def _can_repeat(groups: list[list[Any]], kwargs: dict[str, Any]) -> bool:
    read, changed, filled, numbers = groups
    return (
        all(tensor.is_cuda for tensor in (*read, *changed, *filled))
        and all(type(number) is int for number in numbers)
        and bool(changed or filled)
        and kwargs == {"stream": _current_stream()}
    )


class _TritonKernel:
    """Wraps a kernel without changing it, since Inductor shares and pickles it."""

    def __init__(self, name: str, kernel: Any) -> None:
        self._name, self._kernel = name, kernel
        self._uses = _uses_of(kernel)
        self._roles = _roles_of(self._uses, getattr(kernel, "mutated_arg_names", ()))
        self._repeatable: dict[tuple[_Role, ...], str] = {}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not _adapter.load().has_work():
            return self._kernel.run(*args, **kwargs)
        roles = tuple(
            role if isinstance(value, torch.Tensor) else _Role.NUMBER
            for role, value in zip(self._roles, args, strict=False)
        )
        groups = [[a for a, its in zip(args, roles, strict=False) if its is role] for role in _Role]
        # Atomic updates, for one, come in any order.
        plain = all(
            role is _Role.NUMBER or Use.UNKNOWN not in use
            for role, use in zip(roles, self._uses.values(), strict=False)
        )
        if len(roles) < len(args) or not (plain and _can_repeat(groups, kwargs)):
            only_read = [role is _Role.READ for role in roles]
            return _launch(self._name, self._kernel.run, only_read, *args, **kwargs)
        if roles not in self._repeatable:
            launcher = functools.partial(self._launch_with, roles)
            self._repeatable[roles] = kernels.register(self._name, launcher)
        return kernels.run_repeatable(self._repeatable[roles], *groups)

    def _launch_with(self, roles: Sequence[_Role], *groups: Sequence[Any]) -> None:
        rest = dict(zip(_Role, map(iter, groups), strict=True))
        self._kernel.run(*(next(rest[role]) for role in roles), stream=_current_stream())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _allocate(
    original: Callable[..., Any], device: str, size: Any, stride: Any, dtype: torch.dtype
) -> Any:
    if not _adapter.load().has_work():
        return original(size, stride, dtype)
    with _torch._C._DisableTorchDispatch(), _torch._C.DisableTorchFunction():
        return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _launch(
    name: str, kernel: Callable[..., Any], only_read: Sequence[bool], /, *args: Any, **kwargs: Any
) -> Any:
    if not _adapter.load().has_work():
        return kernel(*args, **kwargs)
    read: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    for index, value in enumerate((*args, *kwargs.values())):
        if isinstance(value, torch.Tensor):
            (read if index < len(only_read) and only_read[index] else written).append(value)
    started = []

    def launch() -> Any:
        started.append(True)
        return kernel(*args, **kwargs)

    try:
        return kernels.run_once(name, read, written, launch, trusted=True)
    except BudgetError:
        if started or not all(tensor.is_cpu for tensor in (*read, *written)):
            raise
        # On the CPU, Inductor may fuse a whole optimizer into one kernel, whose arguments don't fit
        # at once. It can still run, since swapped tensors stay mapped from the spill file.
        return kernel(*args, **kwargs)
