"""Reaching a tensor that is away, by routes that pass no operator."""

import copy
import ctypes
import io
import pickle

import pytest
import rig
import torch
from networks import mlp, rows
from rig import DEVICE, check_against_stock, pattern, sim, simulated, squeeze, tight_session
from support import assert_bit_identical

import ebbtide


def saved_and_loaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file, **options)
    file.seek(0)
    return torch.load(file)


def through_storage(tensor):
    return torch.empty(0).set_(tensor.untyped_storage().cpu())


def grown(tensor):
    count = tensor.numel()
    return tensor.resize_(2 * count)[:count]


def storage_grown(tensor):
    tensor.untyped_storage().resize_(2 * tensor.nbytes)
    return tensor


ROUTES = {
    "save": saved_and_loaded,
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)),
    "deepcopy": copy.deepcopy,
    "list": lambda tensor: torch.tensor(tensor.tolist()),
    "storage": through_storage,
    "resize": grown,
    "storage resize": storage_grown,
    "set": lambda tensor: torch.empty(0, device=DEVICE).set_(tensor.untyped_storage()),
    "lazy clone": lambda tensor: tensor._lazy_clone(),
    "data": lambda tensor: tensor.data,
    "pinned": lambda tensor: torch.empty(tensor.shape, pin_memory=True).copy_(tensor),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_swapped_tensor_reads_correctly(route):
    with tight_session():
        tensor = pattern().to(DEVICE)
        squeeze()
        result = ROUTES[route](tensor)
        squeeze()
        assert_bit_identical(result.cpu(), pattern())


@pytest.mark.parametrize("route", ["save", "deepcopy", "storage resize"])
def test_bare_storages_get_room_on_a_full_device(route):
    with tight_session():
        results = [ROUTES[route](pattern(seed=seed).to(DEVICE)) for seed in range(24)]
        assert_bit_identical(rig.on_cpu(results), [pattern(seed=seed) for seed in range(24)])


@simulated
def test_a_kernel_that_takes_an_address_reads_and_writes_the_tensor():
    rig.configure(schedule="eager")
    with tight_session():
        tensor = pattern().to(DEVICE)
        squeeze()
        tensor.sum()
        squeeze()
        first = ctypes.c_float.from_address(tensor.data_ptr())
        assert first.value == pattern()[0]
        first.value = 7
        squeeze()
        assert tensor[0].item() == 7


@simulated
def test_a_custom_operator_writes_a_tensor_that_is_not_its_argument():
    @torch.library.custom_op("ebbtide_test::poke", mutates_args=())
    def poke(x: torch.Tensor) -> torch.Tensor:
        total = hidden.sum()
        ctypes.c_float.from_address(hidden.data_ptr()).value = 7
        return x + total

    rig.configure(schedule="eager")
    with tight_session():
        hidden = pattern().to(DEVICE)
        squeeze()
        poke(torch.ones(1, device=DEVICE))
        squeeze()
        assert hidden[0].item() == 7
        hidden = None  # The operator outlives the test.


def test_a_kept_tensor_keeps_its_address_and_is_reported():
    with tight_session() as session:
        tensor = pattern().to(DEVICE)
        squeeze()
        address = ebbtide.keep(tensor).data_ptr()
        squeeze()
        assert tensor.data_ptr() == address
        assert_bit_identical(tensor.cpu(), pattern())
        assert session.stats().unmanaged_bytes["kept"] == tensor.nbytes


@pytest.mark.parametrize("export", [lambda x: x, lambda x: torch.utils.dlpack.to_dlpack(x)])
def test_an_exported_tensor_stays_shared(export):
    with tight_session():
        tensor = pattern().to(DEVICE)
        squeeze()
        imported = torch.from_dlpack(export(tensor))
        squeeze()
        imported.add_(1)
        assert_bit_identical(tensor.cpu(), pattern() + 1)


def test_a_tensor_that_is_recorded_on_another_stream_is_left_alone():
    side = torch.Stream(DEVICE)
    with tight_session() as session:
        tensor = pattern().to(DEVICE)
        squeeze()
        tensor.record_stream(side)
        assert session.stats().unmanaged_bytes["used on several streams"] == tensor.nbytes
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            result = tensor.cpu()
        assert_bit_identical(result, pattern())


@rig.hollow
def test_saved_tensors_of_every_layout():
    def program():
        x = rows().requires_grad_()
        y = x
        for _ in range(6):
            y = y.t().sin()
            y = y[::2].cos().repeat(2, 1) + y[:1].expand_as(y).tanh() * y[3, 4].exp()
            z = torch.view_as_complex(torch.stack([y.sin(), y.cos()], -1))
            y = y * (z.conj() * (z + 1)).real
            y = y + y[:0].sin().sum()
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return x.grad

    check_against_stock(program)


@rig.hollow
def test_double_backward_and_functional_gradients():
    def program():
        model, x = mlp(6).eval(), rows().requires_grad_()
        (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        first.square().sum().backward()
        return model[0].weight.grad, torch.func.grad(lambda x: model(x).sum())(x.detach())

    check_against_stock(program)


@rig.hollow
def test_inference_mode_first():
    def program():
        model = mlp(32)
        with torch.inference_mode():
            first = model(rows())
        model(rows()).sum().backward()
        return first, model[0].weight.grad

    check_against_stock(program)


@simulated
def test_graph_capture_is_refused():
    if not ebbtide._adapter.load().sees_capture:
        pytest.skip("this torch cannot ask a stream, so only CUDA's graphs are refused")
    with tight_session(must_evict=False):
        tensor = pattern().to(DEVICE)
        sim.set_capturing(True)
        try:
            with pytest.raises(RuntimeError, match="cannot be captured"):
                tensor + 1
        finally:
            sim.set_capturing(False)
        assert_bit_identical(tensor.cpu(), pattern())
