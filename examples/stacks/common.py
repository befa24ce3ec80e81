"""What the examples share. None of them knows of ebbtide: each is run as

ebbtide run --budget SIZE EXAMPLE.py OUTPUT_FOLDER
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

WORDS = 256
WIDTH = 32


def output() -> Path:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def save(state: object) -> None:
    torch.save((state, torch.get_rng_state()), output() / f"rank-{os.environ.get('RANK', 0)}.pt")


def llama() -> nn.Module:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=10,
        hidden_size=16,
        intermediate_size=512,
        num_attention_heads=1,
        vocab_size=WORDS,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def texts(count: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.randint(WORDS, (count, 64), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 512)
        self.down = nn.Linear(512, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))).tanh())


def blocks(count: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(count)))


def train(model: nn.Module, seed: int = 0) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.Generator().manual_seed(seed)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(12288, WIDTH, generator=data)).square().mean().backward()
        optimizer.step()
