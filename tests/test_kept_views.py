"""An input that is changed through a view or an address, unseen, spoils no replay."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    MiB,
    array_at,
    assert_bit_identical,
    check_against_stock,
    check_recomputed,
    is_dropped,
    pattern,
    run_python,
    tight_session,
    unannounced_address,
)

import ebbtide
from ebbtide import _adapter

VIEWS = {
    "numpy": lambda x: x.detach().numpy(),
    "dlpack": lambda x: np.from_dlpack(x.detach()),
    "data_ptr": lambda x: array_at(x.data_ptr(), x),
    "storage": lambda x: array_at(x.untyped_storage().data_ptr(), x),
}
if hasattr(torch.Tensor, "const_data_ptr"):
    VIEWS["const_data_ptr"] = lambda x: array_at(x.const_data_ptr(), x)


def train_on_refills(staging, view):
    """Autograd does not save the staging buffer, so stock lets it change before backward."""
    view[:] = pattern(1).numpy()
    weight, logged = torch.ones(1, requires_grad=True), []
    for _ in range(2):
        hidden, loss = [], 0
        for _ in range(2):
            for _ in range(30):
                hidden.append(staging + weight)
                loss += hidden[-1].sin().sum()
            view *= 0.5
        logged += [each[:4].tolist() for each in hidden[::10]]
        loss.backward()
        del hidden, loss
    return weight.grad, logged


@pytest.mark.parametrize("route", VIEWS)
@pytest.mark.parametrize("made", ["in the session", "before it"])
def test_a_staging_buffer_is_refilled_before_backward(route, made):
    def buffer():
        return (staging := pattern(1)), VIEWS[route](staging)

    earlier = buffer()
    check_recomputed(
        lambda: train_on_refills(*(earlier if made == "before it" else buffer())), 32 * MiB
    )


@pytest.mark.parametrize("route", ["numpy", "storage"])
def test_a_mapped_batch_is_refilled_before_backward(route, tmp_path):
    torch.save(pattern(1), tmp_path / "batch.pt")

    def program():
        staging = torch.load(tmp_path / "batch.pt", mmap=True)
        return train_on_refills(staging, VIEWS[route](staging))

    check_recomputed(program, 32 * MiB)


@pytest.mark.parametrize("route", VIEWS)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_is_changed_through_a_view_before_backward(route, frozen):
    def program():
        weight = torch.nn.Parameter(pattern(1), requires_grad=not frozen)
        view, bias = VIEWS[route](weight), torch.ones(1, requires_grad=True)
        loss = sum((weight + bias).sin().sum() for _ in range(60))
        view += 1
        loss.backward()
        return bias.grad, weight.grad

    check_recomputed(program, 32 * MiB)


def test_a_weight_that_was_exported_before_the_first_session_is_changed_before_backward():
    script = """
        import numpy, support, torch
        weight, other = (torch.nn.Parameter(support.pattern(1)) for _ in range(2))
        view = numpy.from_dlpack(weight.detach())
        transposed, other.grad = other.detach().t(), support.pattern(1)
        from ebbtide._torch.storages import exported_storages
        assert [each._cdata for each in exported_storages()] == [weight.untyped_storage()._cdata]

        def program():
            view[:] = 0.5
            loss = sum((weight + 1).sin().sum() for _ in range(60))
            view[:] = 2
            return torch.autograd.grad(loss, weight)

        support.check_recomputed(program, 32 << 20)
    """
    run_python(script)


@pytest.mark.parametrize("other_threads", [0, 1])
def test_a_replay_makes_room_by_evicting_tensors_that_have_views(other_threads):
    def program():
        x = leaf = pattern(2).requires_grad_()
        for _ in range(8):
            x = x.sin()
        if ebbtide.Session.get_active():
            _adapter.load().stress.push_out(drop=True)
        buffers = [pattern(1, seed).numpy() for seed in range(40)]
        return x.detach().sum(), torch.autograd.grad(x.sum(), leaf), [each[5] for each in buffers]

    with ThreadPoolExecutor(1) as pool:
        list(pool.map(abs, range(other_threads)))
        assert check_against_stock(program, 24 * MiB).recomputed_bytes > 0


@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.tolist, torch.Tensor.numpy])
def test_a_weight_changed_through_an_unknown_address_is_an_error_and_never_a_wrong_number(read):
    weight = pattern().requires_grad_()
    values = array_at(unannounced_address(weight), weight)
    with tight_session(40 * MiB, disk_budget=0):
        tensor, filling = weight.exp().sin().detach(), []
        while not is_dropped(tensor):
            filling.append(torch.zeros(MiB, dtype=torch.uint8))
        del filling
        values[12345] += 1
        with pytest.raises(RuntimeError, match=r"aten::exp was changed through its address"):
            read(tensor)
        values[12345] = pattern()[12345].item()
        assert_bit_identical(tensor, pattern().exp().sin())
