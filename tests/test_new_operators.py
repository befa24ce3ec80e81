"""Custom operators that are called before any other operator has run."""

import gc

import torch
from support import MiB, assert_bit_identical, is_swapped, pattern, swapped_out, tight_session
from torch.utils._python_dispatch import TorchDispatchMode


def test_a_custom_operators_first_call_loads_its_argument():
    found_swapped = []
    with tight_session(recompute=False), torch.library._scoped_library("fresh", "DEF") as library:
        x = pattern()
        swapped_out(x)
        library.define("first(Tensor x) -> Tensor")
        library.impl("first", lambda x: found_swapped.append(is_swapped(x)) or x + 1, "CPU")
        assert_bit_identical(torch.ops.fresh.first(x), pattern() + 1)
    assert found_swapped == [False]


def test_an_operator_that_is_defined_again_is_called_with_its_new_schema():
    found_swapped = []

    def kernel(scale, shift, x):
        found_swapped.append(is_swapped(x))
        return x * scale + shift

    with tight_session(recompute=False):
        x = pattern()
        with torch.library._scoped_library("again", "DEF") as library:
            library.define("op(Tensor x, int a, int b) -> Tensor")
            library.impl("op", lambda x, a, b: x * a + b, "CPU")
            torch.ops.again.op(x, 2, 3)
        swapped_out(x)
        with torch.library._scoped_library("again", "DEF") as library:
            library.define("op(int a, int b, Tensor x) -> Tensor")
            library.impl("op", kernel, "CPU")
            assert_bit_identical(torch.ops.again.op(2, 3, x), pattern() * 2 + 3)
    assert found_swapped == [False]


def test_an_operator_that_is_defined_again_works_under_a_dispatch_mode():
    """The dispatcher would hand the mode the first definition's Python object, which is dead."""
    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op is torch.ops.twice.op.default)
            return op(*args)

    with tight_session(512 * MiB, must_evict=False):
        x = pattern()
        for _ in range(3):
            with torch.library._scoped_library("twice", "DEF") as library:
                library.define("op(Tensor x) -> Tensor")
                library.impl("op", torch.neg, "CPU")
                with Noting():
                    result = torch.ops.twice.op(x)
            gc.collect()
            assert_bit_identical(result, -x)
    assert seen == [True] * 3


def test_a_factory_keeps_the_kernel_that_picks_its_device(recwarn):
    with tight_session(512 * MiB, must_evict=False):  # The decorator imports Dynamo.

        @torch.library.custom_op("fresh_factory::ones", mutates_args=(), device_types="cpu")
        def ones(device: torch.device) -> torch.Tensor:
            return torch.ones(3)

        assert_bit_identical(ones(torch.device("cpu")), torch.ones(3))
    assert not [each for each in recwarn if "Overriding" in str(each.message)]
