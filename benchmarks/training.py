"""A seeded training loop for a workload."""

import importlib
import logging
from typing import Any

import torch
import transformers

from benchmarks import lstm, ranks
from benchmarks.workloads import Images, Workload

_SEED = 0


def import_model_class(workload: Workload) -> Any:
    """Import all that training needs, so that lazy imports do not count as its growth."""
    importlib.import_module("torch._dynamo")  # Optimizers import it when first constructed.
    if workload.pretrained is not None:
        importlib.import_module("peft")
    transformers.logging.set_verbosity(logging.ERROR)
    return getattr(lstm, workload.model_class, None) or getattr(transformers, workload.model_class)


def _build(model_class: Any, workload: Workload) -> Any:
    if workload.pretrained is None:
        return model_class(model_class.config_class(**workload.config))
    peft = importlib.import_module("peft")
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(model_class.from_pretrained(workload.pretrained), adapters)


def _wrap_layers(model: Any, wrapper: str) -> None:
    wrap = getattr(importlib.import_module("ebbtide"), wrapper)
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.GradientCheckpointingLayer):
            model.set_submodule(name, wrap(module))
    if wrapper == "checkpoint_wrapper":
        # A replay would append to the cache again. The model's own checkpointing turns it off too.
        model.config.use_cache = False


class Training:
    def __init__(
        self,
        workload: Workload,
        *,
        wrapper: str | None,
        checkpointing: bool,
        activation_memory_budget: float | None,
    ) -> None:
        torch.manual_seed(_SEED)
        model_class = import_model_class(workload)
        self.model = _build(model_class, workload).train()
        if wrapper is not None:
            _wrap_layers(self.model, wrapper)
        if checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self._forward = self.model
        if activation_memory_budget is not None:
            config: Any = importlib.import_module("torch._functorch.config")
            config.activation_memory_budget = activation_memory_budget
            self._forward = torch.compile(self.model)
        if workload.ranks > 1:
            self._forward = torch.nn.parallel.DistributedDataParallel(self._forward)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=1e-4)
        self._inputs = workload.inputs
        # Its own generator, so that a case which draws differently still sees the same batches.
        self._data = torch.Generator().manual_seed(_SEED + ranks.own())

    def step(self) -> float:
        # Cleared first, so that the last step's gradients remain to be compared.
        self._optimizer.zero_grad()
        loss = self._forward(**self._next_batch()).loss
        loss.backward()
        value = float(loss.detach())
        self._optimizer.step()
        return value

    def _next_batch(self) -> dict[str, torch.Tensor]:
        inputs, config = self._inputs, self.model.config
        if isinstance(inputs, Images):
            pixels = torch.rand(inputs.batch, 3, inputs.size, inputs.size, generator=self._data)
            return {"pixel_values": pixels, "labels": self._draw(config.num_labels, inputs.batch)}
        length = inputs.lengths[int(self._draw(len(inputs.lengths)))]
        ids = self._draw(config.vocab_size, inputs.batch, length)
        return {"input_ids": ids, "labels": ids}

    def _draw(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=self._data)
