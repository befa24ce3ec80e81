"""What a job may do to its model before it trains: hold it in 4 bits, or shard it."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
import transformers


def layers_of(model: Any) -> list[tuple[str, torch.nn.Module]]:
    return [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, transformers.GradientCheckpointingLayer)
    ]


def quantize(model: Any, device: torch.device) -> None:
    """Moves a model that is on the meta device to `device`, with its layers' weights in NF4."""
    bnb = importlib.import_module("bitsandbytes")
    sizes = {
        f"{layer_name}.{name}": (module.in_features, module.out_features)
        for layer_name, layer in layers_of(model)
        for name, module in layer.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    for name in sizes:
        model.set_submodule(name, torch.nn.Identity())
    model.to_empty(device=device).init_weights()
    for name, (inputs, outputs) in sizes.items():
        linear = bnb.nn.Linear4bit(inputs, outputs, False, torch.bfloat16, device="meta")
        weight = torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device)
        linear.weight = bnb.nn.Params4bit(weight, quant_type="nf4", module=linear).to(device)
        model.set_submodule(name, linear)
    model.is_loaded_in_4bit = True  # By which peft chooses its adapters.


def shard(model: Any, ranks: int, device: torch.device) -> None:
    """Moves the first rank's part of a model that is on the meta device to `device`."""
    fsdp = importlib.import_module("torch.distributed.fsdp")
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=0, world_size=ranks, store=fake.FakeStore())
    for _, layer in layers_of(model):
        fsdp.fully_shard(layer)
    fsdp.fully_shard(model).to_empty(device=device).init_weights()
