"""Code for HyperParallel's and PyTorch's controls, with only its import changed."""

import contextlib
import functools
import weakref

import pytest
import torch
from support import assert_bit_identical, is_swapped, soon
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy

import ebbtide
from ebbtide import CheckpointPolicy, checkpoint_exclude_wrapper


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.calls = nn.Linear(64, 256), nn.Linear(256, 64), []

    def forward(self, x):
        self.calls.append(ebbtide.is_recomputing())
        return self.down(nn.functional.dropout(self.up(x).sin(), 0.1))


def gradients(run):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(4)))
    run(model, torch.randn(512, 64)).square().sum().backward()
    blocks = [each for each in model.modules() if isinstance(each, Block)]
    return [each.grad for each in model.parameters()], [block.calls for block in blocks]


def test_checkpoint_sequential_replays_all_segments_but_the_last():
    expected, _ = gradients(lambda model, x: model(x))
    actual, calls = gradients(lambda model, x: ebbtide.checkpoint_sequential(model, 2, x, False))
    assert_bit_identical(actual, expected)
    assert calls == [[False, True]] * 2 + [[False]] * 2
    with pytest.raises(ValueError, match="from 1 to 1"):
        ebbtide.checkpoint_sequential([abs], 2, torch.ones(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"check_fn": lambda module: isinstance(module, Block)},
        {"auto_wrap_policy": ModuleWrapPolicy({Block})},
        {"auto_wrap_policy": functools.partial(size_based_auto_wrap_policy, min_num_params=20_000)},
        {
            "checkpoint_wrapper_fn": functools.partial(
                ebbtide.checkpoint_wrapper, checkpoint_impl=CheckpointImpl.NO_REENTRANT
            )
        },
    ],
)
def test_apply_activation_checkpointing_wraps_the_blocks(options):
    def run(model, x):
        ebbtide.apply_activation_checkpointing(model, **options)
        return model(x)

    actual, calls = gradients(run)
    assert_bit_identical(actual, gradients(lambda model, x: model(x))[0])
    assert calls == [[False, True]] * 4


def test_a_policy_has_torchs_context_and_offload_members():
    def policy(context, op, *args, **kwargs):
        assert isinstance(context, ebbtide.SelectiveCheckpointContext) and not context.is_recompute
        return CheckpointPolicy.MUST_CPU_OFFLOAD

    actual, _ = gradients(lambda model, x: ebbtide.checkpoint(model, x, policy_fn=policy))
    assert_bit_identical(actual, gradients(lambda model, x: model(x))[0])
    assert CheckpointPolicy.PREFER_CPU_OFFLOAD is CheckpointPolicy.MUST_SWAP


def test_a_module_with_a_wrapped_function_can_be_wrapped():
    def run(model, x):
        model.activation = ebbtide.checkpoint_wrapper(torch.tanh)
        model.register_forward_hook(lambda module, _, result: module.activation(result))
        return ebbtide.checkpoint_wrapper(model)(x)

    assert_bit_identical(gradients(run)[0], gradients(lambda model, x: model(x).tanh())[0])


@pytest.mark.parametrize("save_output", [True, False])
def test_an_output_that_is_not_saved_is_freed(save_output):
    outputs = []

    def first(x):
        outputs.append(weakref.ref((result := x.sin() * 2).untyped_storage()))
        return result

    def run(model, x):
        parts = [
            checkpoint_exclude_wrapper(first, save_output),
            checkpoint_exclude_wrapper(torch.exp),
        ]
        result = ebbtide.checkpoint(lambda x: model[1](parts[1](parts[0](model[0](x)))), x)
        assert (outputs[0]() is not None) == save_output
        return result

    actual, _ = gradients(run)
    assert_bit_identical(actual, gradients(lambda model, x: model[1](first(model[0](x)).exp()))[0])


def test_the_next_excluded_part_keeps_what_it_saves_of_an_unsaved_output():
    def run(model, x):
        model[1] = checkpoint_exclude_wrapper(model[1], save_output=False)
        model[2] = checkpoint_exclude_wrapper(model[2])
        return ebbtide.checkpoint(model, x)

    actual, calls = gradients(run)
    assert_bit_identical(actual, gradients(lambda model, x: model(x))[0])
    assert list(map(len, calls)) == [2, 1, 1, 2]


@pytest.mark.parametrize("use", [torch.sin, lambda x: x * x, lambda x: x.cos(), nn.Linear(4, 4)])
def test_any_other_use_of_an_unsaved_output_is_an_error(use):
    part = checkpoint_exclude_wrapper(torch.exp, save_output=False)
    loss = ebbtide.checkpoint(lambda x: use(part(x)), torch.ones(4, requires_grad=True)).sum()
    with pytest.raises(ebbtide.CheckpointError, match="save_output=False"):
        loss.backward()


def test_an_excluded_part_swaps_what_it_saves_and_caches():
    seen = []

    def part(x):
        seen[:] = [inner := x.repeat(8, 1) * 2, result := inner.sin()]
        seen[:] = [each.detach() for each in seen]
        return result

    def run(model, x):
        excluded = checkpoint_exclude_wrapper(part, swap=True, group_swap=False, cpu_pool=None)
        result = ebbtide.checkpoint(lambda x: model[1](excluded(model[0](x))), x)
        soon(lambda: all(map(is_swapped, seen)))
        return result

    actual, _ = gradients(run)
    assert_bit_identical(actual, gradients(lambda model, x: model[1](part(model[0](x))))[0])


def test_the_manager_takes_hyperparallels_argument_names():
    manager = ebbtide.SwapManager()

    def run(model, x):
        manager.set_forward_prefetch_layer(first_layer=model[0], second_layer=model[1])
        with manager.group_context(group_name="stage"):
            result = ebbtide.swap(model, x)
        manager.launch_offload(group_name="stage", copy_stream=None)
        manager.wait_offload(group_name="stage")
        manager.launch_load("stage", None)
        manager.wait_load(group_name="stage")
        return result

    assert_bit_identical(gradients(run)[0], gradients(lambda model, x: model(x))[0])


def test_a_pool_forgets_the_events_from_before_a_restart():
    class Dead:
        def query(self):
            raise RuntimeError("the device was restarted")

        synchronize = query

    pool = ebbtide.PinnedMemoryPool(8192)
    held = pool.acquire(4096).fill_(7)
    pool.release(pool.acquire(4096), Dead())
    pool.reset_after_device_restart()
    pool.acquire(4096).zero_()
    assert held.eq(7).all()


def test_an_offload_session_replays_after_a_first_block_of_small_tensors():
    with contextlib.closing(ebbtide.OffloadSession(ebbtide.OffloadConfig(1))) as session:
        with session:
            assert session.mode == "warmup"
            (torch.randn(4, 4, requires_grad=True) + 1).sum().backward()
        assert session.mode == "replay"
