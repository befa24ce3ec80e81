"""Models that need far more than the room that the tests give them."""

import torch
from rig import DEVICE
from torch import nn


class DeepConvNet(nn.Module):
    def __init__(self, blocks, channels=8, dropout=0.1):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels),
                nn.ReLU(inplace=True),
                nn.Dropout(dropout),
                nn.Conv2d(channels, channels, 3, padding=1),
            )
            for _ in range(blocks)
        )

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


class LanguageModel(nn.Module):
    """Takes tokens and returns the loss."""

    def __init__(self, layers, width, dropout=0.1):
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=width,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
            attention_dropout=dropout,
            use_cache=False,
        )
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, tokens):
        return self.llama(input_ids=tokens, labels=tokens).loss


def transformer(layers=9):
    return LanguageModel(layers, 512), torch.randint(512, (16, 64))


def convolutional(blocks=31):
    return DeepConvNet(blocks), torch.randn(160, 3, 32, 32)


def mlp(depth=12):
    """Each weight, and each activation of a batch from `rows`, takes a quarter of a unit."""
    layers = [(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth)]
    return nn.Sequential(*(layer for three in layers for layer in three)).to(DEVICE)


WIDTH = 1024


def rows(count=WIDTH):
    return torch.randn(count, WIDTH).to(DEVICE)


def train(model, batch, optimizer, steps):
    """Returns the losses and the final state, on the CPU."""
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    return [tensor.cpu() for tensor in [*losses, *model.state_dict().values()]]


def trainer(build, steps=3):
    def program():
        model, batch = build()
        model.to(DEVICE)
        return train(model, batch.to(DEVICE), torch.optim.AdamW(model.parameters()), steps)

    return program
