"""Inductor cannot compile for the simulator, so this is a module of the form that it generates."""

import types

import rig
import torch
from rig import DEVICE, simulated
from support import assert_bit_identical

from ebbtide._torch import inductor


class Kernel:
    """As a Triton kernel does, it needs its arguments on the device, and asks nobody."""

    def __init__(self):
        self.saw = []

    def run(self, x, out, count, stream):
        self.saw.append((torch.accelerator.memory_allocated(), count, stream))
        torch.sin(x, out=out)


@simulated
def test_a_triton_kernel_is_an_operator_whose_arguments_are_loaded_first():
    module = types.ModuleType("generated")
    module.__file__, module.call = __file__, None
    module.triton_poi_fused_sin_0 = kernel = Kernel()
    inductor.instrument(module)
    expected = rig.pattern(1).to(DEVICE).sin().cpu()
    with rig.tight_session():
        x, out = rig.pattern(1).to(DEVICE), torch.zeros(rig.UNIT // 4, device=DEVICE)
        rig.squeeze()
        before = torch.accelerator.memory_allocated()
        module.triton_poi_fused_sin_0.run(x, out, 5, stream=7)
        assert kernel.saw == [(before + 2 * rig.UNIT, 5, 7)]
        rig.squeeze()
        assert_bit_identical(out.cpu(), expected)
