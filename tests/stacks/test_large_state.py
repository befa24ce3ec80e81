"""Weights, gradients and optimizer state beyond the budget, mapped from a file too."""

import gc

import pytest
import safetensors.torch
import torch
import transformers
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    is_swapped,
    pattern,
    squeeze,
    status_bytes,
    tight_session,
)
from torch import nn

WIDE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 1024}


def sums(tensors):
    """Exact, and small enough to hold for a comparison."""
    return [tensor.detach().view(torch.int32).sum() for tensor in tensors]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"fused": True, "amsgrad": True}),
        ("SGD", {"fused": True, "momentum": 0.9}),
        ("Adagrad", {"fused": True}),
    ],
    ids=str,
)
def test_state_streams_through_the_budget(kind, options):
    def program():
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=1e-3, **options)
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(8, 1024)).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            scaler.step(optimizer)
            scaler.update()
        return list(model.parameters())

    assert check_against_stock(program).swapped_out_bytes > 256 * MiB


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    config = transformers.LlamaConfig(**WIDE, num_attention_heads=8)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    assert (folder / "model.safetensors").stat().st_size > 100 * MiB
    return folder


def fine_tune(folder, trained, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()
    weights = [weight.requires_grad_(trained in name) for name, weight in model.named_parameters()]
    optimizer = torch.optim.AdamW([weight for weight in weights if weight.requires_grad])
    for _ in range(2):
        optimizer.zero_grad()
        tokens = torch.randint(1024, (1, 16))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return sums(weights)


def test_frozen_mapped_weights_are_never_written(checkpoint):
    stats = check_against_stock(lambda: fine_tune(checkpoint, "norm"), 64 * MiB)
    assert stats.swapped_out_bytes > 100 * MiB
    assert stats.written_bytes < 8 * MiB


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=str)
def test_mapped_weights_are_trained_or_converted_and_their_file_stays_as_it_was(
    checkpoint, options
):
    before = (checkpoint / "model.safetensors").read_bytes()
    check_against_stock(lambda: fine_tune(checkpoint, "", **options), 64 * MiB)
    assert (checkpoint / "model.safetensors").read_bytes() == before


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({str(seed): pattern(8, seed) for seed in range(16)}, path)
    return path


def test_mapped_weights_that_were_read_before_the_session_leave_too(file):
    weights = safetensors.torch.load_file(file)
    expected = sums(weights.values())
    before = status_bytes("RssFile")
    with tight_session() as session:
        squeeze()
        assert status_bytes("RssFile") < before - 100 * MiB
        assert not any("mapped" in reason for reason in session.stats().unmanaged_bytes)
        assert_bit_identical(sums(weights.values()), expected)


def test_changed_weights_that_die_one_by_one_leave_no_pages(file):
    def program():
        weights = safetensors.torch.load_file(file)
        return [weights.pop(str(seed)).mul_(2).sum() for seed in range(15)]

    check_against_stock(program, must_evict=False)


def test_a_recipe_survives_a_write_through_another_slice(file):
    def program():
        x = pattern(8).requires_grad_()
        with safetensors.safe_open(file, "pt") as opened:
            loss = sum((x + opened.get_tensor("0")).sin().sum() for _ in range(8))
            opened.get_tensor("0").mul_(2)
        return torch.autograd.grad(loss, x)

    check_against_stock(program, 64 * MiB, disk_bandwidth="100MB/s")


@pytest.mark.parametrize("away", [False, True])
def test_a_store_that_no_operator_declares_is_kept(file, away):
    expected = pattern(8)
    expected[::1000] = 7
    with tight_session():
        weight = safetensors.torch.load_file(file)["0"]
        view = weight.numpy()
        weight.sum()
        if away:
            squeeze()
        view[::1000] = 7
        for _ in range(2):
            squeeze()
            assert_bit_identical(weight, expected)


@pytest.mark.parametrize("away", [False, True])
def test_another_slice_of_the_mapping_outlives_the_one_that_was_changed(file, away):
    with tight_session() as session:
        whole = torch.UntypedStorage.from_file(str(file), False, file.stat().st_size)
        first, second = (torch.empty(0).set_(whole[4096 : 4096 + 8 * MiB]) for _ in range(2))
        first.fill_(3)
        if away:
            squeeze()
            assert is_swapped(first)
        del first
        session.step()
        squeeze()
        assert second.eq(3).all()
        del second, whole
        gc.collect()
        session.step()
        assert str(file) not in open("/proc/self/maps").read()  # noqa: SIM115
