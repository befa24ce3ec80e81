"""Models that need far more than the room that the tests give them."""

import torch
from rig import DEVICE, GROWTH
from simulator.workloads import Llama, train
from torch import nn


class DeepConvNet(nn.Module):
    def __init__(self, blocks, channels=8):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(channels),
                nn.ReLU(inplace=True),
                nn.Dropout(0.1),
                nn.Conv2d(channels, channels, 3, padding=1),
            )
            for _ in range(blocks)
        )

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def transformer(layers=11):
    side = 128 * int(GROWTH**0.5)
    model = Llama(layers=layers, width=side, heads=4, hidden=side, words=side, dropout=0.1)
    return model, torch.randint(side, (4 * side // 128, 64))


def convolutional(blocks=31):
    return DeepConvNet(blocks), torch.randn(10 * GROWTH, 3, 32, 32)


def mlp(depth=12):
    """Each weight, and each activation of a batch from `rows`, takes a quarter of a unit."""
    layers = [(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth)]
    return nn.Sequential(*(layer for three in layers for layer in three)).to(DEVICE)


WIDTH = 256 * int(GROWTH**0.5)


def rows(count=WIDTH):
    return torch.randn(count, WIDTH).to(DEVICE)


def trainer(build, steps=3):
    def program():
        model, batch = build()
        model.to(DEVICE)
        return train(model, batch.to(DEVICE), torch.optim.AdamW(model.parameters()), steps)

    return program
