"""Synthetic training steps, for measuring the planner without a model."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ebbtide.planning import Operator, Storage, Trace

MiB = 2**20

# Roughly a small processor's: bytes a second of a pointwise operator, and FLOP/s of a product.
_STREAM_SPEED = 4e9
_PRODUCT_SPEED = 100e9


def transformer_trace(operators: int) -> Trace:
    """A step of a Llama-like model with AdamW, with as many layers as give about `operators`."""
    one, two = (len(_transformer(layers).operators) for layers in (1, 2))
    return _transformer(max(1, 1 + round((operators - one) / (two - one))))


def small_trace(seed: int) -> Trace:
    """Forward and backward of a chain, or for an odd seed of residual blocks.

    Nothing outlives the step or is changed in place. The weights are `fixed_bytes`.
    """
    draw, tape = random.Random(seed), _Tape()

    def layer(x: int, size: int | None = None) -> int:
        size = size or draw.randint(4, 32) * MiB
        kind = draw.choices(["product", "activation", "scale"], weights=[4, 3, 1])[0]
        seconds = draw.uniform(6e-3, 20e-3) if kind == "product" else draw.uniform(1e-3, 4e-3)
        saves_output = kind == "activation" and draw.random() < 0.5
        saves = [] if kind == "scale" or saves_output else [x]
        return tape.apply(kind, [x], size, seconds, saves=saves, saves_output=saves_output)

    width = draw.randint(8, 16) * MiB
    x = tape.apply("embedding", [], width, draw.uniform(1e-3, 4e-3))
    if seed % 2:
        for _ in range(draw.randint(3, 5)):
            inner = x
            for _ in range(draw.randint(1, 2)):
                inner = layer(inner)
            x = tape.add(x, layer(inner, width))
    else:
        for _ in range(draw.randint(7, 17)):
            x = layer(x)
    tape.backward(x)

    trace = tape.trace()
    operators = [
        replace(operator, scratch_bytes=draw.choice([0, 0, 0, 4]) * MiB, fixed_bytes=16 * MiB)
        for operator in trace.operators
    ]
    return replace(trace, operators=operators)


def roomy_peak(trace: Trace) -> int:
    """The most memory in use when everything is kept."""
    count = len(trace.operators)
    changes = [0] * (count + 1)
    for storage in trace.storages:
        changes[storage.born or 0] += storage.size
        changes[count if storage.freed is None else storage.freed] -= storage.size
    live = itertools.accumulate(changes[:count])
    return max(
        size + operator.scratch_bytes + operator.fixed_bytes
        for size, operator in zip(live, trace.operators, strict=True)
    )


def largest_need(trace: Trace) -> int:
    """The most memory that one operator needs by itself. No plan gets below it."""
    return max(
        sum(trace.storages[index].size for index in {*op.reads, *op.writes, *op.creates})
        + op.scratch_bytes
        + op.fixed_bytes
        for op in trace.operators
    )


def _transformer(layers: int) -> Trace:
    tokens, length, width, inner_width = 4096, 512, 384, 1024
    tape = _Tape()

    def linear(x: int, columns: int) -> int:
        rows = tape.size(x) // (4 * tokens)
        weight = tape.parameter(4 * rows * columns)
        seconds = 2 * tokens * rows * columns / _PRODUCT_SPEED
        return tape.apply("mm", [x, weight], 4 * tokens * columns, seconds, saves=[x, weight])

    def pointwise(name: str, *inputs: int, saves: bool = True) -> int:
        size = tape.size(inputs[0])
        return tape.apply(name, inputs, size, size / _STREAM_SPEED, saves=inputs if saves else ())

    def norm(x: int) -> int:
        return pointwise("mul", pointwise("rms_norm", x), saves=False)

    x = tape.apply("embedding", [], 4 * tokens * width, 1e-3)
    for _ in range(layers):
        normed = norm(x)
        q, k, v = (linear(normed, width) for _ in range(3))
        qkv = [pointwise("rotate", q, saves=False), pointwise("rotate", k, saves=False), v]
        seconds = 4 * tokens * length * width / _PRODUCT_SPEED
        mixed = tape.apply("attention", qkv, tape.size(v), seconds, saves=qkv, saves_output=True)
        x = tape.add(x, linear(pointwise("clone", mixed, saves=False), width))

        normed = norm(x)
        gate = pointwise("silu", linear(normed, inner_width))
        x = tape.add(x, linear(pointwise("mul", gate, linear(normed, inner_width)), width))
    tape.update(tape.backward(norm(x)))
    return tape.trace()


@dataclass(frozen=True, kw_only=True)
class _Node:
    """What backward needs to know of a forward operator."""

    name: str
    inputs: Sequence[int]
    output: int
    saved: Sequence[int] = ()
    seconds: float | None = None  # For each input. None if the gradient is passed on as it is.


class _Tape:
    """Records forward operators, and derives their backward pass as autograd would."""

    def __init__(self) -> None:
        self._operators: list[Operator] = []
        self._storages: list[Storage] = []
        self._nodes: list[_Node] = []

    def size(self, storage: int) -> int:
        return self._storages[storage].size

    def parameter(self, size: int) -> int:
        self._storages.append(Storage(size=size))
        return len(self._storages) - 1

    def apply(
        self,
        name: str,
        inputs: Sequence[int],
        size: int,
        seconds: float,
        *,
        saves: Sequence[int] = (),
        saves_output: bool = False,
    ) -> int:
        output = self._create(name, inputs, size, seconds, is_forward=True)
        saved = [*saves, output] if saves_output else saves
        self._nodes.append(
            _Node(name=name, inputs=inputs, output=output, saved=saved, seconds=seconds)
        )
        return output

    def add(self, left: int, right: int) -> int:
        output = self._sum(left, right, is_forward=True)
        self._nodes.append(_Node(name="add", inputs=[left, right], output=output))
        return output

    def backward(self, output: int) -> dict[int, int]:
        """Return each parameter's gradient."""
        size = self.size(output)
        gradients = {output: self._create("loss", [output], size, size / _STREAM_SPEED)}
        for node in reversed(self._nodes):
            upstream = gradients.pop(node.output)
            for source in node.inputs:
                part = upstream
                if node.seconds is not None:
                    reads = [upstream, *node.saved]
                    name = f"{node.name}_backward"
                    part = self._create(name, reads, self.size(source), node.seconds)
                earlier = gradients.get(source)
                gradients[source] = part if earlier is None else self._sum(earlier, part)
        return gradients

    def update(self, gradients: dict[int, int]) -> None:
        for weight, gradient in sorted(gradients.items()):
            size = self.size(weight)
            mean, variance = self.parameter(size), self.parameter(size)
            self._change("lerp_", mean, [gradient])
            self._change("addcmul_", variance, [gradient])
            root = self._create("sqrt", [variance], size, size / _STREAM_SPEED)
            self._change("addcdiv_", weight, [mean, root])

    def trace(self) -> Trace:
        """What the step makes is freed after its last use."""
        ends = {
            storage: index + 1
            for index, operator in enumerate(self._operators)
            for storage in (*operator.reads, *operator.writes, *operator.creates)
        }
        storages = [
            storage if storage.born is None else replace(storage, freed=ends[index])
            for index, storage in enumerate(self._storages)
        ]
        return Trace(operators=self._operators, storages=storages)

    def _sum(self, left: int, right: int, *, is_forward: bool = False) -> int:
        size = self.size(left)
        return self._create("add", [left, right], size, size / _STREAM_SPEED, is_forward=is_forward)

    def _create(
        self,
        name: str,
        reads: Sequence[int],
        size: int,
        seconds: float,
        *,
        is_forward: bool = False,
    ) -> int:
        index = len(self._storages)
        self._storages.append(Storage(size=size, born=len(self._operators), droppable=is_forward))
        self._operators.append(
            Operator(
                name=name,
                seconds=seconds,
                reads=tuple(reads),
                creates=(index,),
                replay_seconds=seconds if is_forward else None,
            )
        )
        return index

    def _change(self, name: str, target: int, reads: Sequence[int]) -> None:
        seconds = self.size(target) / _STREAM_SPEED
        self._operators.append(
            Operator(name=name, seconds=seconds, reads=tuple(reads), writes=(target,))
        )
