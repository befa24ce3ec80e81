"""What the recipes share. None of them knows of ebbtide."""

import argparse
from pathlib import Path
from typing import Any

import torch

TEXT = Path(__file__).resolve().parents[1] / "harbour_log.txt"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("output", help="a folder for the adapter")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="in tokens")
    return parser.parse_args()


def passages() -> list[str]:
    """Put your own data here. These differ in length, and so do their batches."""
    words = TEXT.read_text().split() * 8
    return [" ".join(words[start : start + 40 + start]) for start in range(0, 1280, 20)]


def trainer_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """TRL checkpoints by default. Under a budget, that only costs time."""
    on_gpu = torch.cuda.is_available()
    return {
        "output_dir": arguments.output,
        "max_steps": arguments.steps,
        "per_device_train_batch_size": arguments.batch,
        "learning_rate": 2e-4,
        "activation_checkpointing": False,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
