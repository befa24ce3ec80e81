"""A workload's model, batches and seeded loop, as a user of transformers would write them."""

import contextlib
import hashlib
import importlib
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks import diffusion, lstm, ranks
from benchmarks.accelerator import card, stacks
from benchmarks.cases import WRAPPERS, Technique
from benchmarks.results import Spec
from benchmarks.workloads import Images, Latents, Tokens, Workload

_SEED = 0
_IGNORED = -100
_CHUNK_TOKENS = 1024
_OFFLOADED = (Technique.CHECKPOINTING_OFFLOADED, Technique.CHUNKED_LOSS_OFFLOADED)
_CHUNKED = (Technique.CHUNKED_LOSS, Technique.CHUNKED_LOSS_OFFLOADED)
_CHECKPOINTED = (Technique.CHECKPOINTING, *_CHUNKED, *_OFFLOADED)


def import_dependencies(workload: Workload) -> None:
    """Import all that training needs, so that lazy imports do not count as its growth."""
    importlib.import_module("torch._dynamo")  # Optimizers import it when first constructed.
    if workload.lora is not None:
        importlib.import_module("peft")
    transformers.logging.set_verbosity(logging.ERROR)
    _model_class(workload)


class Loop:
    def __init__(self, spec: Spec, workload: Workload, device: torch.device, session: Any) -> None:
        torch.manual_seed(_SEED)
        self._technique, self._device, self._on_device = spec.technique, device, spec.on_device
        self._model = self._forward = build_model(workload, spec.technique, device)
        if spec.technique == Technique.COMPILE:
            config: Any = importlib.import_module("torch._functorch.config")
            config.activation_memory_budget = 0.25
            self._forward = torch.compile(self._model)
        if workload.ranks > 1:
            self._forward = torch.nn.parallel.DistributedDataParallel(self._forward)
        self._trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, lr=1e-4, fused=spec.on_device or None)
        if spec.length is not None:
            workload = replace(workload, inputs=Tokens(lengths=(spec.length,)))
        self._batches = batches(workload, self._model.config, _batch_size(spec, workload))
        self._losses: list[torch.Tensor] = []

    def step(self) -> float | None:
        """Return the time on a device's clock. On the CPU, the time of the whole turn counts."""
        if not self._on_device:
            return self._train()
        start = card.timestamp()
        self._train()
        return card.seconds_between(start, card.timestamp())

    def digests(self) -> dict[str, str]:
        """A device's model is left out: it takes minutes to hash, and every loss depends on it."""
        losses = {"losses": digest(self._losses)}
        if self._on_device:
            return losses
        return {
            **losses,
            "weights": digest(self._model.parameters()),
            "gradients": digest(weight.grad for weight in self._model.parameters()),
            "buffers": digest(self._model.buffers()),
            "random state": digest([torch.get_rng_state()]),
        }

    def _train(self) -> None:
        # Cleared first, so that the last step's gradients remain to be compared.
        self._optimizer.zero_grad()
        batch = {name: value.to(self._device) for name, value in next(self._batches).items()}
        loss = self._loss(batch)
        loss.backward()
        if self._on_device:
            torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._losses.append(loss.detach().cpu())

    def _loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        if "img_ids" in batch:
            return diffusion.loss(self._model, batch)
        if self._technique in _CHUNKED:
            return chunked_loss(self._model, batch["input_ids"])
        saving: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._technique == Technique.SAVE_ON_CPU:
            saving = torch.autograd.graph.save_on_cpu(True, device_type=self._device.type)
        with saving:
            return self._forward(**{"labels": batch.get("input_ids"), **batch}).loss


def build_model(workload: Workload, technique: str | None, device: torch.device) -> Any:
    model_class = _model_class(workload)
    if workload.pretrained is not None:
        model = model_class.from_pretrained(workload.pretrained)
    elif isinstance(workload.inputs, Latents):
        model = diffusion.build(model_class, workload.config, device)
    elif workload.on_device:
        config = model_class.config_class(**workload.config)
        with torch.device("meta") if workload.four_bits or workload.shards > 1 else device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if workload.four_bits:
            stacks.quantize(model, device)
        if workload.shards > 1:
            stacks.shard(model, workload.shards, device)
    else:
        model = model_class(model_class.config_class(**workload.config))

    if technique in _CHECKPOINTED:
        _enable_checkpointing(model, offload=technique in _OFFLOADED)
    elif technique in WRAPPERS:
        _wrap_layers(model, technique)
    if workload.lora is not None:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(**workload.lora))
    return model.train()


def batches(workload: Workload, config: Any, size: int) -> Iterator[dict[str, torch.Tensor]]:
    # Its own generator, so that a case which draws differently still sees the same batches.
    generator = torch.Generator().manual_seed(_SEED + ranks.own())

    def draw(limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=generator)

    match workload.inputs:
        case Images(size=side):
            while True:
                pixels = torch.rand(size, 3, side, side, generator=generator)
                yield {"pixel_values": pixels, "labels": draw(config.num_labels, size)}
        case Latents(lengths=lengths) as inputs:
            yield from diffusion.batches(inputs, _longest_second(lengths), config, size, generator)
        case Tokens(lengths=lengths) if workload.on_device:
            for length in _longest_second(lengths):
                yield {"input_ids": draw(config.vocab_size, size, length)}
        case Tokens(lengths=lengths):
            while True:
                yield {"input_ids": draw(config.vocab_size, size, lengths[int(draw(len(lengths)))])}


def _longest_second(lengths: Sequence[int]) -> Iterator[int]:
    """So that even a short run has the workload's peak."""
    shorter, pick = lengths[:-1] or lengths, random.Random(_SEED).choices
    yield from pick(shorter)
    yield lengths[-1]
    while True:
        yield from pick(shorter)


def chunked_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The model's own loss, with one chunk's logits alive at a time. It sums in another order."""
    head = model.get_output_embeddings()

    def chunk_sum(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    hidden = model.get_decoder()(input_ids=tokens).last_hidden_state.flatten(0, 1)
    targets = F.pad(tokens[:, 1:], (0, 1), value=_IGNORED).flatten()
    chunks = zip(hidden.split(_CHUNK_TOKENS), targets.split(_CHUNK_TOKENS), strict=True)
    sums = [checkpoint(chunk_sum, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum() / tokens[:, 1:].numel()


def digest(tensors: Iterable[torch.Tensor | None]) -> str:
    """A hash of their bits. It shares no code with ebbtide, whose results it judges."""
    result = hashlib.sha256()
    for tensor in tensors:
        if tensor is None:
            result.update(b"None")
            continue
        result.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        # NumPy gets a short-lived copy: exporting the original would hold it in memory.
        copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        result.update(copy.reshape(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()


def _model_class(workload: Workload) -> Any:
    assert workload.model_class is not None
    if isinstance(workload.inputs, Latents):
        return getattr(importlib.import_module("diffusers"), workload.model_class)
    return getattr(lstm, workload.model_class, None) or getattr(transformers, workload.model_class)


def _enable_checkpointing(model: Any, *, offload: bool) -> None:
    """Non-reentrant, by each of these names."""
    if isinstance(model, transformers.PreTrainedModel):
        # transformers is renaming this method.
        enable = getattr(
            model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
        )
        enable(**{"offload": True} if offload else {})
    else:
        model.enable_gradient_checkpointing(_checkpoint_offloaded if offload else None)


def _checkpoint_offloaded(layer: torch.nn.Module, *inputs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return checkpoint(layer, *inputs, use_reentrant=False)


def _batch_size(spec: Spec, workload: Workload) -> int:
    own = workload.batch
    if workload.h100_batch is not None and (spec.profile or card.profile()) == "h100":
        own = workload.h100_batch
    return spec.batch or (max(own // 2, 1) if spec.half_batch else own)


def _wrap_layers(model: Any, wrapper: str) -> None:
    layers = stacks.layers_of(model)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no layers for {wrapper} to go around")
    wrap = getattr(importlib.import_module("ebbtide"), wrapper)
    for name, layer in layers:
        model.set_submodule(name, wrap(layer))
    if wrapper == Technique.CHECKPOINT_WRAPPER:
        # A replay would append to the cache again. The model's own checkpointing turns it off too.
        model.config.use_cache = False
