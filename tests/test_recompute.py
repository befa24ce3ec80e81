"""A replay gives the first forward's bits, and nothing of the program runs twice."""

import contextlib
import os
import random

import pytest
import torch
import transformers
from models import FAMILIES, Scored, language_model, mlp, tokens, train, train_family
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    check_recomputed,
    run_python,
    tight_session,
)
from torch import nn
from torch.nn import functional

import ebbtide

LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_hidden_layers": 6,
}


def deep(x, layer=lambda x: (x * 1.5).sin(), depth=40):
    for _ in range(depth):
        x = layer(x)
    return x


def leaf():
    return torch.randn(512, 1024, requires_grad=True)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


FURTHER_FAMILIES = [
    pytest.param(family, marks=pytest.mark.long) for family in ("gpt2", "perceptron", "resnet")
]


@pytest.mark.parametrize(
    "family", ["convolutional", "encoder-decoder", "experts", "llama", *FURTHER_FAMILIES]
)
def test_a_model_trains_identically_with_no_disk(family):
    room = {"perceptron": 112, "resnet": 96}.get(family, 72) * MiB
    stats = check_recomputed(lambda: train_family(family), room)
    assert stats.last_step.recomputed_bytes > 8 * MiB


def test_the_first_step_recomputes_before_any_plan_exists():
    def program():
        x = leaf()
        deep(x).sum().backward()
        return x.grad

    stats = check_recomputed(program)
    assert stats.steps == 1
    assert stats.recomputed_bytes > 32 * MiB


def test_a_loaded_checkpoint_recomputes_from_its_mapped_weights(tmp_path):
    language_model("llama", **LLAMA).body.save_pretrained(tmp_path)

    def program():
        body = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
        return train(Scored(body, lambda body, x: body(x, labels=x).loss), tokens(8, 256))

    check_recomputed(program, 80 * MiB)


def test_batch_norm_a_counter_and_a_hook_each_advance_once_a_step():
    def program():
        build, batch = FAMILIES["convolutional"]
        model, calls = build(), []
        model.register_buffer("count", torch.zeros(1))
        model.body[4].register_forward_hook(lambda *_: calls.append(model.count.add_(1).item()))
        return train(model, batch), calls

    check_recomputed(program, 64 * MiB)


def test_dropout_and_a_branch_on_pythons_random():
    def program():
        chance, x = random.Random(0), leaf()
        own = torch.Generator().manual_seed(5)
        layers = [
            lambda x: functional.dropout(x, 0.1).sin(),
            lambda x: x * torch.rand(x.shape, generator=own),
            lambda x: (x + torch.randn_like(x)).cos(),
            lambda x: x * torch.randint(1, 3, x.shape, dtype=torch.float32),
        ]
        for _ in range(3):
            loss = deep(x, lambda x: chance.choice(layers)(x), 30).sum()
            torch.manual_seed(chance.randrange(100))
            loss.backward()
        return x.grad, chance.random(), own.get_state()

    check_recomputed(program)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: functional.rrelu(x - 0.1, training=True),
        lambda x: functional.logsigmoid(x),
        lambda x: (x * torch.empty_like(x).log_normal_(0, 0.1)).sin(),
    ],
    ids=["rrelu", "logsigmoid", "log_normal"],
)
def test_activations_that_keep_noise_or_a_buffer(layer):
    def program():
        x = torch.randn(256, 1024, requires_grad=True)
        deep(x, layer).sum().backward()
        return x.grad

    check_recomputed(program, 32 * MiB)


def test_routing_with_tied_scores_and_an_operator_that_answers_differently_each_call():
    calls = []

    @torch.library.custom_op("ebbtide_test::fickle", mutates_args=())
    def fickle(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + len(calls)

    def route(x):
        scores, choice = x.round().topk(512, sorted=False)
        return (x.gather(1, choice) * scores.cos()).repeat(1, 2).sin()

    def program():
        calls.clear()
        x = y = leaf()
        for _ in range(3):
            y = deep(y * fickle(y.detach()), route, 4)
        y.sum().backward()
        return x.grad, len(calls)

    check_recomputed(program)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_key_value_cache_keeps_its_stock_length():
    def program():
        model = language_model("llama", **LLAMA).body
        cache, loss = transformers.DynamicCache(), 0
        for chunk in torch.randint(512, (8, 256)).split(128, dim=1):
            loss += model(chunk, labels=chunk.contiguous(), past_key_values=cache).loss
        loss.backward()
        return cache.get_seq_length(), [layer.keys for layer in cache.layers], gradients(model)

    check_recomputed(program, 72 * MiB)


def test_two_adapters_then_eval_then_one_backward_of_the_sum():
    def program():
        base = mlp(256, 512, 5)
        adapters = nn.ModuleList(nn.Linear(512, 512) for _ in range(2))
        x, losses = torch.randn(1024, 256), []
        for adapter in adapters:
            hook = base[1].register_forward_hook(lambda _, __, y, adapter=adapter: y + adapter(y))
            losses.append(base(x).square().mean())
            hook.remove()
        base.eval()
        sum(losses).backward()
        return gradients(base), gradients(adapters)

    check_recomputed(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_backward_outside_the_block(dtype):
    def program():
        layer, x = nn.Linear(16, 16), torch.randn(32768, 16)
        with torch.autocast("cpu", dtype):
            loss = deep(x, lambda x: functional.gelu(layer(x)).float() * x.cos(), 12).mean()
        loss.backward()
        return gradients(layer)

    check_recomputed(program)


def test_settings_that_change_between_forward_and_backward():
    """In a process of its own, because setting the thread count changes MKL's results for good."""
    script = """
        import torch, support

        threads = torch.get_num_threads()

        def program():
            torch.set_num_threads(threads)
            torch.set_default_dtype(torch.float32)
            conv, steps = torch.nn.Conv2d(16, 16, 3, padding=1), torch.arange(64)
            x = torch.randn(8, 16, 64, 64)
            for _ in range(12):
                x = (conv(x) * (steps.expand_as(x).clone() / 7) - x.mean()).sin()
            loss = x.sum()
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float64)
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
                loss.backward()
            return conv.weight.grad, torch.get_num_threads(), torch.get_default_dtype()

        support.check_recomputed(program)
    """
    run_python(script)


def test_in_place_chains_and_operators_with_several_results():
    def layer(x):
        y = (x * 0.5).add_(x).relu_()
        values, places = y.sort()
        return functional.layer_norm(values + places / 1024, (1024,))

    def program():
        x = leaf()
        deep(x, layer, 10).square().sum().backward()
        return x.grad

    check_recomputed(program)


def test_a_result_that_holds_uninitialised_bytes_is_not_replayed():
    def layer(x):
        padded = torch.empty(640, 1024)
        padded[:512] = x
        return deep((padded * 2)[:512], depth=8)

    def program():
        x = leaf()
        deep(x, layer, 5).sum().backward()
        return x.grad

    check_recomputed(program)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mul_(3),
        lambda x: x.data.zero_(),
        lambda x: torch.add(x, 1, out=x),
        lambda x: torch._foreach_neg_([x]),
        lambda x: x.numpy().fill(1),
        lambda x: torch.from_dlpack(x).zero_(),
        lambda x: x.resize_(4 * MiB),
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.share_memory_().zero_(),
        lambda x: x.set_(torch.ones(3)),
    ],
)
def test_an_input_that_changes_after_the_forward_pass(change):
    def program():
        x, shift, small = leaf(), torch.randn(512, 1024).logcumsumexp(0), torch.randn(1024)
        loss = deep(x, lambda x: (x + shift + small).sin()).sum()
        change(shift)
        small.zero_()
        loss.backward()
        return x.grad

    check_recomputed(program)


def test_writing_an_input_does_not_rebuild_its_dependents_for_ever():
    def program():
        x, table = leaf(), torch.randn(16, 512, 1024, out=torch.empty(16, 512, 1024))
        loss = deep(x, lambda x: (x + table[0]).sin(), 30).sum()
        table.add_(1)
        loss.backward()
        return x.grad

    # The write needs a second table of 32 MiB, or else its dependents, which take 60 MiB.
    check_recomputed(program, 80 * MiB)
    check_against_stock(program, 72 * MiB)
    with pytest.raises(ebbtide.BudgetError, match="aten::add_"):
        check_recomputed(program, 56 * MiB)


def test_an_input_whose_address_a_custom_operator_keeps():
    box = {}

    @torch.library.custom_op("ebbtide_test::peek", mutates_args=())
    def peek(x: torch.Tensor) -> torch.Tensor:
        result = x + box["shift"].sum()
        box["array"] = box["shift"].numpy()
        return result

    def program():
        x, box["shift"] = leaf(), torch.randn(512, 1024)
        loss = deep(x, lambda x: (x + box["shift"]).sin()).sum()
        peek(torch.ones(3))
        box["array"][0, 20] += 1
        loss.backward()
        return x.grad

    check_recomputed(program)


def test_an_input_in_shared_memory_may_change_at_any_time():
    def program():
        x, shared = leaf(), torch.randn(512, 1024).share_memory_()
        loss = deep(x, lambda x: deep(x + shared, depth=10), 4).sum()
        shared.numpy().fill(1)
        loss.backward()
        return x.grad

    check_recomputed(program)


def test_recipes_neither_read_all_of_a_mapped_file_nor_keep_mappings_alive(tmp_path):
    with open(path := tmp_path / "values", "wb") as file:
        file.truncate(400 * MiB)
    with tight_session(must_evict=False):
        table = torch.from_file(os.fspath(path), size=100 * MiB).view(-1, 1024)
        total = functional.embedding(torch.arange(64), table).flatten()
        for _ in range(100):
            total += torch.from_file(os.fspath(path), size=MiB // 2).view(8, -1).sum(0)
    assert not total.any()


def test_a_replay_that_does_not_fit_is_refused_and_can_be_tried_again():
    def program():
        x = leaf()
        loss = deep(x).sum()
        if ebbtide.Session.get_active() is not None:
            filling = []
            with contextlib.suppress(ebbtide.BudgetError):
                filling.extend(torch.ones(MiB // 4) for _ in range(1000))
            with pytest.raises(ebbtide.BudgetError, match="Recomputing aten::"):
                loss.backward(retain_graph=True)
            del filling
        loss.backward()
        return x.grad

    check_recomputed(program, 64 * MiB)


def test_autograd_still_refuses_a_saved_tensor_that_was_changed():
    def program():
        first = leaf() * 2
        loss = deep(first.sin()).sum()
        first.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    check_recomputed(program)


def test_lora_behind_a_frozen_embedding_and_a_tensor_passed_through_a_dict():
    def program():
        embedding = nn.Embedding(512, 256).requires_grad_(False)
        frozen = mlp(256, 512, 10).requires_grad_(False)
        lora = nn.Sequential(nn.Linear(256, 8), nn.Linear(8, 256), nn.Linear(1, 1))
        x = embedding(torch.randint(512, (1024,)))
        shared = {"update": lora[:2](x)}
        for first in range(0, len(frozen), 4):
            x = frozen[first : first + 4](x + shared["update"])
        x.square().mean().backward()
        return gradients(embedding), gradients(frozen), gradients(lora)

    check_recomputed(program, 32 * MiB)


def test_two_backward_passes_and_a_function_that_reads_its_saved_tensors_twice():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (ctx.saved_tensors[0] + ctx.saved_tensors[0]) / 2

    def program():
        x = leaf()
        y = deep(x, Twice.apply)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return x.grad

    check_recomputed(program)


def test_torch_func_grad_and_a_second_derivative():
    def program():
        x = leaf()
        first = torch.func.grad(lambda x: deep(x, depth=16).sum())(x.detach())
        (slope,) = torch.autograd.grad(deep(x, depth=8).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return first, x.grad

    check_recomputed(program, 56 * MiB)


def test_ddp_with_a_layer_used_twice_and_an_unused_head_fires_each_hook_once(tmp_path):
    script = """
        import os, torch, models, support

        torch.distributed.init_process_group(
            "gloo", init_method="file://" + os.environ["STORE"], rank=0, world_size=1
        )

        def program():
            parts = torch.nn.ModuleList([models.mlp(256, 512, 4), torch.nn.Linear(256, 4)])
            model = models.Scored(parts, lambda parts, x: parts[0](parts[0](x)).square().mean())
            fired = []
            for name, parameter in model.named_parameters():
                parameter.register_post_accumulate_grad_hook(lambda _, n=name: fired.append(n))
            ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            return models.train(ddp, models.noise(2048, 256)), fired

        support.check_recomputed(program, 80 << 20)
        torch.distributed.destroy_process_group()
    """
    run_python(script, STORE=os.fspath(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo")


def test_torchs_own_checkpointing_and_saved_tensor_hooks_still_work():
    def program():
        x = leaf()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box[0]):
            y = deep(x)
        y = torch.utils.checkpoint.checkpoint(deep, y, use_reentrant=False)
        y.sum().backward()
        return x.grad

    check_recomputed(program)


def test_a_replay_is_hidden_from_a_dispatch_mode():
    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.seen += 1
            return function(*args, **kwargs or {})

    def program():
        x = leaf()
        with Counting() as mode:
            deep(x).sum().backward()
        return x.grad, mode.seen

    check_recomputed(program)


def test_recompute_false_only_swaps():
    expected = train_family("perceptron")
    with tight_session(recompute=False) as session:
        assert_bit_identical(train_family("perceptron"), expected)
    assert session.stats().dropped_bytes == 0
