"""examples/recipes on the accelerator: within the budget, and with stock's bits."""

import pytest
import recipes
import rig
import torch
from support import MiB, assert_bit_identical

pytest.importorskip("trl")


@pytest.mark.parametrize(
    "name",
    [
        "sft_lora",
        pytest.param("qlora", marks=rig.hollow),
        pytest.param("dpo", marks=pytest.mark.long),
        "grpo",
        "flux_lora",
        pytest.param("triton", marks=rig.hollow),
    ],
)
def test_a_recipe_keeps_its_budget(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # Or Trainer would use them all.
    # On the emulator, Triton's kernels and bitsandbytes' compute no values.
    has_values = rig.HARDWARE or name not in ("qlora", "triton")
    if name != "triton" and not rig.HARDWARE:
        monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)
    name = name.replace("triton", "sft_lora")
    command = recipes.command(name, tmp_path, "out", "--steps=2", "--batch=8", "--length=256")
    expected = recipes.run_here(command) if has_values else None
    rig.warm_up()
    with rig.tight_session((56 if name == "flux_lora" else 40) * MiB) as session:
        actual = recipes.run_here(command)

    assert session.stats().steps == 2
    if has_values:
        assert_bit_identical(actual, expected)
