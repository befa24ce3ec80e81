"""The fine-tuning jobs and the ways to run them, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

PROFILES = ("h100", "pcie4")


class Way(StrEnum):
    """In the order in which they run: ebbtide's budgets come from the peaks before them."""

    STOCK = "stock"
    CHECKPOINTING = "checkpointing"
    CHUNKED = "checkpointing, chunked loss"
    HALF = "ebbtide, half of stock's peak"
    AT_CHECKPOINTING = "ebbtide, checkpointing's peak"
    AT_CHUNKED = "ebbtide, chunked loss's peak"
    ROOMY = "ebbtide, roomy"
    HIDDEN_SWAPS = "ebbtide, swaps that the link can hide"
    # Last, because torch keeps what this pins.
    SAVE_ON_CPU = "save_on_cpu"


EXTRA_WAYS = (Way.ROOMY, Way.HIDDEN_SWAPS, Way.SAVE_ON_CPU)


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Mapping[str, Any]  # For transformers' AutoConfig.for_model.
    batches: Mapping[str, int]  # By profile: the largest power of two that stock fits, or 1.
    length: int = 2048
    changing: bool = False  # Each step then has another length, from half of `length` up.
    lora: bool = False
    by_default: bool = True


def _decoder(
    model_type: str, layers: int, width: int, inner: int, heads: int, words: int, **others: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": min(heads, 8),
        "vocab_size": words,
        "use_cache": False,
        **others,
    }


_QWEN3_0_6B = _decoder("qwen3", 28, 1024, 3072, 16, 151936, head_dim=128, tie_word_embeddings=True)
_LLAMA_1B = _decoder("llama", 16, 2048, 8192, 32, 128256, tie_word_embeddings=True)
_LLAMA_8B = _decoder("llama", 32, 4096, 14336, 32, 128256)

JOBS = {
    "qwen3-0.6b": Job(config=_QWEN3_0_6B, batches={"h100": 8, "pcie4": 2}),
    "llama-1b": Job(config=_LLAMA_1B, batches={"h100": 8, "pcie4": 2}, by_default=False),
    "llama-1b-changing": Job(config=_LLAMA_1B, batches={"h100": 8, "pcie4": 2}, changing=True),
    "llama-8b-lora": Job(config=_LLAMA_8B, batches={"h100": 2, "pcie4": 1}, lora=True),
    # For checking the benchmark itself. A CPU can compute it, and it dwarfs cuBLAS's workspaces.
    "toy": Job(
        config=_decoder("llama", 6, 64, 1024, 2, 512),
        batches={"h100": 64, "pcie4": 64},
        length=128,
        changing=True,
        lora=True,
        by_default=False,
    ),
}
