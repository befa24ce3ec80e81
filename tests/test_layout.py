"""Layout and identity: a storage is swapped whole, whatever views it has and whoever holds them."""

import io

import pytest
import torch
from models import Scored, tokens, train
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    is_swapped,
    pattern,
    squeeze,
    swapped_out,
    tight_session,
)
from torch import nn

import ebbtide

LAYOUTS = {
    "transposed": lambda x: x.t(),
    "stepped": lambda x: x[::3, ::2],
    "offset": lambda x: x[101:, 7:],
    "expanded": lambda x: x[5:6].expand(300, -1),
    "channels-last": lambda x: x.view(4, 16, 128, 128).contiguous(
        memory_format=torch.channels_last
    ),
    "conjugate": lambda x: torch.complex(x, x.flip(0)).conj(),
    "empty": lambda x: x[:0],
    "0-dimensional": lambda x: x[500, 500],
}


def gradient_across_an_eviction(function):
    def program():
        leaf = torch.randn(1024, 1024, requires_grad=True)
        loss = function(leaf * 2)
        squeeze()
        loss.backward()
        return loss, leaf.grad

    assert check_against_stock(program).swapped_in_bytes >= 4 * MiB


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_saved_tensor_keeps_its_layout(layout):
    gradient_across_an_eviction(lambda x: LAYOUTS[layout](x).sin().abs().sum() + x.cos().sum())


def test_a_square_tensor_and_its_transpose_are_not_confused():
    gradient_across_an_eviction(lambda x: (x.sin() * x.t().cos()).sum())


def test_a_slice_saved_before_its_base():
    gradient_across_an_eviction(lambda x: x[:10].sin().sum() + x.cos().sum())


def test_an_address_reused_fifty_times_never_brings_old_bytes_back():
    addresses = set()
    with tight_session(24 * MiB):
        for value in range(50):
            tensor = torch.full((MiB,), float(value))
            squeeze(24 * MiB)
            assert is_swapped(tensor)
            assert tensor.min() == tensor.max() == value
            addresses.add(tensor.data_ptr())
    assert len(addresses) < 50


def test_a_piece_of_a_split_output_can_be_printed_and_saved_while_swapped():
    expected = pattern(12).split(MiB)[1]
    with tight_session():
        pieces = [pattern(12).split(MiB)[1]]
        swapped_out(pieces[0])
        torch.save(pieces, file := io.BytesIO())
        swapped_out(pieces[0])
        text = str(pieces[0])
    assert text == str(expected)
    assert_bit_identical(torch.load(io.BytesIO(file.getvalue())), [expected])


def test_a_table_shared_by_all_layers():
    def program():
        table = torch.randn(1024, 1024)
        x = leaf = torch.randn(1024, 1024, requires_grad=True)
        for _ in range(6):
            x = (x * table).tanh()
            squeeze()
        x.sum().backward()
        return leaf.grad, table

    check_against_stock(program)


def test_tied_weights_stay_one_storage_and_keep_their_attributes():
    def program():
        embedding, head = nn.Embedding(512, 1024), nn.Linear(1024, 512)
        head.weight = embedding.weight
        head.weight.note = "tied"
        model = Scored(nn.Sequential(embedding, *[nn.Tanh() for _ in range(20)], head))
        result = train(model, tokens(1024))
        squeeze()
        assert embedding.weight.note == "tied"
        assert embedding.weight.data_ptr() == head.weight.data_ptr()
        return result

    check_against_stock(program)


def undeclared_write(tensor):
    # The schema of native_batch_norm does not say that it updates the running statistics.
    ones = torch.ones_like(tensor)
    torch.ops.aten.native_batch_norm(ones.expand(2, -1), None, None, tensor, ones, True, 0.5, 1e-5)


WRITES = {
    "in place": lambda x: x.mul_(3),
    "through a view": lambda x: x[1000:2000].zero_(),
    "out=": lambda x: torch.add(x.flip(0), 1, out=x),
    "foreach": lambda x: torch._foreach_add_([x], 2.0),
    "data": lambda x: x.data.copy_(x.flip(0)),
    "resize": lambda x: x.resize_(2 * len(x))[len(x) // 2 :].fill_(7),
    "undeclared": undeclared_write,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_change_between_two_evictions_is_not_lost(write):
    expected = pattern(1)
    WRITES[write](expected)
    with tight_session():
        actual = pattern(1)
        swapped_out(actual)
        actual.sum()
        assert not is_swapped(actual)
        WRITES[write](actual)
        swapped_out(actual)
        assert_bit_identical(actual, expected)


def test_an_unchanged_storage_is_written_once():
    with tight_session() as session:
        others = session.stats().resident_bytes + session.stats().written_bytes
        frozen = [pattern(8, seed) for seed in range(12)]
        for _ in range(5):
            assert all(tensor.sum() > 0 for tensor in frozen)
    assert session.stats().swapped_out_bytes > 3 * 96 * MiB
    assert session.stats().written_bytes <= 96 * MiB + others


@pytest.mark.parametrize("keep_product", [False, True])
@pytest.mark.parametrize("evict_after", ["product", "add", "relu"])
def test_in_place_residual_add_and_relu_after_a_matmul(keep_product, evict_after):
    def program():
        weight = torch.randn(512, 512, requires_grad=True)
        x = torch.randn(512, 512, requires_grad=True)
        y = x @ weight
        if keep_product:
            ebbtide.keep(y)
        for name, change in [("product", y.detach), ("add", lambda: y.add_(x)), ("relu", y.relu_)]:
            change()
            if name == evict_after:
                squeeze()
        (y @ weight).sum().backward()
        return weight.grad, x.grad

    check_against_stock(program)


def test_autograd_still_notices_a_saved_tensor_changed_while_swapped():
    with tight_session(recompute=False):
        saved = pattern().requires_grad_() * 2
        loss = saved.sin().sum()
        swapped_out(saved)
        saved.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_sparse_nested_and_copy_on_write_tensors():
    def program():
        dense = pattern().view(1024, 1024)
        sparse = dense.where(dense > 0.9, 0).to_sparse()
        nested = torch.nested.nested_tensor([dense[:100], dense[:300]], layout=torch.jagged)
        lazy = dense._lazy_clone()
        squeeze()
        dense.add_(1)
        return (sparse @ dense[:, :8]), (nested * 2).values(), lazy.mul_(2), dense

    check_against_stock(program)
