"""A stack of blocks under each of the manual controls, for any device."""

import collections
import functools
import itertools

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ebbtide
from ebbtide import CheckpointPolicy as Policy

aten = torch.ops.aten


class Block(nn.Module):
    """It saves six activations of its input's size, and draws random numbers."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, width)
        self.down = nn.Linear(width, width)
        self.mark = None

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        if self.mark is not None:
            self.mark({"both": [x, (hidden,)]})
        return x + self.down(nn.functional.dropout(hidden.sin(), 0.1))


class Stack(nn.Sequential):
    def __init__(self, width, depth):
        super().__init__(*(Block(width) for _ in range(depth)))

    def wrap(self, wrapper, **options):
        for index, block in enumerate(self):
            self[index] = wrapper(block, **options)
        return self


class Calls(TorchDispatchMode):
    """Counts the operators that really run."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op] += 1
        return op(*args, **(kwargs or {}))


def products(answer, otherwise=Policy.MUST_RECOMPUTE):
    return lambda _, op, *args, **kwargs: answer if op is aten.addmm.default else otherwise


def each(call):
    def forward(stack, x):
        for block in stack:
            x = call(block, x)
        return x

    return lambda stack: functools.partial(forward, stack)


def selective(**route):
    contexts = ebbtide.create_selective_checkpoint_contexts
    context_fn = functools.partial(contexts, products(Policy.MUST_SWAP), **route)
    checkpoint = torch.utils.checkpoint.checkpoint
    return each(functools.partial(checkpoint, use_reentrant=False, context_fn=context_fn))


def in_context(stack, **route):
    def forward(x):
        with ebbtide.async_save_on_cpu(**route):
            return stack(x)

    return forward


def marked(stack, **route):
    for block in stack:
        block.mark = functools.partial(ebbtide.swap_tensor_wrapper, tag="hidden", **route)
    return stack


def wired(stack, **route):
    stack.wrap(ebbtide.swap_wrapper, **route)
    for first, second in itertools.pairwise(stack):
        ebbtide.SwapManager().set_forward_prefetch_layer(first, second)
    return stack


def scheduled(stack, **route):
    manager = ebbtide.SwapManager()

    def forward(x):
        for index, block in enumerate(stack):
            with manager.group_context(f"block {index}"):
                x = ebbtide.swap(block, x, **route)
            manager.launch_offload(f"block {index}")
            if index > 0:
                manager.wait_offload(f"block {index - 1}")
        return x

    return forward


def excluding(stack):
    for block in stack:
        block.up = ebbtide.checkpoint_exclude_wrapper(block.up)
    return stack.wrap(ebbtide.checkpoint_wrapper)


def wrapped(wrapper, **options):
    return lambda stack, **route: stack.wrap(wrapper, **options, **route)


# Each takes a stack, and gives the function that runs it. Beside it is the number of activations
# that a block may then leave in memory, of the six that it does in stock.
SWAPS = {
    "swap": (lambda stack, **r: each(functools.partial(ebbtide.swap, **r))(stack), 0),
    "swap_wrapper": (wrapped(ebbtide.swap_wrapper), 0),
    "async_save_on_cpu": (in_context, 0),
    "swap_tensor_wrapper": (marked, 4),
    "wired": (wired, 0),
    "scheduled": (scheduled, 0),
    "swap_inputs": (wrapped(ebbtide.checkpoint_wrapper, swap_inputs=True), 0),
    "policy_fn": (wrapped(ebbtide.checkpoint_wrapper, policy_fn=products(Policy.MUST_SWAP)), 1),
    "selective_contexts": (lambda stack, **route: selective(**route)(stack), 1),
}
CONTROLS = {
    **SWAPS,
    "checkpoint": (each(ebbtide.checkpoint), 1),
    "checkpoint_wrapper": (wrapped(ebbtide.checkpoint_wrapper), 1),
    "saved_products": (wrapped(ebbtide.checkpoint_wrapper, policy_fn=[aten.addmm.default]), 3),
    "excluding": (excluding, 2),
}


def train(control=None, *, shape, depth, device="cpu", steps=2, after_forward=None, **route):
    """Returns all that training changes. `after_forward` is called while the graph is whole."""
    torch.manual_seed(0)
    stack = Stack(shape[-1], depth).to(device)
    optimizer = torch.optim.SGD(stack.parameters(), lr=0.1)
    forward = stack if control is None else CONTROLS[control][0](stack, **route)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = forward(torch.randn(shape).to(device)).mean()
        if after_forward is not None:
            after_forward()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    gradients = {name: weight.grad for name, weight in stack.named_parameters()}
    return losses, gradients, dict(stack.state_dict()), torch.rand(4, device=device)


def gradients(function, *inputs, backward=lambda loss: loss.backward()):
    """The result, the gradients of copies of the inputs, and what the generator draws next."""
    torch.manual_seed(1)
    leaves = [each.detach().clone().requires_grad_() for each in inputs]
    result = function(*leaves)
    backward(result.sum())
    return result.detach(), [leaf.grad for leaf in leaves], torch.rand(4, device=result.device)


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def always(answer):
    return lambda *args, **kwargs: answer


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def drifting(*values):
    """A function that gives the next of these at each call, and then keeps to the last."""
    return functools.partial(next, itertools.chain(values, itertools.repeat(values[-1])))
