"""A LoRA for diffusers' FLUX transformer, with a sample after every second step.

ebbtide run flux_lora.py FLUX.1-dev/transformer out --batch 1 --length 4096

Random latents and prompts stand in for those that you would have encoded beforehand.
"""

from pathlib import Path

import common
import diffusers
import peft
import safetensors.torch
import torch

arguments = common.parse_arguments()
torch.manual_seed(0)
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = diffusers.FluxTransformer2DModel.from_pretrained(arguments.model, torch_dtype=dtype)
model.requires_grad_(False).to(device)
model.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)
config, batch, length = model.config, arguments.batch, arguments.length


def random(*size: int) -> torch.Tensor:
    return torch.randn(size).to(device, dtype)


prompt = {
    "encoder_hidden_states": random(batch, 64, config.joint_attention_dim),
    "pooled_projections": random(batch, config.pooled_projection_dim),
    "txt_ids": torch.zeros(64, 3, device=device),
    "img_ids": torch.tensor([[0, at // 64, at % 64] for at in range(length)], device=device),
    "guidance": torch.ones(batch, device=device) if config.guidance_embeds else None,
}


@torch.no_grad()
def sample() -> torch.Tensor:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(4, device=device)
    latents = random(batch, length, config.in_channels)
    for time in scheduler.timesteps:
        velocity = model(latents, timestep=time.expand(batch).to(dtype) / 1000, **prompt).sample
        latents = scheduler.step(velocity, time, latents).prev_sample
    return latents.cpu()


samples = {}
for step in range(1, arguments.steps + 1):
    latents, noise = (random(batch, length, config.in_channels) for _ in range(2))
    time = random(batch).sigmoid()
    noisy = torch.lerp(latents, noise, time.view(-1, 1, 1))
    velocity = model(noisy, timestep=time, **prompt).sample
    torch.nn.functional.mse_loss(velocity.float(), (noise - latents).float()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        samples[f"step {step}"] = sample()

model.save_lora_adapter(arguments.output)
safetensors.torch.save_file(samples, Path(arguments.output, "samples.safetensors"))
