"""A pybind11 extension takes its tensors' addresses in C++, where torch may not report them."""

import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import rig
import torch
from addresses import tensor_at
from support import assert_bit_identical

import ebbtide

# It hands each address back to Python, which plays the kernel.
SOURCE = """
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

std::uintptr_t address(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
}

at::Tensor add_all(const std::vector<at::Tensor>& tensors, const py::function& kernel) {
  std::vector<std::uintptr_t> addresses;
  for (const at::Tensor& tensor : tensors) addresses.push_back(address(tensor));
  at::Tensor result = tensors[0].new_zeros(tensors[0].sizes());
  const std::uintptr_t target = address(result);
  const at::Tensor scratch = result.new_zeros({result.numel()});
  kernel(target, addresses);
  return result;
}

struct Adder {};

PYBIND11_MODULE(adding, module) {
  module.def("add_all", &add_all, py::arg("tensors"), py::arg("kernel"));
  py::class_<Adder>(module.def_submodule("inner"), "Adder")
      .def(py::init<>())
      .def("add_all", [](Adder&, const std::vector<at::Tensor>& tensors, py::function kernel) {
        return add_all(tensors, kernel);
      });
}
"""

pytestmark = pytest.mark.long  # Compiling it takes half a minute.


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    root, library = Path(torch.__file__).parent, tmp_path_factory.mktemp("adding") / "adding.so"
    folders = [f"-I{root}/include", f"-I{sysconfig.get_path('include')}", f"-L{root}/lib"]
    command = [os.environ.get("CXX", "c++"), "-xc++", "-", "-std=c++20", "-shared", "-fPIC"]
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(
        [*command, *folders, *libraries, "-o", library], input=SOURCE, text=True, check=True
    )
    spec = importlib.util.spec_from_file_location("adding", library)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def numbered(count):
    return [torch.full((rig.UNIT // 4,), float(i), device=rig.DEVICE) for i in range(count)]


def kernel_for(like):
    def kernel(target, addresses):
        for address in addresses:
            tensor_at(target, like).add_(tensor_at(address, like))

    return kernel


@pytest.mark.parametrize("kind", ["function", "method"])
def test_its_arguments_are_loaded_and_its_results_can_be_swapped(extension, kind):
    add_all = extension.add_all if kind == "function" else extension.inner.Adder().add_all

    def program():
        tensors = numbered(12)
        sums = [add_all(tensors[i : i + 3], kernel_for(tensors[0])) for i in range(9)]
        return [each[::4096].cpu() for each in sums]

    expected = rig.run(program)
    with rig.tight_session(9 * rig.UNIT) as session:
        assert_bit_identical(rig.run(program), expected)
    assert session.stats().swapped_in_bytes > 3 * rig.UNIT


def test_a_call_whose_tensors_do_not_fit_together_is_refused(extension):
    with rig.tight_session():
        tensors = numbered(12)
        with pytest.raises(ebbtide.BudgetError, match=r"adding\.add_all needs"):
            extension.add_all(tensors=tensors, kernel=kernel_for(tensors[0]))
        with pytest.raises(ebbtide.BudgetError):  # For what it allocates.
            extension.add_all(tensors[:5], kernel_for(tensors[0]))
        with pytest.raises(TypeError, match="incompatible function arguments"):
            extension.add_all(tensors[0])
        assert [tensor[0].item() for tensor in tensors] == list(range(12))
