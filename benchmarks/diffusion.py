"""A diffusion transformer's batches and loss, as a user of diffusers would write them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.workloads import Latents


def build(model_class: Any, config: Any, device: torch.device) -> Any:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            return model_class(**config)
    finally:
        torch.set_default_dtype(before)


def batches(
    inputs: Latents, lengths: Iterable[int], config: Any, size: int, generator: torch.Generator
) -> Iterator[dict[str, torch.Tensor]]:
    """Drawn beforehand, as cached latents and prompts are."""

    def draw(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator).bfloat16()

    latents = draw(size, max(inputs.lengths), config.in_channels)
    others = {
        "encoder_hidden_states": draw(size, inputs.prompt_length, config.joint_attention_dim),
        "pooled_projections": draw(size, config.pooled_projection_dim),
        "timestep": draw(size),
        "txt_ids": draw(inputs.prompt_length, 3),
    }
    for length in lengths:
        yield {"hidden_states": latents[:, :length], "img_ids": draw(length, 3), **others}


def loss(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return F.mse_loss(model(**batch).sample.float(), batch["hidden_states"].float())
