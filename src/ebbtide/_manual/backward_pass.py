"""The checks and clean-ups that replays put off until their backward pass ends."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ebbtide._manual import replay_check
from ebbtide._manual.replay_check import Comparison
from ebbtide._torch import autograd


class BackwardPass:
    """Autograd's callback owns it, so it dies with a pass that fails."""

    def __init__(self) -> None:
        self._comparisons: list[Comparison] = []
        self._cleanups: list[Callable[[], None]] = []
        self._held: dict[int, tuple[int, list[Callable[[], object]]]] = {}  # By thread.

    def check_later(self, comparison: Comparison) -> None:
        _guard_optimizers()
        self._comparisons.append(comparison)

    def at_end(self, cleanup: Callable[[], None]) -> None:
        self._cleanups.append(cleanup)

    def after_node(self, node: Any, release: Callable[[], object]) -> None:
        """Call ``release`` once another node reads a tensor. This one may still read again."""
        thread, number = threading.get_ident(), autograd.node_number(node)
        if (held := self._held.get(thread)) is None or held[0] != number:
            for each in held[1] if held else ():
                each()
            held = self._held[thread] = (number, [])
        held[1].append(release)

    def check(self) -> None:
        comparisons, self._comparisons = self._comparisons, []
        replay_check.compare_on_devices(comparisons)

    def end(self) -> None:
        for release in [each for _, held in self._held.values() for each in held] + self._cleanups:
            release()
        self._held, self._cleanups = {}, []
        self.check()


_passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()


def current() -> BackwardPass | None:
    if not autograd.in_backward():
        return None
    if (found := _passes.get(number := autograd.backward_number())) is None:
        # Two devices' threads may each make one. Both end, so that is harmless.
        found = _passes[number] = BackwardPass()
        autograd.after_backward(found.end)
    return found


@functools.cache
def _guard_optimizers() -> None:
    """An optimizer that steps in a gradient's hook does not wait for the end of the pass."""

    def check(*_: object) -> None:
        if not torch.compiler.is_compiling() and (found := _passes.get(autograd.backward_number())):
            found.check()

    register_optimizer_step_pre_hook(check)
