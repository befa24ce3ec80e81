"""Small models of several families, and a training loop. Nothing here loads the engine."""

import torch
from torch import nn

from ebbtide._torch.digest import digest as digest


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(512, 128)
        self.lstm = nn.LSTM(128, 128, batch_first=True)
        self.gru = nn.GRU(128, 256, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(256, 512)

    def forward(self, tokens):
        return self.head(self.gru(self.lstm(self.embedding(tokens))[0])[0]).logsumexp(-1).mean()


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(128, 4, 2, 2, 512, batch_first=True)

    def forward(self, source):
        return self.transformer(source, source.flip(1)).square().mean()


class Experts(nn.Module):
    """Each expert gets another number of tokens in every step, and may get none."""

    def __init__(self):
        super().__init__()
        self.routers = nn.ModuleList(nn.Linear(128, 4) for _ in range(4))
        self.layers = nn.ModuleList(
            nn.ModuleList(mlp(128, 512, 1) for _ in range(4)) for _ in range(4)
        )

    def forward(self, x):
        for router, experts in zip(self.routers, self.layers, strict=True):
            weight, choice = router(x).softmax(-1).max(-1)
            mixed = torch.zeros_like(x)
            for number, expert in enumerate(experts):
                rows = (choice == number).nonzero().flatten()
                if len(rows):
                    mixed.index_add_(0, rows, expert(x[rows]) * weight[rows, None])
            x = x + mixed
        return x.square().mean()


class Scored(nn.Module):
    def __init__(self, body, score=lambda body, x: body(x).square().mean()):
        super().__init__()
        self.body = body
        self.score = score

    def forward(self, x):
        return self.score(self.body, x)


def mlp(width, hidden, depth):
    layers = []
    for _ in range(depth):
        layers += [nn.Linear(width, hidden), nn.GELU(), nn.Dropout(0.1), nn.Linear(hidden, width)]
    return nn.Sequential(*layers)


def convolutional():
    layers = [nn.Conv2d(3, 32, 3, padding=1)]
    for _ in range(10):
        layers += [nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.Conv2d(32, 32, 3, padding=1)]
    return Scored(nn.Sequential(*layers, nn.MaxPool2d(2)))


def language_model(family, **config):
    import transformers

    config = transformers.AutoConfig.for_model(family, vocab_size=512, **config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return Scored(model, lambda body, tokens: body(tokens, labels=tokens).loss)


def resnet():
    import transformers

    config = transformers.ResNetConfig(hidden_sizes=[64, 128, 256, 512], embedding_size=16)
    return Scored(transformers.ResNetModel(config), lambda body, x: body(x).pooler_output.std())


def tokens(*shape):
    return lambda: torch.randint(512, shape)


def noise(*shape):
    return lambda: torch.randn(shape)


_LLAMA = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}

# For each, a model and its batches. Their activations need 100 MiB or more.
FAMILIES = {
    "perceptron": (lambda: Scored(mlp(256, 1024, 8)), noise(1024, 256)),
    "convolutional": (convolutional, noise(16, 3, 48, 48)),
    "recurrent": (Recurrent, tokens(128, 32)),
    "encoder-decoder": (EncoderDecoder, noise(16, 128, 128)),
    "experts": (Experts, noise(4096, 128)),
    "llama": (lambda: language_model("llama", num_hidden_layers=6, **_LLAMA), tokens(8, 256)),
    "gpt2": (lambda: language_model("gpt2", n_layer=4, n_embd=128, n_head=4), tokens(8, 128)),
    "resnet": (resnet, noise(16, 3, 128, 128)),
}


def train(model, batch, steps=3, optimizer=None):
    """Returns everything that training changes."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(batch())
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    gradients = [parameter.grad for parameter in model.parameters()]
    return [*losses, *model.state_dict().values(), *gradients, torch.get_rng_state()]


def train_family(name, steps=3):
    torch.manual_seed(0)
    build, batch = FAMILIES[name]
    return train(build(), batch, steps)
