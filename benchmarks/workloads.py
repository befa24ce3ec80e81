"""The models and batches that are measured, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.cases import GROUPS


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """Random token ids that are their own labels. Each step draws one of `lengths`."""

    lengths: range | tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Images:
    """Random square RGB images with random class labels."""

    size: int


@dataclass(frozen=True, kw_only=True)
class Latents:
    """A diffusion transformer's image tokens, with a prompt. Each step draws one of `lengths`."""

    lengths: range | tuple[int, ...]
    prompt_length: int = 512


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    # A class in `transformers`, `benchmarks.lstm` or, for `Latents`, `diffusers`. Without one, the
    # steps are tiny operators.
    model_class: str | None
    config: Mapping[str, Any] = field(default_factory=dict)
    pretrained: str | None = None  # A name on Hugging Face, in place of `config`.
    lora: Mapping[str, Any] | None = None  # For peft's LoraConfig. Only the adapters then train.
    four_bits: bool = False  # bitsandbytes holds the frozen linear layers.
    inputs: Tokens | Images | Latents | None = None
    batch: int = 1
    ranks: int = 1  # With DDP, and one thread each.
    shards: int = 1  # It is one of that many ranks under FSDP2, whose collectives do nothing.

    # On a device it trains in bfloat16, with fused AdamW and clipping. `batch` is for 24 GB.
    on_device: bool = False
    h100_batch: int | None = None

    cases: tuple[str, ...] = ("quarter", "roomy")  # Unless others are named.
    warmup: int = 2
    steps: int = 5
    compares_bits: bool = True
    by_default: bool = True


def _shape(layers: int, width: int, inner: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        **others,
    }


_LLAMA = _shape(12, 384, 1024, 6, vocab_size=4096)
_WITH_RIVALS = ("stock", "checkpoint", "compile", "quarter", "roomy")

_ON_CPU = (
    Workload(
        name="llama",
        model_class="LlamaForCausalLM",
        config=_LLAMA,
        inputs=Tokens(lengths=(512,)),
        batch=8,
        cases=(*GROUPS["plot"], "checkpoint-peak", *GROUPS["sweep"], *GROUPS["manual"]),
    ),
    Workload(
        name="gpt2",
        model_class="GPT2LMHeadModel",
        inputs=Tokens(lengths=(512,)),
        batch=4,
        cases=(*_WITH_RIVALS, "checkpoint-peak", "share-0.12"),
    ),
    Workload(
        name="resnet50",
        model_class="ResNetForImageClassification",
        config={"num_labels": 1000},
        inputs=Images(size=224),
        batch=32,
        cases=("stock", "compile", "fifth", "quarter", "roomy"),
    ),
    Workload(
        name="vit",
        model_class="ViTForImageClassification",
        config=_shape(12, 384, 1536, 6, num_labels=1000),
        inputs=Images(size=224),
        batch=12,
    ),
    Workload(
        name="bert",
        model_class="BertForMaskedLM",
        config=_shape(12, 384, 1536, 6, vocab_size=4096),
        inputs=Tokens(lengths=range(192, 449, 8)),
        batch=4,
    ),
    Workload(
        name="mixtral",
        model_class="MixtralForCausalLM",
        config={
            **_shape(8, 384, 768, 6, vocab_size=4096, num_key_value_heads=2),
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        inputs=Tokens(lengths=(512,)),
        batch=4,
    ),
    Workload(
        name="llama-310m",
        model_class="LlamaForCausalLM",
        config=_shape(24, 1024, 2816, 16, vocab_size=4096),
        inputs=Tokens(lengths=(512,)),
        steps=4,
    ),
    Workload(
        name="gpt2-lora",
        model_class="GPT2LMHeadModel",
        pretrained="openai-community/gpt2",
        lora={"task_type": "CAUSAL_LM", "fan_in_fan_out": True},
        inputs=Tokens(lengths=(512,)),
        batch=2,
        steps=4,
    ),
    Workload(
        name="llama-ddp",
        model_class="LlamaForCausalLM",
        config=_LLAMA,
        inputs=Tokens(lengths=(512,)),
        batch=4,
        ranks=2,
        steps=4,
    ),
    # Many short turns, so that a burst of noise spoils few of the pairs.
    Workload(name="operators", model_class=None, cases=("hook",), steps=58, compares_bits=False),
    # Its memory is thousands of tensors of 192 to 768 KiB.
    Workload(
        name="lstm",
        model_class="UnrolledLSTM",
        config={"num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 128},
        inputs=Tokens(lengths=(256,)),
        batch=384,
        by_default=False,
    ),
    # With 16 GB of weights, gradients and optimizer state, it is too large for a stock run.
    Workload(
        name="llama-1b",
        model_class="LlamaForCausalLM",
        config=_shape(20, 2048, 5504, 16, vocab_size=4096),
        inputs=Tokens(lengths=(256,)),
        cases=("3GiB",),
        warmup=1,
        steps=3,
        compares_bits=False,
        by_default=False,
    ),
    # Checks the runner in seconds. Too small for a share of its memory to mean anything.
    Workload(
        name="tiny",
        model_class="GPT2LMHeadModel",
        config={"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 128},
        inputs=Tokens(lengths=(16,)),
        batch=2,
        cases=("auto",),
        by_default=False,
    ),
)


def _job(name: str, model_class: str, config: Mapping[str, Any], **others: Any) -> Workload:
    """Its batches are the largest power of two that stock fits on each card, or 1."""
    shared_heads = min(config["num_attention_heads"], 8)
    rivals = ("stock", "checkpoint", "chunked-loss")
    usual: dict[str, Any] = {
        "inputs": Tokens(lengths=(2048,)),
        "batch": 2,
        "h100_batch": 8,
        "cases": (*rivals, "half", "checkpoint-peak", "chunked-loss-peak"),
    }
    return Workload(
        name=name,
        model_class=model_class,
        config={**config, "num_key_value_heads": shared_heads, "use_cache": False},
        on_device=True,
        **{**usual, "warmup": 8, "steps": 6, **others},
    )


def _long_job(name: str, job: Workload, batch: int, length: int, case: str) -> Workload:
    """One whose loss does not fit whole in that case's budget."""
    return replace(
        job,
        name=name,
        inputs=Tokens(lengths=(length,)),
        batch=batch,
        h100_batch=None,
        cases=("chunked-loss", case),
        warmup=5,
        steps=3,
        by_default=False,
    )


_QWEN3 = _shape(28, 1024, 3072, 16, vocab_size=151936, head_dim=128, tie_word_embeddings=True)
_LLAMA_1B = _shape(16, 2048, 8192, 32, vocab_size=128256, tie_word_embeddings=True)
_LLAMA_8B = _shape(32, 4096, 14336, 32, vocab_size=128256)
_LORA = {"r": 16, "target_modules": "all-linear"}

_QWEN3_JOB = _job("qwen3-0.6b", "Qwen3ForCausalLM", _QWEN3)
_LLAMA_8B_JOB = _job(
    "llama-8b-lora", "LlamaForCausalLM", _LLAMA_8B, lora=_LORA, batch=1, h100_batch=2
)


def _against_checkpointing(
    name: str, job: Workload, batch: int, lengths: range | tuple[int, ...], **others: Any
) -> Workload:
    """One of `benchmarks.accelerator.rivals`, which times the steps 4 to 16."""
    assert isinstance(job.inputs, Tokens | Latents)
    usual: dict[str, Any] = {"h100_batch": None, "warmup": 3, "steps": 13, "by_default": False}
    inputs = replace(job.inputs, lengths=lengths)
    return replace(job, name=name, inputs=inputs, batch=batch, **{**usual, **others})


_TINY_LLAMA_JOB = replace(
    _QWEN3_JOB,
    model_class="LlamaForCausalLM",
    config=_shape(22, 2048, 5632, 32, vocab_size=32000, num_key_value_heads=4, use_cache=False),
)
_FLUX_JOB = replace(
    _QWEN3_JOB,
    model_class="FluxTransformer2DModel",
    config={},
    lora={"r": 16, "target_modules": ["to_q", "to_k", "to_v"]},
    inputs=Latents(lengths=()),
    cases=("checkpoint", "11GiB"),
)

_ON_DEVICE = (
    _QWEN3_JOB,
    _job("llama-1b", "LlamaForCausalLM", _LLAMA_1B, by_default=False),
    _job(
        "llama-1b-changing", "LlamaForCausalLM", _LLAMA_1B, inputs=Tokens(lengths=range(1024, 2049))
    ),
    _LLAMA_8B_JOB,
    _long_job("qwen3-0.6b-8x2048", _QWEN3_JOB, 8, 2048, "8GiB"),
    _long_job("qwen3-0.6b-65536", _QWEN3_JOB, 1, 65536, "22.5GiB"),
    _long_job("llama-8b-lora-80000", _LLAMA_8B_JOB, 1, 80000, "22.5GiB"),
    _against_checkpointing("llama-1.1b", _TINY_LLAMA_JOB, 8, (2048,)),
    _against_checkpointing("llama-1.1b-changing", _TINY_LLAMA_JOB, 8, range(1024, 2049)),
    _against_checkpointing("qwen3-0.6b-8192", _QWEN3_JOB, 1, (8192,)),
    _against_checkpointing("llama-8b-lora-4096", _LLAMA_8B_JOB, 1, (4096,)),
    _against_checkpointing("llama-8b-lora-changing", _LLAMA_8B_JOB, 1, range(2048, 4097)),
    _against_checkpointing("llama-8b-qlora", _LLAMA_8B_JOB, 1, (4096,), four_bits=True),
    _against_checkpointing("flux-lora", _FLUX_JOB, 1, (4096,)),
    _against_checkpointing("flux-lora-changing", _FLUX_JOB, 1, range(2048, 4097, 16)),
    _against_checkpointing("llama-8b-fsdp", _LLAMA_8B_JOB, 1, (8192,), lora=None, shards=8),
    # Checks the runner. A CPU can compute it, and it dwarfs cuBLAS's workspaces.
    _job(
        "toy",
        "LlamaForCausalLM",
        _shape(6, 64, 1024, 2, vocab_size=512),
        lora=_LORA,
        inputs=Tokens(lengths=range(64, 129)),
        batch=64,
        h100_batch=64,
        by_default=False,
    ),
)


def workloads(*, on_device: bool) -> dict[str, Workload]:
    return {workload.name: workload for workload in (_ON_DEVICE if on_device else _ON_CPU)}
