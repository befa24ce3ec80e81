"""A tensor from `empty` that would take most of the budget needs no memory until it is used."""

import pytest
import rig
import torch
from rig import DEVICE, ROOM, UNIT, pattern, squeeze, tight_session
from support import assert_bit_identical

import ebbtide

HUGE = 100 * ROOM
# Most of the room, but it fits.
LARGE = 17 * UNIT // 4


def small(**options):
    return torch.ones(1, 1, 1, 1, device=DEVICE, **options)


FACTORIES = {
    "empty": lambda count: torch.empty(count, dtype=torch.float16, device=DEVICE),
    "no index": lambda count: torch.empty(count, device=DEVICE.type, requires_grad=True),
    "channels last": lambda count: torch.empty(
        2, 4, 2, count // 16, device=DEVICE, memory_format=torch.channels_last
    ),
    "strided": lambda count: torch.empty_strided((count // 4, 4), (1, count // 4), device=DEVICE),
    "like": lambda count: torch.empty_like(small().expand(2, 1, 2, count // 4)),
    "new": lambda count: small(dtype=torch.uint8).new_empty(count, dtype=torch.float64),
}


def describe(tensor):
    layout = tensor.shape, tensor.stride(), tensor.untyped_storage().nbytes(), tensor.dtype
    return layout, tensor.device, tensor.requires_grad, tensor.is_inference(), tensor._version


@rig.hollow
@pytest.mark.parametrize("factory", FACTORIES)
def test_an_empty_tensor_larger_than_the_budget_is_stocks_but_for_its_memory(factory):
    expected = describe(FACTORIES[factory](ROOM))
    with tight_session(must_evict=False) as session:
        assert describe(FACTORIES[factory](ROOM)) == expected
        assert session.stats().resident_bytes == 0


def test_it_evicts_nothing_and_takes_no_room_in_the_lower_tiers():
    with tight_session(host_budget=4 * ROOM, disk_budget=0) as session:
        tensor = pattern().to(DEVICE)
        untouched = torch.empty(HUGE, dtype=torch.uint8, device=DEVICE)
        assert session.stats().swapped_out_bytes == 0
        squeeze()
        assert_bit_identical(tensor.cpu(), pattern())
        del untouched


@pytest.mark.parametrize("use", [torch.Tensor.zero_, torch.Tensor.data_ptr])
def test_using_it_is_refused_with_a_budget_that_would_hold_it(use):
    with tight_session(must_evict=False):
        untouched = torch.empty(HUGE, dtype=torch.uint8, device=DEVICE)
        with pytest.raises(ebbtide.BudgetError, match="Use a budget of at least") as caught:
            use(untouched)
        assert caught.value.needed_bytes > HUGE
        del untouched, caught


def test_one_that_fits_is_loaded_by_its_first_use_and_then_moves_like_any_other():
    values = pattern(LARGE / UNIT)
    with tight_session() as session:
        tensor = torch.empty(values.shape, device=DEVICE)
        assert session.stats().resident_bytes == 0
        tensor.copy_(values)
        squeeze()
        assert session.stats().swapped_out_bytes >= LARGE
        assert_bit_identical(tensor.cpu(), values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize("read_after_closing", [False, True])
def test_deterministic_mode_fills_it_as_in_stock(monkeypatch, dtype, read_after_closing):
    def allocate(device):
        was_on = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
        with monkeypatch.context() as patch:
            patch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
            tensor = torch.empty(LARGE // dtype.itemsize, dtype=dtype, device=device)
        torch.use_deterministic_algorithms(was_on)
        return tensor

    with tight_session(must_evict=False) as session:
        tensor = allocate(DEVICE)
        assert session.stats().resident_bytes == 0
        if not read_after_closing:
            tensor = tensor.cpu()
    assert_bit_identical(tensor.cpu(), allocate("cpu"))


def test_its_deterministic_filling_is_not_skipped_by_running_in_blocks(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    with tight_session(must_evict=False):
        untouched = torch.empty(2 * ROOM // 4096, 1024, device=DEVICE)
        with pytest.raises(ebbtide.BudgetError):
            untouched.amax(-1)


def test_a_bare_storage_of_that_size_gets_its_room():
    with tight_session():
        others = [pattern(seed=seed).to(DEVICE) for seed in range(8)]
        assert torch.UntypedStorage(LARGE, device=DEVICE).nbytes() == LARGE
        assert_bit_identical(rig.on_cpu(others), [pattern(seed=seed) for seed in range(8)])
