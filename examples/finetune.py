"""Fine-tune a pretrained language model with LoRA: an ordinary PyTorch training script."""

import argparse
import json
import time
from pathlib import Path

import peft
import torch
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNKS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="folder for weights.pt and history.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--vocabulary",
        type=int,
        default=151_936,
        help="a smaller one is widened to this (default: Qwen3's)",
    )
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("harbour_log.txt"))
    parser.add_argument("--steps", type=int, help="default: 4, or 12 on a GPU")
    parser.add_argument("--length", type=int, help="default: 1024 tokens, or 4096 on a GPU")
    parser.add_argument(
        "--checkpointing", action="store_true", help="checkpoint each layer, and chunk the loss"
    )
    return parser.parse_args()


def chunked_loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Only one chunk's logits are alive at a time. It sums in another order than stock does."""

    def chunk_sum(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.get_output_embeddings()(hidden).float()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    hidden = model.get_decoder()(input_ids=tokens, use_cache=False).last_hidden_state[0, :-1]
    chunks = zip(hidden.chunk(CHUNKS), tokens[0, 1:].chunk(CHUNKS), strict=True)
    return sum(checkpoint(chunk_sum, *each, use_reentrant=False) for each in chunks) / len(hidden)


def main() -> None:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    length = arguments.length or (4096 if on_gpu else 1024)
    torch.use_deterministic_algorithms(on_gpu)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text()).input_ids)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    if model.config.vocab_size < arguments.vocabulary:
        model.resize_token_embeddings(arguments.vocabulary, mean_resizing=False)
    if arguments.checkpointing:
        model.activation_checkpointing_enable()
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    model.to(device).train()
    optimizer = torch.optim.AdamW(trained.values(), lr=2e-4)

    history = []
    progress = tqdm(range(arguments.steps or (12 if on_gpu else 4)), desc="Fine-tuning")
    for _ in progress:
        start = time.perf_counter()
        # A random window of the text, which wraps around at its end.
        window = torch.randint(len(tokens), (1, 1)) + torch.arange(length)
        batch = tokens[window % len(tokens)].to(device)
        if arguments.checkpointing:
            loss = chunked_loss(model, batch)
        else:
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append({"loss": loss.item(), "seconds": time.perf_counter() - start})
        progress.set_postfix(loss=history[-1]["loss"])

    arguments.output.mkdir(parents=True, exist_ok=True)
    weights = {name: each.detach().cpu() for name, each in trained.items()}
    torch.save(weights, arguments.output / "weights.pt")
    gpu_peak = torch.cuda.max_memory_reserved() if on_gpu else None
    (arguments.output / "history.json").write_text(
        json.dumps({"steps": history, "gpu_peak_bytes": gpu_peak}, indent=2)
    )


if __name__ == "__main__":
    main()
