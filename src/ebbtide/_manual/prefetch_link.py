"""Prefetching one layer's tensors when the backward pass of the next layer starts."""

from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._torch import autograd, compiler

_ATTRIBUTE = "_ebbtide_prefetch_link"


class PrefetchLink:
    """One layer's links to the layers before and after it.

    Backward hooks would add nodes to the graph, so forward hooks note the numbers of the layer's
    autograd nodes, and the engine watches for those.
    """

    def __init__(self, layer: torch.nn.Module) -> None:
        self.earlier: PrefetchLink | None = None
        self.later: PrefetchLink | None = None
        self._start = 0
        self._nodes: tuple[int, int] | None = None  # Of its last call, until `later` has run.
        self._handles = [
            layer.register_forward_pre_hook(self._before, prepend=True),
            layer.register_forward_hook(self._after),
        ]
        vars(layer)[_ATTRIBUTE] = self

    @staticmethod
    def of(layer: torch.nn.Module) -> "PrefetchLink":
        return vars(layer).get(_ATTRIBUTE) or PrefetchLink(layer)

    @staticmethod
    def remove(layer: torch.nn.Module) -> None:
        if (link := vars(layer).pop(_ATTRIBUTE, None)) is None:
            return
        link.link_to(None)
        if link.earlier is not None:
            link.earlier.link_to(None)
        for handle in link._handles:
            handle.remove()

    def link_to(self, later: "PrefetchLink | None") -> None:
        if self.later is not None:
            self.later.earlier = None
        if later is not None and later.earlier is not None:
            later.earlier.later = None
        self.later = later
        if later is not None:
            later.earlier = self

    @compiler.not_compiled
    def _before(self, *_: Any) -> None:
        self._start = autograd.next_node()

    @compiler.not_compiled
    def _after(self, *_: Any) -> None:
        if autograd.in_backward() or autograd.next_node() == self._start:
            return
        self._nodes = (self._start, autograd.next_node() - 1)
        if self.earlier is not None and self.earlier._nodes is not None:
            _adapter.load().call_from_here(*self.earlier._nodes)
            self.earlier._nodes = None
