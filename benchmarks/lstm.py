"""An LSTM that is unrolled in Python, so that its memory is thousands of small tensors."""

from types import SimpleNamespace

import torch
from torch import nn


class UnrolledLSTM(nn.Module):
    """Built and called as a Hugging Face language model is."""

    config_class = SimpleNamespace

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.cells = nn.ModuleList(
            nn.LSTMCell(width, width) for _ in range(config.num_hidden_layers)
        )
        self.head = nn.Linear(width, config.vocab_size)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> SimpleNamespace:
        states = [None] * len(self.cells)
        losses = []
        for position in range(input_ids.shape[1] - 1):
            x = self.embedding(input_ids[:, position])
            for layer, cell in enumerate(self.cells):
                states[layer] = cell(x, states[layer])
                x = states[layer][0]
            losses.append(nn.functional.cross_entropy(self.head(x), labels[:, position + 1]))
        return SimpleNamespace(loss=torch.stack(losses).mean())
