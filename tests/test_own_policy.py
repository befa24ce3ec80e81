"""What a planner of the program's own is told, and the example that goes by it."""

import contextlib
import runpy

import torch
from support import TESTS, MiB, check_against_stock
from torch import nn

import ebbtide
from ebbtide import planning


def layers(count, width=256):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(count)
        )
    )


def test_a_planner_and_a_saved_trace_know_each_storage_and_operator(tmp_path):
    traces = []

    @ebbtide.skip_offload
    def route_tokens(x):
        return x.sin()

    def planner(trace, limits):
        traces.append(trace)
        return planning.Plan()

    model = layers(2).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.closing(ebbtide.Session("64GiB", device="cpu", planner=planner)) as session:
        with session:
            for _ in range(2):
                for _ in range(2):
                    route_tokens(model(torch.ones(512, 256, dtype=torch.bfloat16))).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        session.save_trace(tmp_path / "step.json")
    for trace in (traces[-1], planning.load_trace(tmp_path / "step.json").trace):
        described = {(each.kind, each.dtype, each.shape) for each in trace.storages}
        assert {
            ("weight", "bfloat16", (1024, 256)),
            ("gradient", "bfloat16", (1024, 256)),
            ("optimizer", "bfloat16", (256, 1024)),
            ("activation", "bfloat16", (512, 1024)),
        } <= described
        places = {
            (op.name, op.phase, op.module, op.micro_batch, op.chunk) for op in trace.operators
        }
        assert {
            ("aten::gelu", "forward", "Sequential.1.1", 0, 0),
            ("aten::gelu_backward", "backward", "Sequential.0.1", 1, 0),
            ("aten::sqrt", "optimizer", None, None, None),
        } <= places
        assert [op.name for op in trace.operators].count("route_tokens") == 4


def test_the_example_swaps_only_the_first_layers_activations():
    first_layers = runpy.run_path(TESTS.parent / "examples" / "layer_policy.py")["first_layers"]
    swapped = []

    def planner(trace, limits):
        plan = first_layers(trace, limits)
        swapped[:] = [trace.operators[trace.storages[each.storage].born] for each in plan.swaps]
        return plan

    def program():
        model = layers(12)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(2048, 256)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters())

    stats = check_against_stock(program, 160 * MiB, planner=planner)
    numbers = {int(operator.module.split(".")[1]) for operator in swapped if operator.module}
    assert numbers == set(range(len(numbers))) and 3 < len(numbers) < 12
    assert stats.last_step.swapped_out_bytes >= 16 * MiB * len(numbers)
