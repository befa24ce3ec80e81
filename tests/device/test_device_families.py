"""Models that other people wrote, at a third of their memory."""

import models
import pytest
import rig
import torch
from support import assert_bit_identical


@rig.simulated
@pytest.mark.parametrize("name", ["encoder-decoder", "experts", "llama", "gpt2", "resnet"])
def test_a_family_trains_identically(name):
    def program():
        build, batch = models.FAMILIES[name]
        return models.train(build().to(rig.DEVICE), lambda: batch().to(rig.DEVICE))

    rig.configure(schedule="random")
    expected = rig.run(program)
    with rig.tight_session(torch.accelerator.max_memory_allocated() // 3):
        assert_bit_identical(rig.run(program), expected)
