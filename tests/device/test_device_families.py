"""Models that other people wrote, at a third of their memory where segments allow it."""

import models
import pytest
import rig
import torch
from support import assert_bit_identical


@rig.simulated
@pytest.mark.parametrize(
    "name",
    [pytest.param("encoder-decoder", marks=pytest.mark.long), "experts", "llama", "gpt2", "resnet"],
)
def test_a_family_trains_identically(name):
    def program():
        build, batch = models.FAMILIES[name]
        return models.train(build().to(rig.DEVICE), lambda: batch().to(rig.DEVICE))

    rig.configure(schedule="random")
    before = rig.reserved_at_rest()
    expected = rig.run(program)
    third = (torch.accelerator.max_memory_reserved() - before) // 3
    with rig.tight_session(max(third, 4 * rig.UNIT)):
        assert_bit_identical(rig.run(program), expected)
