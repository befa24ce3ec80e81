"""The three ways to train one model on several GPUs in one process.

Each takes the devices and a `Size`, and returns a model and a batch that gives its loss.
"""

import functools
import itertools
import tempfile
from typing import NamedTuple

import torch
from networks import LanguageModel, train
from torch import nn


class Size(NamedTuple):
    layers: int
    width: int
    rows: int
    dropout: float = 0.0


def blocks(size):
    """The first weight is three times the others, so that a large one fills an NCCL call alone."""
    widths = [size.width, 3 * size.width, *[size.width] * (size.layers - 1)]
    return [
        nn.Sequential(nn.Linear(inner, outer), nn.GELU(), nn.Dropout(size.dropout))
        for inner, outer in itertools.pairwise(widths)
    ]


class Pipeline(nn.Module):
    def __init__(self, layers, devices):
        super().__init__()
        self.places = [devices[index * len(devices) // len(layers)] for index in range(len(layers))]
        self.layers = nn.ModuleList(map(nn.Module.to, layers, self.places))

    def forward(self, x):
        for layer, place in zip(self.layers, self.places, strict=True):
            x = layer(x.to(place))
        return x


class WithLoss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch):
        return self.loss(self.model, batch)


def mean_square(model, batch):
    return model(batch).square().mean()


def split_by_hand(devices, size):
    model = Pipeline(blocks(size), devices)
    return WithLoss(model, mean_square), torch.randn(size.rows, size.width)


def data_parallel(devices, size):
    model = nn.Sequential(*blocks(size)).to(devices[0])
    if len(devices) > 1:
        model = nn.DataParallel(model, devices)
    return WithLoss(model, mean_square), torch.randn(size.rows, size.width)


@functools.cache
def saved_llama(size):
    """A folder that lasts for the process, and the bytes of the weights in it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        llama = LanguageModel(size.layers, size.width, size.dropout).llama
    folder = tempfile.TemporaryDirectory()
    llama.save_pretrained(folder.name)
    return folder, llama.get_memory_footprint()


def device_map_auto(devices, size):
    import transformers

    folder, weights = saved_llama(size)
    # The first device also keeps room for a layer, in case some were left on the CPU.
    share = weights // len(devices) + 2 * weights // size.layers
    placement = {"device_map": "auto", "max_memory": {device.index: share for device in devices}}
    llama = transformers.LlamaForCausalLM.from_pretrained(
        folder.name, **(placement if len(devices) > 1 else {})
    )
    model = WithLoss(llama, lambda llama, tokens: llama(input_ids=tokens, labels=tokens).loss)
    assert {parameter.device for parameter in model.parameters()} == set(devices)
    return model.train(), torch.randint(size.width, (size.rows // 16, 16)).to(devices[0])


WAYS = [split_by_hand, device_map_auto, data_parallel]


def train_spread(way, devices, size, optimizer=torch.optim.AdamW, steps=2):
    """Returns the losses and the final state, on the CPU."""
    torch.manual_seed(0)
    model, batch = way(devices, size)
    return train(model, batch, optimizer(model.parameters()), steps)
