"""Fine-tune a pretrained language model on a text file: an ordinary PyTorch training script."""

import argparse
import json
import time
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2LMHeadModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="folder for weights.pt and history.json")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 name or folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("harbour_log.txt"))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text()).input_ids)
    model = GPT2LMHeadModel.from_pretrained(arguments.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    history = []
    progress = tqdm(range(arguments.steps), desc="Fine-tuning", unit="step")
    for _ in progress:
        start = time.perf_counter()
        # Random windows of the text, which wrap around at its end.
        offsets = torch.randint(len(tokens), (arguments.batch, 1))
        batch = tokens[(offsets + torch.arange(arguments.length)) % len(tokens)]
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append({"loss": loss.item(), "seconds": time.perf_counter() - start})
        progress.set_postfix(loss=history[-1]["loss"])

    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), arguments.output / "weights.pt")
    (arguments.output / "history.json").write_text(json.dumps(history, indent=2))


if __name__ == "__main__":
    main()
