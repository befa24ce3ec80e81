"""Seeded random training programs, and bad planners to run them under."""

import ctypes
import dataclasses
import itertools
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from support import blocks_forced
from torch.nn import functional

from ebbtide import PlanError, planning

SIDE = 384


@dataclasses.dataclass
class Value:
    tensor: torch.Tensor
    saved: list  # Shared by the views of one storage; not empty once autograd needs its bytes.


# Each with whether autograd saves its inputs, and its result.
FUNCTIONS = [
    (lambda x, y: x + y, False, False),
    (lambda x, y: x - 0.25, False, False),
    (lambda x, y: torch.cat([x[::2], y[1::2]]), False, False),
    (lambda x, y: x * y.sum(0).cos(), True, False),
    (lambda x, y: (x @ y / SIDE).tanh(), True, True),
    (lambda x, y: x.softmax(-1), False, True),
    (lambda x, y: functional.gelu(x), True, False),
    (lambda x, y: functional.silu(x.double() / 3).log_softmax(-1), True, False),
    (lambda x, y: x - (y * 2).logsumexp(-1, keepdim=True), False, False),
    (lambda x, y: torch.cat([x[:, 5:], y[:, :5]], -1) / 2, False, False),
    (lambda x, y: x + y.exp2().gather(-1, torch.arange(SIDE)[:, None]).atan(), True, False),
    (lambda x, y: functional.layer_norm(x, (SIDE,)), True, False),
    (lambda x, y: x.sort(0).values, False, False),
    (lambda x, y: torch.where(x > y, x, y), False, False),
    (lambda x, y: x.bfloat16().sin().float(), False, False),
    (lambda x, y: functional.dropout(x, 0.2), False, False),
    (lambda x, y: x * torch.rand_like(y), False, False),
    (lambda x, y: x + torch.randn(SIDE, SIDE), False, False),
    (lambda x, y: x[torch.randperm(SIDE)], False, False),
    (lambda x, y: torch.logcumsumexp(x, 1), True, True),  # Never replayed.
    (lambda x, y: x.sin() if x[0, 0] > 0 else y.cos() + x, True, False),
]
VIEWS = [
    lambda x: x.t(),
    lambda x: x.view_as(x),
    lambda x: x.detach(),
]
WRITES = [
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.add_(y.clone()),
    lambda x, y: x[7:100].zero_(),
    lambda x, y: x[:, ::3].sub_(1),
    lambda x, y: x.copy_(y * 2),
    lambda x, y: x.masked_fill_(torch.rand(SIDE, SIDE) < 0.1, 0),
    lambda x, y: x.detach().normal_(),
]


def _on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def _fill_from_two_threads(x, y):
    rows, source = x.detach(), y.detach().clone()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(rows[:300].copy_, source[:300])
        rows[310:].fill_(0.5)
        other.result()


def _through_address(tensor):
    address = getattr(tensor, "const_data_ptr", tensor.data_ptr)()
    return ctypes.string_at(address, 64)


def _in_a_child(read, tensor):
    readable, writable = os.pipe()
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            os.write(writable, read(tensor))
        finally:
            os._exit(0)
    os.close(writable)
    with open(readable, "rb") as pipe:
        found = pipe.read()
    os.waitpid(child, 0)
    return found


# These pass the dispatcher, or leave the training thread. They need tensors in RAM.
RAW_READS = [
    lambda x: np.array(x[9].tolist()).tobytes(),
    lambda x: b"%d" % zlib.crc32(x.numpy().tobytes()),
    _through_address,
]
PLACES = [lambda read, x: read(x), _on_a_thread, _on_a_thread, _in_a_child]
KEPT_VIEWS = [torch.Tensor.numpy, np.from_dlpack]


def _act_outside_operators(chance, x, y, views, outcomes):
    match chance.choice(["read", "read", "keep", "refill", "refill", "threads"]):
        case "read":
            outcomes.append(chance.choice(PLACES)(chance.choice(RAW_READS), y.tensor.detach()))
        case "keep":
            views[:] = [*views[-2:], chance.choice(KEPT_VIEWS)(x.tensor.detach())]
        case "refill" if views:
            chance.choice(views)[::2] *= 0.5  # Autograd does not notice, even if it saved them.
        case "threads" if not y.saved:
            _fill_from_two_threads(y.tensor, x.tensor)


def run_program(seed, steps=4):
    """Returns all that the program computes. Its steps differ in length."""
    torch.manual_seed(seed)
    weights = [torch.nn.Parameter(torch.randn(SIDE, SIDE)) for _ in range(3)]
    optimizer = torch.optim.SGD(weights, lr=0.01, momentum=0.9)
    outcomes = []
    for step in range(steps):
        length = 110 if (step + seed) % 4 else 80
        _run_step(random.Random(seed), weights, length, outcomes)
        optimizer.step()
        optimizer.zero_grad()
    return outcomes, weights, torch.get_rng_state()


def _run_step(chance, weights, length, outcomes):
    pool = [Value(weight * torch.rand(SIDE, SIDE), []) for weight in weights]
    losses, views = [], []
    for _ in range(length):
        x, y = chance.choice(pool[-4:]), chance.choice(pool)
        match chance.choices(["function", "view", "write", "read", "loss"], [14, 2, 5, 1, 1])[0]:
            case "function":
                function, saves_inputs, saves_result = chance.choice(FUNCTIONS)
                with torch.autocast(x.tensor.device.type, enabled=chance.random() < 0.1):
                    pool.append(Value(function(x.tensor, y.tensor).float(), [1] * saves_result))
                x.saved += [1] * saves_inputs
                y.saved += [1] * saves_inputs
            case "view":
                pool.append(Value(chance.choice(VIEWS)(x.tensor), x.saved))
            case "write" if not y.saved:
                chance.choice(WRITES)(y.tensor, x.tensor)
            case "read":
                outcomes.append(y.tensor.detach()[5, :8].view(torch.int32).tolist())
            case "loss":
                losses.append((x.tensor * chance.choice(weights)).mean())
                x.saved.append(1)
                if chance.random() < 0.3:
                    losses[-1].backward(retain_graph=True)
        if x.tensor.is_cpu and chance.random() < 0.1:
            _act_outside_operators(chance, x, y, views, outcomes)
        if len(pool) > 16:
            del pool[chance.randrange(len(pool))]
    sum(losses + [(value.tensor * weights[0]).mean() for value in pool]).backward()
    outcomes += [loss.detach() for loss in losses]


def blocks_perhaps_forced(chance):
    return blocks_forced(chance.choice([0, 0, 70_000, 200_000]))


def random_plan(trace, limits, chance):
    """Valid, but with no thought for the limits or for time."""
    uses = [[] for _ in trace.storages]
    for position, operator in enumerate(trace.operators):
        for storage in {*operator.reads, *operator.writes, *operator.creates}:
            uses[storage].append(position)
    gaps = [
        (storage, before + 1, after)
        for storage, positions in enumerate(uses)
        for before, after in itertools.pairwise(positions)
        if after > before + 1
    ]
    plan = planning.Plan()
    for storage, start, end in chance.sample(gaps, min(len(gaps), 60)):
        at = chance.randrange(start, end)
        if chance.random() < 0.7:
            drop = planning.Drop(storage=storage, at=at)
            bolder = dataclasses.replace(plan, drops=(*plan.drops, drop))
        else:
            swap = planning.Swap(storage=storage, out_at=at, in_at=chance.randint(at, end))
            bolder = dataclasses.replace(plan, swaps=(*plan.swaps, swap))
        try:
            planning.simulate(trace, limits, bolder)
        except PlanError:
            continue
        plan = bolder
    return plan


def misled(**beliefs):
    return lambda trace, limits: planning.make_plan(trace, dataclasses.replace(limits, **beliefs))


def drop_everything(trace, limits):
    return misled(memory_bytes=0, disk_bytes=0)(trace, limits)


def bad_planner(chance):
    return chance.choice(
        [
            None,
            lambda trace, limits: planning.Plan(),
            lambda trace, limits: random_plan(trace, limits, chance),
            lambda trace, limits: random_plan(trace, limits, chance),
            drop_everything,
            misled(memory_bytes=0, write_speed=1e15, read_speed=1e15),
        ]
    )
