"""One job's model, batches and training loop, as a user of transformers would write them."""

import contextlib
import random
from collections.abc import Iterator

import torch
import transformers
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.accelerator.jobs import Job, Way

_IGNORED = -100
_CHUNK_TOKENS = 1024


def build_model(job: Job, way: Way, device: torch.device) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(**job.config)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if way in (Way.CHECKPOINTING, Way.CHUNKED):
        # transformers is renaming this method. By either name it is non-reentrant.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if job.lora:
        import peft  # It takes seconds, which the other jobs are spared.

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train()


def lengths(job: Job, steps: int) -> list[int]:
    """The longest comes second, so that even a short run's peak is the job's."""
    if not job.changing:
        return [job.length] * steps
    drawn = random.Random(0).choices(range(job.length // 2, job.length), k=steps)
    return [drawn[0], job.length, *drawn[1:]][:steps]


def chunked_loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """The model's own loss, with one chunk's logits alive at a time. It sums in another order."""
    head = model.get_output_embeddings()

    def chunk_sum(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    hidden = model.get_decoder()(input_ids=tokens).last_hidden_state.flatten(0, 1)
    targets = F.pad(tokens[:, 1:], (0, 1), value=_IGNORED).flatten()
    chunks = zip(hidden.split(_CHUNK_TOKENS), targets.split(_CHUNK_TOKENS), strict=True)
    sums = [checkpoint(chunk_sum, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum() / tokens[:, 1:].numel()


def train(job: Job, way: Way, device: torch.device, batch: int, steps: int) -> Iterator[str]:
    """Yields once the model is built, and then the bits of each step's loss."""
    torch.manual_seed(0)
    model = build_model(job, way, device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    generator = torch.Generator().manual_seed(0)
    saving = contextlib.nullcontext()
    if way is Way.SAVE_ON_CPU:
        saving = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=device.type)
    yield ""

    for length in lengths(job, steps):
        tokens = torch.randint(job.config["vocab_size"], (batch, length), generator=generator)
        tokens = tokens.to(device)
        with saving:
            if way is Way.CHUNKED:
                loss = chunked_loss(model, tokens)
            else:
                loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach().cpu().numpy().tobytes().hex()
