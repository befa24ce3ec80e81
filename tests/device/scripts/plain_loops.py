"""Training loops as people write them for a GPU. They know nothing of ebbtide.

Each prints its losses, and then the most memory that torch reserved.
"""

import sys

import torch
from torch import nn


def train(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(4):
        loss = loss_of(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())


def eager_attention():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=6,
        num_attention_heads=8,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager"
        )

    def loss_of(step):
        tokens = torch.randint(4096, (2, 1024 - 77 * step), device="cuda")
        return model(input_ids=tokens, labels=tokens).loss

    train(model, loss_of)


def compiled():
    blocks = [nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.GELU()) for _ in range(16)]
    model = nn.Sequential(*blocks).cuda()
    for block in model:
        block.compile()
    train(model, lambda _: model(torch.randn(8192, 1024, device="cuda")).mean())


torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
torch.manual_seed(0)
{"eager_attention": eager_attention, "compiled": compiled}[sys.argv[1]]()
print(torch.cuda.max_memory_reserved())
