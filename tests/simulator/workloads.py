"""Small models that use what training on an accelerator uses."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class LlamaLayer(nn.Module):
    def __init__(self, width, heads, hidden, dropout):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        def rotate(t):
            first, second = t.chunk(2, -1)
            return t * cos + torch.cat([-second, first], -1) * sin

        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        y = self.norm2(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    """Takes tokens and returns the loss."""

    def __init__(self, *, layers=2, width=32, heads=2, hidden=64, words=64, dropout=0.0):
        super().__init__()
        self.checkpointed = False
        self.head_width = width // heads
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.ModuleList(
            LlamaLayer(width, heads, hidden, dropout) for _ in range(layers)
        )
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        rates = 10000 ** -(torch.arange(0, self.head_width, 2, device=x.device) / self.head_width)
        angles = (torch.arange(tokens.shape[1], device=x.device)[:, None] * rates).repeat(1, 2)
        rotary = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            if self.checkpointed:
                x = checkpoint(layer, x, *rotary, use_reentrant=False)
            else:
                x = layer(x, *rotary)
        logits = self.head(self.norm(x)).flatten(0, 1).float()
        return F.cross_entropy(logits, tokens.roll(-1, 1).flatten())


class ConvNet(nn.Sequential):
    """Takes images and returns the loss."""

    def __init__(self, channels=8):
        super().__init__(
            nn.Conv2d(3, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(channels, channels, 3, bias=False),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.LayerNorm(4 * channels),
            nn.Linear(4 * channels, 4),
        )

    def forward(self, images):
        labels = torch.arange(len(images), device=images.device) % 4
        return F.cross_entropy(super().forward(images), labels)


def train(model, batch, optimizer, steps=3):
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
