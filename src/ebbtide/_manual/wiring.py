"""Tying one layer's loads to the start of another's backward pass."""

from typing import Any

import torch

from ebbtide import _adapter
from ebbtide._torch import autograd, compiler

_ATTRIBUTE = "_ebbtide_wiring"


class Wiring:
    """A layer's part in it. Backward hooks would add nodes to the graph, so it only has forward
    ones, which note the numbers of the layer's nodes."""

    def __init__(self, layer: torch.nn.Module) -> None:
        self.earlier: Wiring | None = None
        self.later: Wiring | None = None
        self._start = 0
        self._nodes: tuple[int, int] | None = None  # Of its last call, until `later` has run.
        self._handles = [
            layer.register_forward_pre_hook(self._before, prepend=True),
            layer.register_forward_hook(self._after),
        ]
        vars(layer)[_ATTRIBUTE] = self

    @staticmethod
    def of(layer: torch.nn.Module) -> "Wiring":
        return vars(layer).get(_ATTRIBUTE) or Wiring(layer)

    @staticmethod
    def remove(layer: torch.nn.Module) -> None:
        if (wiring := vars(layer).pop(_ATTRIBUTE, None)) is None:
            return
        wiring.lead_to(None)
        if wiring.earlier is not None:
            wiring.earlier.lead_to(None)
        for handle in wiring._handles:
            handle.remove()

    def lead_to(self, later: "Wiring | None") -> None:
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
