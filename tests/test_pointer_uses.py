"""What a Triton kernel's source says of its pointers. A doubt must count as a write."""

import pytest

from ebbtide._torch.pointer_uses import Use, pointer_uses


def use_of_x(*lines):
    return pointer_uses("\n    ".join(["def kernel(x, y, n):", *lines]))["x"]


@pytest.mark.parametrize(
    "lines",
    [
        ["tl.store(y + n, tl.load(x + n) * 2)"],
        [
            "x += tl.program_id(0) * n",
            "row = tl.load(x).to(tl.float32)",
            "tl.store(y, helper(row))",
        ],
        ["block = tl.make_block_ptr(x, n)", "tl.store(y, tl.load(tl.advance(block, n)))"],
        ["if x is not None: tl.store(y, tl.load(x).to(x.dtype.element_ty))"],
    ],
)
def test_a_pointer_that_only_reaches_loads_is_read(lines):
    assert use_of_x(*lines) is Use.LOAD


@pytest.mark.parametrize(
    "lines",
    [
        ["tl.store(x + n, 0)"],
        ["tl.store(pointer=x, value=0)"],
        ["tl.atomic_add(x, 1)"],
        ["helper(x + n)"],
        ["a, b = y, x", "tl.store(b, 0)"],
        ["p = y", "for i in range(n):", "    tl.store(p, 0)", "    p = x"],
        ["tl.store(tl.where(n > 0, x, y), 0)"],
        ["tl.store(x if n else y, 0)"],
        ["p: tl.tensor = x.to(tl.pointer_type(tl.int8))", "tl.store(p, 0)"],
        ["for p in (x, y): tl.store(p, 0)"],
        ["tl.make_tensor_descriptor(x, n).store(0)"],
        ["x.store([0], n)"],
    ],
)
def test_a_pointer_that_may_reach_anything_else_is_written(lines):
    assert use_of_x(*lines) not in Use.LOAD
