"""The models and batches that are measured, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """Random token ids that are their own labels. Each step draws one of `lengths`."""

    batch: int
    lengths: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Images:
    """Random square RGB images with random class labels."""

    batch: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    model_class: str  # A name in `transformers`, or in `benchmarks.lstm`.
    config: Mapping[str, Any] = field(default_factory=dict)
    inputs: Tokens | Images
    pretrained: str | None = None  # A name on Hugging Face. Only LoRA adapters are then trained.
    ranks: int = 1  # With DDP, and one thread each.
    has_checkpointing: bool = True
    steps_vary: bool = False
    by_default: bool = True


_LLAMA = {
    "num_hidden_layers": 12,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "vocab_size": 4096,
}

_ALL = (
    Workload(
        name="llama",
        model_class="LlamaForCausalLM",
        config=_LLAMA,
        inputs=Tokens(batch=8, lengths=(512,)),
    ),
    Workload(name="gpt2", model_class="GPT2LMHeadModel", inputs=Tokens(batch=4, lengths=(512,))),
    Workload(
        name="resnet50",
        model_class="ResNetForImageClassification",
        config={"num_labels": 1000},
        inputs=Images(batch=32, size=224),
        has_checkpointing=False,
    ),
    Workload(
        name="vit",
        model_class="ViTForImageClassification",
        config={
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_attention_heads": 6,
            "num_labels": 1000,
        },
        inputs=Images(batch=12, size=224),
    ),
    Workload(
        name="bert",
        model_class="BertForMaskedLM",
        config={
            "num_hidden_layers": 12,
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_attention_heads": 6,
            "vocab_size": 4096,
        },
        inputs=Tokens(batch=4, lengths=tuple(range(192, 449, 8))),
        steps_vary=True,
    ),
    Workload(
        name="mixtral",
        model_class="MixtralForCausalLM",
        config={
            "num_hidden_layers": 8,
            "hidden_size": 384,
            "intermediate_size": 768,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "vocab_size": 4096,
        },
        inputs=Tokens(batch=4, lengths=(512,)),
        steps_vary=True,
    ),
    Workload(
        name="llama-310m",
        model_class="LlamaForCausalLM",
        config={
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "intermediate_size": 2816,
            "num_attention_heads": 16,
            "vocab_size": 4096,
        },
        inputs=Tokens(batch=1, lengths=(512,)),
    ),
    Workload(
        name="gpt2-lora",
        model_class="GPT2LMHeadModel",
        pretrained="openai-community/gpt2",
        inputs=Tokens(batch=2, lengths=(512,)),
    ),
    Workload(
        name="llama-ddp",
        model_class="LlamaForCausalLM",
        config=_LLAMA,
        inputs=Tokens(batch=4, lengths=(512,)),
        ranks=2,
    ),
    # Too large for a stock run beside it. See `benchmarks.large`.
    Workload(
        name="llama-1b",
        model_class="LlamaForCausalLM",
        config={
            "num_hidden_layers": 20,
            "hidden_size": 2048,
            "intermediate_size": 5504,
            "num_attention_heads": 16,
            "vocab_size": 4096,
        },
        inputs=Tokens(batch=1, lengths=(256,)),
        by_default=False,
    ),
    # Its memory is thousands of tensors of 192 to 768 KiB.
    Workload(
        name="lstm",
        model_class="UnrolledLSTM",
        config={"num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 128},
        inputs=Tokens(batch=384, lengths=(256,)),
        has_checkpointing=False,
        by_default=False,
    ),
    # Checks the harness in seconds. Too small for a share of its memory to mean anything.
    Workload(
        name="tiny",
        model_class="GPT2LMHeadModel",
        config={
            "n_layer": 1,
            "n_embd": 32,
            "n_head": 2,
            "vocab_size": 128,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        inputs=Tokens(batch=2, lengths=(16,)),
        by_default=False,
    ),
)

WORKLOADS = {workload.name: workload for workload in _ALL}
