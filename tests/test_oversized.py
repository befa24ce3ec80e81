"""A tensor that is larger than the budget's room stays on disk, and is used where it lies."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MiB, assert_bit_identical, check_against_stock, is_swapped, tight_session

import ebbtide

ROWS, WIDTH = 640_000, 64
ROOM = 100 * MiB


def digest(table):
    """In parts, since a copy would not fit."""
    parts = (part.clone().numpy() for part in table.detach().split(ROWS // 64))
    return [hashlib.sha256(part).digest() for part in parts]


def train_table(make_optimizer, rows=ROWS):
    table = torch.nn.Embedding(rows, WIDTH, sparse=True)
    optimizer = make_optimizer(table.parameters(), lr=0.1)
    losses = []
    for _ in range(3):
        loss = table(torch.randint(rows, (16, 32))).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, digest(table.weight)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, pytest.param(torch.optim.SparseAdam, marks=pytest.mark.long)]
)
def test_an_embedding_table_is_made_looked_up_and_updated(optimizer):
    train_table(optimizer, rows=1000)
    stats = check_against_stock(lambda: train_table(optimizer), ROOM, must_evict=False)
    assert stats.sliced_bytes >= ROWS * WIDTH * 4 > ROOM
    assert stats.swapped_in_bytes < ROOM / 10


def test_an_operator_on_a_slice_needs_only_its_rows():
    def program():
        table = torch.empty(ROWS, WIDTH).uniform_()
        table[1000:3000].mul_(2)
        product = table[5000:9000] @ table[:64]
        return product, table[-5000:].sum(0), table[[5, 600_000]], table.sum(), digest(table)

    assert check_against_stock(program, ROOM, must_evict=False).swapped_in_bytes < ROOM / 10


def test_a_table_from_before_the_session_is_used_on_disk_and_comes_back_after_it():
    table, picks = torch.rand(ROWS, WIDTH), torch.randint(ROWS, (500,))
    expected = table[picks] + 1
    with tight_session(ROOM):
        table.add_(1)
        assert_bit_identical(table[picks], expected)
        assert is_swapped(table)
    assert not is_swapped(table)
    assert_bit_identical(table[picks], expected)


@pytest.mark.parametrize("then", ["its address is taken", "it is freed"])
def test_a_dropped_lookup_comes_back_without_a_copy_of_the_table(then):
    def program():
        table = torch.rand(ROWS, WIDTH)
        rows = table[:40_000] * torch.ones(WIDTH, requires_grad=True)
        if ebbtide.Session.get_active():
            ebbtide._engine.stress.push_out(drop=True)
        table.data_ptr() if then == "its address is taken" else table.set_()
        return rows.detach().clone()

    check_against_stock(program, ROOM)


def test_another_thread_can_save_it_while_operators_read_it(tmp_path):
    with tight_session(ROOM, must_evict=False), ThreadPoolExecutor() as pool:
        table = torch.rand(ROWS, WIDTH)
        saved = pool.submit(torch.save, table, tmp_path / "table.pt")
        while not saved.done():
            table[torch.randint(ROWS, (64,))]
        saved.result()
        expected = digest(table)
    assert digest(torch.load(tmp_path / "table.pt")) == expected


def test_a_product_with_all_of_it_is_refused():
    with tight_session(ROOM, must_evict=False):
        table = torch.ones(ROWS, WIDTH)
        with pytest.raises(ebbtide.BudgetError, match=r"aten::mm needs more than 1\d\d\.\d\d MiB"):
            torch.ones(2, WIDTH) @ table.t()
        assert table[-1].tolist() == [1] * WIDTH


@pytest.mark.parametrize(("disk", "rows"), [(0, ROWS), (ROOM, ROWS), ("auto", 1 << 36)])
def test_one_that_the_disk_has_no_room_for_is_refused(disk, rows):
    session = tight_session(ROOM, must_evict=False, disk_budget=disk)
    with session, pytest.raises(ebbtide.BudgetError):
        torch.zeros(rows, WIDTH)
