"""Programs that take addresses only to find out which tensors share memory, as checkpoints do."""

import copy
import io
import pickle

import pytest
import rig
import torch
from addresses import tensor_at
from rig import DEVICE, UNIT, pattern, tight_session
from support import assert_bit_identical

import ebbtide

COUNT = 36  # of a quarter of a unit each, which is more than the room


def filled(count=COUNT):
    return [torch.full([UNIT // 16], float(index), device=DEVICE) for index in range(count)]


def of_storage(tensor):
    return tensor.untyped_storage().data_ptr()


@rig.hollow
@pytest.mark.parametrize("address_of", [of_storage, torch.Tensor.data_ptr])
def test_storages_that_take_turns_at_one_address_are_told_apart(address_of):
    with tight_session():
        tensors = filled()
        addresses = [address_of(tensor) for tensor in tensors]
        assert len({int(address) for address in addresses}) < COUNT
        assert len(set(addresses)) == COUNT
        assert sum(a != b for a in addresses for b in addresses) == COUNT * (COUNT - 1)


@rig.hollow
def test_a_storage_that_has_moved_is_known_again_but_a_stale_address_of_a_tensor_is_not():
    with tight_session():
        tensors = filled()
        before = [(of_storage(tensor), tensor.data_ptr()) for tensor in tensors]
        indices = {storage: index for index, (storage, _) in enumerate(before)}
        moved = 0
        for index in [*range(1, COUNT), 0]:
            tensor, cached = tensors[index], before[index][1]
            assert indices[of_storage(tensor)] == index
            assert (tensor.data_ptr() == cached) == (int(tensor.data_ptr()) == int(cached))
            moved += tensor.data_ptr() != cached
        assert moved > 0


def test_such_an_address_is_a_real_one_and_adds_up_as_a_number():
    with tight_session():
        tensors = filled()
        assert sum(type(tensor.data_ptr()) is not int for tensor in tensors) > 0
        for index, tensor in enumerate(tensors):
            start, inner = of_storage(tensor), tensor[16:].data_ptr()
            assert start == tensor.data_ptr() == inner - 64
            assert start + 64 == 64 + start == inner > start
            assert inner - start == inner - int(start) == 64
            assert start % 256 == 0
            assert pickle.loads(pickle.dumps(inner)) == copy.deepcopy(inner) == int(inner)
            assert tensor_at(start, tensor)[-1].item() == index


def test_addresses_are_plain_numbers_while_nothing_moves():
    with tight_session(must_evict=False):
        for _ in range(3):
            assert {type(tensor.data_ptr()) for tensor in filled(3)} == {int}


def test_torch_saves_shared_storages_once_and_others_of_any_type_apart():
    def state(device):
        tensors = [pattern(0.25, seed).to(device) for seed in range(COUNT)]
        views = [each.view(torch.int32) if i % 5 else each for i, each in enumerate(tensors)]
        return [*views, tensors[0][8:]]

    file = io.BytesIO()
    with tight_session():
        torch.save(state(DEVICE), file)
    file.seek(0)
    loaded = torch.load(file, "cpu")
    assert_bit_identical(loaded, state("cpu"))
    assert of_storage(loaded[-1]) == of_storage(loaded[0])


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_larger_than_the_budget_is_loaded_and_saved_as_in_stock(tmp_path, tied):
    transformers = pytest.importorskip("transformers")
    width = 1024
    config = transformers.LlamaConfig(
        vocab_size=width,  # Every matrix has one size, so each can take another's place.
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=4,
        num_attention_heads=4,
        tie_word_embeddings=tied,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "stock")
    with tight_session() as session:
        model = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path / "stock", device_map={"": rig.DEVICE}, use_kernels=False
        )
        model.save_pretrained(tmp_path / "ours")
    assert session.stats().revoked_addresses > 0
    stock, ours = ((tmp_path / name / "model.safetensors") for name in ("stock", "ours"))
    assert (b"lm_head.weight" in ours.read_bytes()[:65536]) != tied
    identical = ours.read_bytes() == stock.read_bytes()
    assert identical


@rig.hollow
def test_a_kept_tensors_address_equals_itself_in_later_steps():
    with tight_session() as session:
        tensors = filled()
        for tensor in tensors:
            tensor.data_ptr()
        ebbtide.keep(tensors[0])
        address = tensors[0].data_ptr()
        session.step()
        assert tensors[0].data_ptr() in {address}
