"""Code from torch.compile, custom operators and other machinery that passes the dispatcher."""

import os
import subprocess
from pathlib import Path

import pytest
import runs
import torch
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    is_swapped,
    pattern,
    run_python,
    squeeze,
    swapped_out,
    tight_session,
)
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only


@pytest.mark.examples
@pytest.mark.parametrize("part", ["whole", "blocks"])
def test_a_compiled_model_fits_and_compiles_no_more_often(tmp_path, part):
    # Compiling takes memory too, so both measured runs find the compiler's cache filled.
    ours = runs.check_example(tmp_path, "compiled.py", part, stock_runs=2)
    assert runs.totals(ours, "swapped out")[0] > 100 * MiB


def chain(x, weight):
    for _ in range(14):
        x = (x @ weight).tanh()
    return x.sum()


def test_code_that_was_compiled_before_the_session_is_planned_and_not_compiled_again():
    compiled = torch.compile(chain, fullgraph=True)

    def program():
        weight = torch.randn(64, 64, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1e-6)
        for _ in range(6):
            compiled(pattern().view(-1, 64), weight).backward()
            optimizer.step()
        return weight, counters["stats"]["unique_graphs"]

    stats = check_against_stock(program)
    assert stats.swapped_in_bytes > 6 * 8 * MiB
    assert stats.prediction is not None


def test_a_compiled_kernel_loads_its_arguments_and_its_writes_are_kept():
    change = torch.compile(lambda x, y: x.mul_(y).add_(1), fullgraph=True)
    expected = change(change(pattern(), pattern(seed=1)), pattern(seed=1))
    with tight_session():
        x, y = pattern(), pattern(seed=1)
        for _ in range(2):
            swapped_out(x, y)
            change(x, y)
            assert not is_swapped(x) and not is_swapped(y)
        swapped_out(x)
        assert_bit_identical(x, expected)


def test_a_kernel_whose_arguments_do_not_fit_together_still_runs():
    change = torch.compile(lambda tensors: torch._foreach_mul_(tensors, 3), fullgraph=True)

    def program():
        change(tensors := [pattern(8, seed) for seed in range(10)])
        return tensors

    check_against_stock(program)


def test_a_recipe_survives_a_compiled_write_to_its_input():
    change = torch.compile(lambda x: x.mul_(2), fullgraph=True)

    def program():
        x, offset = pattern().requires_grad_(), pattern(seed=1)
        loss = sum((x + offset * i).sin().sum() for i in range(4)) + (x + offset).cos().sum()
        squeeze()
        change(offset)
        return torch.autograd.grad(loss, x)

    check_against_stock(program)


SCALE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

// Its schema does not say that it writes.
void scale(const at::Tensor& x, double factor) {
  float* values = x.data_ptr<float>();
  for (int64_t i = 0; i < x.numel(); ++i) values[i] *= factor;
}

TORCH_LIBRARY(ebbtide_test_cpp, library) {
  library.def("scale(Tensor x, float factor) -> ()");
  library.impl("scale", c10::DispatchKey::CPU, &scale);
}
"""


def test_a_cpp_operator_that_is_loaded_inside_the_session(tmp_path):
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    command = [os.environ.get("CXX", "c++"), "-xc++", "-", *flags, "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, "-o", tmp_path / "scale.so"], input=SCALE, text=True, check=True)
    with tight_session():
        x = pattern()
        swapped_out(x)
        torch.ops.load_library(tmp_path / "scale.so")
        for _ in range(2):
            torch.ops.ebbtide_test_cpp.scale(x, 2)
            swapped_out(x)
            x.sum()
        assert_bit_identical(x, pattern() * 4)


def test_a_function_that_writes_and_saves_through_numpy():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.twice = x.detach() * 1
            ctx.twice.numpy()[:] *= 2
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.from_numpy(ctx.twice.numpy())

    def program():
        x = y = pattern().requires_grad_()
        for _ in range(12):
            y = Square.apply(y).cos()
        return torch.autograd.grad(y.sum(), x)

    check_against_stock(program)


def test_complex_pinv_and_lstsq():
    # Without that setting, MKL's results for them depend on addresses, in stock runs too.
    run_python(
        """
        from support import *

        def program():
            a, b = torch.randn(2, 384, 128, dtype=torch.complex128, requires_grad=True)
            solution = torch.linalg.lstsq(a.conj(), b, driver="gels").solution
            loss = (torch.linalg.pinv(a * 2) @ b + solution).abs().sum()
            squeeze()
            return loss, torch.autograd.grad(loss, (a, b))

        check_against_stock(program)
        """,
        MKL_CBWR="COMPATIBLE",
    )


def test_a_wrapper_subclass_is_managed_through_what_it_wraps():
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
            return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))

    def program():
        x = y = Wrapper(pattern()).requires_grad_()
        for _ in range(20):
            y = y.sin()
        return torch.autograd.grad(y.sum(), x)[0].inner

    check_against_stock(program)


def test_no_fake_tensor_reaches_the_engine():
    with tight_session(must_evict=False) as session:
        before = session.stats().resident_bytes
        with FakeTensorMode():
            fake = torch.ones(1 << 40).sin()
        assert fake.numel() == 1 << 40
        assert session.stats().resident_bytes == before
