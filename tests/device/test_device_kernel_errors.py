"""Kernels that are written in Python, and errors that are not the managed device's."""

import contextlib

import pytest
import torch
from rig import DEVICE, ROOM, UNIT, check_against_stock, pattern, squeeze, tight_session
from support import assert_bit_identical

import ebbtide

KEY = torch._C._dispatch_key_for_device(DEVICE.type)


@contextlib.contextmanager
def python_kernel(name, kernel):
    """Routes a built-in operator through `kernel(original, *arguments)`, as torch does `bmm`."""
    original = torch.library.get_kernel(f"aten::{name}", KEY)

    def route(keys, *arguments):
        return kernel(lambda *given: original.call_boxed(keys, *given), *arguments)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, route, KEY, with_keyset=True, allow_override=True)
        yield


def in_a_full_device(operator):
    """The result is far larger than the arguments, so no room is made for its first run."""

    def program():
        column, row = torch.rand(512, 1, device=DEVICE), torch.rand(1, UNIT // 1024, device=DEVICE)
        held = [torch.rand(UNIT // 8, device=DEVICE) for _ in range(2 * ROOM // UNIT + 2)]
        return operator(column, row), held

    return program


def test_a_python_kernel_that_runs_out_of_memory_is_run_again():
    failures = []

    def hypot(original, *arguments):
        try:
            return original(*arguments)
        except RuntimeError as error:
            failures.append(str(error))
            raise

    with python_kernel("hypot", hypot):
        check_against_stock(in_a_full_device(torch.hypot))
    assert failures


def test_bmm_is_run_again_however_this_torch_routes_it():
    check_against_stock(
        in_a_full_device(lambda x, y: x.repeat(1, 2)[None].bmm(y.repeat(2, 1)[None]))
    )


@pytest.mark.parametrize("nested", [False, True])
def test_a_python_kernel_that_cannot_fit_gets_a_budget_error(nested):
    def hypot(original, x, y):
        return x + y if nested else original(x, y)

    with python_kernel("hypot", hypot), tight_session(must_evict=False):
        column, row = torch.rand(1024, 1, device=DEVICE), torch.rand(ROOM // 2048, device=DEVICE)
        with pytest.raises(ebbtide.BudgetError, match="aten::hypot"):
            torch.hypot(column, row)


def test_a_budget_error_keeps_its_class_across_a_custom_operator():
    @torch.library.custom_op("kernel_errors::grow", mutates_args=())
    def grow(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(ROOM)

    with tight_session(must_evict=False):
        x = torch.ones(8, device=DEVICE)
        with pytest.raises(ebbtide.BudgetError, match="kernel_errors::grow"):
            grow(x)


ANOTHERS = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 7 has a total capacity of 8.00 GiB"


@pytest.mark.parametrize(
    ("kind", "message"), [(ValueError, "out of memory"), (torch.OutOfMemoryError, ANOTHERS)]
)
def test_a_python_kernels_other_errors_pass_unchanged_and_evict_nothing(kind, message):
    error = kind(message)

    def hypot(*_):
        raise error

    with python_kernel("hypot", hypot), tight_session(must_evict=False) as session:
        idle, x = pattern().to(DEVICE), torch.ones(8, device=DEVICE)
        with pytest.raises(kind) as caught:
            torch.hypot(x, x)
        assert caught.value is error
        error.__traceback__ = None  # torch never frees the kernel, and so would keep these tensors.
        assert session.stats().swapped_out_bytes == 0
        assert_bit_identical(idle.cpu(), pattern())


def define_by_decorator(name, kernel):
    return torch.library.custom_op(
        f"first_call::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor"
    )


def define_by_library(name, kernel):
    torch.library.define(f"first_call::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"first_call::{name}", KEY, kernel)
    return getattr(torch.ops.first_call, name)


@pytest.mark.parametrize("define", [define_by_decorator, define_by_library])
def test_a_custom_operators_first_call_finds_its_argument_on_the_device(define):
    loaded = []

    def kernel(x):
        # A kernel in C++ would read the address here, with no operator to load it.
        loaded.append(session.stats().demand_loads - before)
        return x + 1

    with tight_session(recompute=False) as session:
        x = pattern().to(DEVICE)
        squeeze()
        before = session.stats().demand_loads
        result = define(define.__name__, kernel)(x)
        assert loaded == [1]
        assert_bit_identical(result.cpu(), pattern() + 1)


def test_a_custom_operator_with_no_tensor_arguments_is_not_run_twice():
    draws = []

    @torch.library.custom_op("ebbtide_test::draws_and_fails", mutates_args=())
    def draws_and_fails(device: torch.device) -> torch.Tensor:
        draws.append(torch.rand(4, device=device))
        # Past the dispatcher, as Inductor allocates.
        torch._C._dynamo.guards._empty_strided_cuda((UNIT,), (1,), torch.float32)
        return draws[-1].clone()

    with tight_session(), contextlib.suppress(ebbtide.BudgetError):
        held = [torch.ones(UNIT // 8, device=DEVICE) for _ in range(16)]
        draws_and_fails(DEVICE)
        del held
    assert len(draws) == 1
