"""The values of bitsandbytes' and Triton's kernels, which only their CPU versions can compute."""

import pytest
import torch
from support import MiB, check_against_stock, run_python


def test_four_bit_layers_train_identically():
    bnb = pytest.importorskip("bitsandbytes")

    def program():
        layers = [bnb.nn.Linear4bit(256, 256, compute_dtype=torch.float32) for _ in range(8)]
        model = torch.nn.Sequential(*(each for one in layers for each in (one, torch.nn.SiLU())))
        x = torch.randn(4096, 256, requires_grad=True)
        model.to("cpu")(x).square().sum().backward()
        assert layers[0].weight.dtype == torch.uint8
        return x.grad

    check_against_stock(program, 32 * MiB)


def test_an_interpreted_triton_kernel_writes_just_what_its_source_says(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "kernels.py").write_text("""
import triton
import triton.language as tl

@triton.jit
def swiglu(gate, up, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(gate + at)
    tl.store(out + at, value * tl.sigmoid(value) * tl.load(up + at))
    tl.store(up + at, value)
""")
    source = f"""
        import inspect, sys, torch
        from support import MiB, check_against_stock, evict_all
        from ebbtide._torch.pointer_uses import Use, pointer_uses
        sys.path.insert(0, {str(tmp_path)!r})
        from kernels import swiglu

        uses = pointer_uses(inspect.getsource(swiglu.fn))

        def program():
            x = torch.randn(1 << 18, requires_grad=True)
            tensors = {{"gate": x.sin(), "up": x.cos(), "out": x * 0}}
            before = {{name: tensor.clone() for name, tensor in tensors.items()}}
            swiglu[(4,)](**{{name: each.detach() for name, each in tensors.items()}}, BLOCK=1 << 16)
            evict_all(drop=True)
            for name, tensor in tensors.items():
                assert torch.equal(tensor, before[name]) == (uses[name] is Use.LOAD)
            return tensors

        check_against_stock(program)
    """
    run_python(source, TRITON_INTERPRET="1")
