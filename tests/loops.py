"""Loops without gradients, for any device."""

import torch


def language_model(device="cpu", *, width=512, layers=8, dtype=torch.float32):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).to(dtype)


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def generate(model, tokens, on_token=lambda: None):
    def note(_, scores):
        on_token()
        return scores

    prompt = torch.arange(16, device=model.device).view(2, 8)
    return model.eval().generate(
        prompt, min_new_tokens=tokens, max_new_tokens=tokens, logits_processor=[note]
    )


def train_once(model, optimizer):
    batch = torch.arange(128, device=model.device).view(2, 64)
    model.train()(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
