"""How long an address lasts, by each route that gives one."""

import contextlib
import threading
import types

import pytest
import rig
import torch
from addresses import address_by_exchange, address_in_cpp, export_by_exchange, tensor_at
from rig import DEVICE, UNIT, check_against_stock, pattern, squeeze, tight_session
from support import assert_bit_identical

import ebbtide
from ebbtide._torch import device_routes, patch

ReadOnly = getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", None)
needs_read_only = pytest.mark.skipif(ReadOnly is None, reason="this torch has no such wrapper")
needs_materializer = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch does not report addresses that C++ takes"
)

ROUTES = [
    pytest.param(torch.Tensor.data_ptr, id="tensor"),
    pytest.param(lambda tensor: tensor.untyped_storage().data_ptr(), id="storage"),
    pytest.param(address_by_exchange, id="exchange"),
    pytest.param(address_in_cpp, id="C++", marks=needs_materializer),
    pytest.param(
        lambda tensor: address_by_exchange(ReadOnly(tensor)), id="read-only", marks=needs_read_only
    ),
    pytest.param(
        lambda tensor: tensor.const_data_ptr(),
        id="const",
        marks=pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="too old"),
    ),
]


def away(units=0.5):
    tensor = pattern(units).to(DEVICE)
    squeeze()
    return tensor


def filled(count, units=0.5):
    size = [int(units * UNIT) // 4]
    return [torch.full(size, float(index), device=DEVICE) for index in range(count)]


def is_at(address, tensor):
    """Whether the address still shows the tensor's values. Only if it was not revoked."""
    return torch.equal(tensor_at(address, tensor).cpu(), tensor.cpu())


def fill_the_room():
    assert torch.ones(9 * UNIT // 8, device=DEVICE)[-1].item() == 1


@pytest.mark.parametrize("address_of", ROUTES)
def test_an_address_outlasts_operators_that_evict_all_else(address_of):
    with tight_session() as session:
        tensor = away()
        address = address_of(tensor)
        squeeze()
        tensor.add_(1)
        squeeze()
        assert_bit_identical(tensor_at(address, tensor).cpu(), pattern() + 1)
        assert session.stats().revoked_addresses == 0


def test_a_late_write_is_kept_and_the_tensor_moves_again_after_the_step():
    with tight_session() as session:
        tensor = away(2)
        address = tensor.data_ptr()
        squeeze()
        tensor_at(address, tensor).add_(1)
        session.step()
        fill_the_room()
        assert_bit_identical(tensor.cpu(), pattern(2) + 1)
        assert session.stats().revoked_addresses == 0


@pytest.mark.parametrize("address_of", ROUTES[:4])
def test_the_budget_revokes_the_oldest_addresses_and_no_value_is_lost(address_of):
    with tight_session() as session:
        tensors = filled(40, 0.25)
        addresses = []
        for tensor in tensors:
            addresses.append(address_of(tensor))
            assert address_of(tensors[0]) == addresses[0]  # which makes it new again
        revoked = session.stats().revoked_addresses
        assert 16 <= revoked <= 28
        for index in [0, *range(1 + revoked, 40)]:
            assert tensor_at(addresses[index], tensors[index])[-1].item() == index
        assert session.stats().revoked_addresses == revoked
        assert [tensor[-1].item() for tensor in tensors] == list(range(40))


def test_an_operator_that_needs_the_memory_gets_it():
    with tight_session() as session:
        tensor = away(2)
        tensor_at(tensor.data_ptr(), tensor).add_(1)
        fill_the_room()
        assert session.stats().revoked_addresses == 1
        assert_bit_identical(tensor.cpu(), pattern(2) + 1)


@rig.hollow
def test_a_kernels_arguments_that_do_not_fit_together_are_refused():
    def take_addresses():
        tensors = filled(3, 2.5)
        addresses = [tensor.data_ptr() for tensor in tensors]
        assert all(map(is_at, addresses, tensors))

    with tight_session() as session:
        with pytest.raises(ebbtide.BudgetError, match=r"data_ptr needs") as caught:
            take_addresses()
        more = caught.value.needed_bytes - session.stats().budget_bytes
        del caught
    with tight_session(rig.ROOM + more, must_evict=False):
        take_addresses()


@rig.hollow
def test_training_through_kernels_that_use_an_address_some_operators_later():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            result = torch.empty_like(x)
            source, target = x.data_ptr(), result.data_ptr()
            scale = torch.ones_like(x).mul_(1.5)
            tensor_at(target, x).copy_(tensor_at(source, x).sin().mul_(scale))
            context.save_for_backward(x)
            return result

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            source = x.data_ptr()
            return gradient * 1.5 * tensor_at(source, x).cos()

    def program():
        x = torch.rand(UNIT // 8, device=DEVICE, requires_grad=True)
        for _ in range(2):
            y = x
            for _ in range(10):
                y = Sine.apply(y + 1)
            y.sum().backward()
            if session := ebbtide.Session.get_active():
                session.step()
        return x.grad

    assert check_against_stock(program).last_step.over_budget_bytes == 0


@rig.hollow
@pytest.mark.parametrize(("count", "spared"), [(2, 2), (7, 0)])
def test_the_plan_spares_lent_tensors_if_they_fit(tmp_path, count, spared):
    def program():
        lent, others = filled(count, 1), filled(6, 1)
        for tensor in lent:
            tensor.add_(1).data_ptr()
        for tensor in others * 2 + lent:
            tensor.mul_(2)
        if session := ebbtide.Session.get_active():
            session.step()
            session.save_trace(tmp_path / "trace.json")
        return lent, others

    check_against_stock(program)
    saved = ebbtide.planning.load_trace(tmp_path / "trace.json")
    kept = {i for i, storage in enumerate(saved.trace.storages) if storage.policy == "MUST_SAVE"}
    swapped = {swap.storage for swap in ebbtide.planning.make_plan(saved.trace, saved.limits).swaps}
    assert len(kept) == spared
    assert swapped
    assert not swapped & kept


def test_addresses_that_a_backward_pass_took_last_are_free_again_after_the_step():
    class Raw(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sum())
        backward = staticmethod(lambda context, _: large.data_ptr() and None)

    with tight_session() as session:
        large = pattern(4).to(DEVICE)
        Raw.apply(torch.ones(1, device=DEVICE, requires_grad=True)).backward()
        session.step()
        fill_the_room()


def test_with_no_budget_swapped_memory_goes_back_after_the_next_operator():
    base = torch.accelerator.memory_allocated()
    tensor = ebbtide.empty_with_swapped_memory(UNIT // 4, device=DEVICE).fill_(3)
    address = tensor.data_ptr()
    assert torch.accelerator.memory_allocated() - base >= UNIT
    assert tensor_at(address, tensor)[-1].item() == 3
    assert torch.accelerator.memory_allocated() - base < UNIT


_gate = threading.Barrier(2, timeout=60)


@torch.library.custom_op("ebbtide_test::wait_at_gate", mutates_args=())
def _wait_at_gate(tensor: torch.Tensor) -> None:
    _gate.wait()
    _gate.wait()


@contextlib.contextmanager
def in_use_by_another_thread(tensor):
    thread = threading.Thread(target=_wait_at_gate, args=[tensor])
    thread.start()
    _gate.wait()
    try:
        yield
    finally:
        _gate.wait()
        thread.join()


@pytest.mark.parametrize("address_of", ROUTES[:4])
def test_an_address_taken_during_another_threads_operator_lasts(address_of):
    with tight_session():
        tensor = away()
        with in_use_by_another_thread(tensor):
            address = address_of(tensor)
        squeeze()
        tensor_at(address, tensor).add_(1)
        assert_bit_identical(tensor.cpu(), pattern() + 1)


_noted_addresses = []


@torch.library.custom_op("ebbtide_test::note_addresses", mutates_args=())
def _note_addresses(x: torch.Tensor) -> torch.Tensor:
    result, scratch = x + 1, x + 2
    _noted_addresses[:] = [tensor.data_ptr() for tensor in (x, result, scratch)]
    return result


def test_addresses_that_a_custom_operator_takes_last_until_the_step_ends():
    with tight_session() as session:
        argument = away(1)
        result = _note_addresses(argument)
        squeeze()
        for address in _noted_addresses[:2]:
            tensor_at(address, result).mul_(2)
        session.step()
        fill_the_room()
        assert_bit_identical([argument.cpu(), result.cpu()], [pattern(1) * 2, (pattern(1) + 1) * 2])
        assert session.stats().revoked_addresses == 0


def test_an_export_by_the_c_exchange_holds_its_tensor_until_it_is_deleted():
    with tight_session() as session:
        tensor = away(2)
        exported = export_by_exchange(tensor)
        session.step()
        with pytest.raises(ebbtide.BudgetError):
            fill_the_room()
        tensor_at(exported.tensor.address, tensor).add_(1)
        exported.delete()
        fill_the_room()
        assert_bit_identical(tensor.cpu(), pattern(2) + 1)


def test_an_export_inside_an_operator_holds_its_result_only_until_it_is_deleted():
    @torch.library.custom_op("ebbtide_test::exported", mutates_args=())
    def exported(x: torch.Tensor) -> torch.Tensor:
        result = x + 1
        export_by_exchange(result).delete()
        return result

    with tight_session():
        result = exported(pattern(2).to(DEVICE))
        fill_the_room()
        assert_bit_identical(result.cpu(), pattern(2) + 1)


@rig.hollow
@pytest.mark.parametrize("count", range(17, 22))
def test_an_older_address_costs_none_of_those_of_one_kernel_that_fit(count):
    def distinct(older):
        session.step()
        for tensor in older:
            tensor.data_ptr()
        small.add_(1)
        return len({int(tensor.data_ptr()) for tensor in tensors[:count]})

    with tight_session() as session:
        tensors, small = filled(30, 0.25), torch.ones(4, device=DEVICE)
        alone = distinct([])
        assert distinct(tensors[-1:]) == distinct(tensors[-2:]) == alone
        assert alone == count or count > 17


@needs_read_only
def test_a_read_only_export_works_and_stays_in_place():
    with tight_session() as session:
        tensor = away()
        imported = torch.from_dlpack(ReadOnly(tensor).__dlpack__())
        session.step()
        squeeze()
        assert_bit_identical(imported.cpu(), pattern())
        assert torch.from_dlpack(ReadOnly(torch.ones(1)).__dlpack__()).item() == 1


def test_a_subclass_still_knows_the_methods_that_give_addresses():
    known = {torch._C.TensorBase.data_ptr: "address"}

    class Answering(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *args, **kwargs):
            return known.get(function) or super().__torch_function__(function, *args, **kwargs)

    with tight_session():
        assert away().as_subclass(Answering).data_ptr() == "address"


def test_torchs_calls_to_nccl_are_wrapped():
    with tight_session(must_evict=False):
        names = ["_nccl_reduce", "_nccl_broadcast", "_nccl_all_reduce"]
        names += ["_broadcast_coalesced"] if torch.__version__ < "2.13" else []
        assert all(hasattr(getattr(torch._C, name), "__wrapped__") for name in names)


def test_such_a_call_finds_its_tensors_in_place_between_its_own_operators():
    """It stands in for NCCL, which would need a second device."""

    def broadcast(tensors):
        addresses = [address_in_cpp(tensor) for tensor in tensors]
        scratch = [torch.zeros(UNIT // 8, device=DEVICE) for _ in range(4)]
        del scratch
        for address, tensor in zip(addresses, tensors, strict=True):
            tensor_at(address, tensor).add_(1)

    owner = types.SimpleNamespace(broadcast=broadcast)
    patch.wrap(owner, "broadcast", device_routes._run_collective)
    with tight_session() as session:
        tensors = filled(16)
        owner.broadcast(tensors[:3])
        squeeze()
        assert [tensor[0].item() for tensor in tensors[:4]] == [1, 2, 3, 3]
        with pytest.raises(ebbtide.BudgetError, match="DistributedDataParallel"):
            owner.broadcast(tensors)
        assert session.stats().revoked_addresses == 0
