"""A policy of MindSpeed's kind, as a `planner`: it goes by layer and by kind of tensor.

It swaps the activations of the first layers, as many of them as it takes, and loads each one a
layer ahead of its backward pass. Weights, gradients and the optimizer's state stay.
"""

import re

from ebbtide import planning

LEAST_SIZE = 1 << 20  # MindSpeed's tensor_size_filter.


def layer_of(operator: planning.Operator) -> int | None:
    """From a module's name, such as `LlamaForCausalLM.model.layers.3.mlp`."""
    number = re.search(r"\.(\d+)(\.|$)", operator.module or "")
    return int(number[1]) if number else None


def swaps_by_layer(trace: planning.Trace) -> dict[int, list[planning.Swap]]:
    uses: dict[int, list[int]] = {}
    backward_starts: dict[tuple[int | None, int | None], int] = {}
    for at, operator in enumerate(trace.operators):
        for index in {*operator.reads, *operator.writes, *operator.creates}:
            uses.setdefault(index, []).append(at)
        if operator.phase == "backward":
            backward_starts.setdefault((operator.micro_batch, layer_of(operator)), at)

    swaps: dict[int, list[planning.Swap]] = {}
    for index, storage in enumerate(trace.storages):
        if storage.kind != "activation" or storage.size < LEAST_SIZE or not storage.movable:
            continue
        forward = [at for at in uses.get(index, []) if trace.operators[at].phase == "forward"]
        needed = [at for at in uses.get(index, []) if forward and at > forward[-1]]
        if not needed or (layer := layer_of(maker := trace.operators[forward[0]])) is None:
            continue
        out_at = forward[-1] + 1
        in_at = min(backward_starts.get((maker.micro_batch, layer + 1), needed[0]), needed[0])
        if out_at < in_at:
            swaps.setdefault(layer, []).append(
                planning.Swap(storage=index, out_at=out_at, in_at=in_at)
            )
    return swaps


def first_layers(trace: planning.Trace, limits: planning.Limits) -> planning.Plan:
    """Pass this as `ebbtide.enable(planner=first_layers)`."""
    plan = planning.Plan()
    for _, swaps in sorted(swaps_by_layer(trace).items()):
        if planning.simulate(trace, limits, plan).peak_bytes <= limits.memory_bytes:
            break
        plan = planning.Plan(swaps=(*plan.swaps, *swaps))
    return plan
