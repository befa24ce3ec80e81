"""Wrappers stand in for what they wrap."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from support import assert_bit_identical, pattern, run_python
from torch import nn

import ebbtide

REGIONS = [ebbtide.checkpoint_wrapper, ebbtide.swap_wrapper]
WRAPPERS = [*REGIONS, ebbtide.checkpoint_exclude_wrapper]
X = pattern(1).view(-1, 64)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("scale", torch.rand(64))
        self.register_buffer("cache", torch.rand(64), persistent=False)
        self.count = 0

    def forward(self, x, *, function=torch.sin):
        return function(super().forward(x) * self.scale)

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def model(wrapper=lambda module: module, seed=0):
    torch.manual_seed(seed)
    inner = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    return nn.Sequential(wrapper(Scaled()), wrapper(inner), nn.Linear(64, 4))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_names_are_unchanged(wrapper):
    stock = model()
    for wrapped in (model(wrapper), wrapper(model())):
        assert_bit_identical(dict(wrapped.state_dict()), dict(stock.state_dict()))
        for names in (nn.Module.named_parameters, nn.Module.named_buffers):
            for remove_duplicate in (True, False):
                assert_bit_identical(
                    list(names(wrapped, remove_duplicate=remove_duplicate)), list(names(stock))
                )
        assert dict(wrapped.named_modules()).keys() == dict(stock.named_modules()).keys()
        assert wrapped.get_parameter("1.0.weight") is wrapped[1][0].weight
        assert sum(isinstance(module, Scaled) for module in wrapped.modules()) == 1


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("assign", [False, True])
def test_state_loads_both_ways(wrapper, assign):
    for source, target in ((model(), model(wrapper, 1)), (model(wrapper), model(seed=1))):
        source[0].count = 5
        target.load_state_dict(source.state_dict(), assign=assign)
        assert_bit_identical(dict(target.state_dict()), dict(source.state_dict()))
        assert_bit_identical(target(X), source(X))
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"1\.nothing"'):
        model(wrapper).load_state_dict({**model().state_dict(), "1.nothing": X})


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_attributes_and_indexing_are_forwarded(wrapper):
    original = model()
    wrapped = wrapper(original)
    assert len(wrapped) == 3 and list(wrapped) == list(original) and wrapped[-1] is original[2]
    wrapped[2] = nn.Identity()
    wrapped.note, wrapped.extra = "text", nn.Parameter(torch.ones(1))
    assert isinstance(original[2], nn.Identity) and original.note == "text"
    assert "extra" in dict(original.named_parameters())
    del wrapped.note
    assert not hasattr(wrapped, "note")
    assert wrapped.eval().double() is wrapped
    assert not wrapped.training and not original[1][1].training
    assert original[0].scale.dtype == torch.float64
    assert repr(wrapper(nn.ReLU())) == f"{wrapper.__name__}(ReLU())"
    assert wrapper(Scaled())


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_copies_are_whole_and_their_own(wrapper):
    wrapped, file = model(wrapper), io.BytesIO()
    torch.save(wrapped, file)
    file.seek(0)
    for twin in (copy.deepcopy(wrapped), torch.load(file, weights_only=False)):
        twin(X).sum().backward()
        assert repr(twin) == repr(wrapped)
        assert all(weight.grad is not None for weight in twin.parameters())
        assert all(weight.grad is None for weight in wrapped.parameters())


def test_a_copy_shares_its_pool():
    wrapped = ebbtide.swap_wrapper(Scaled(), cpu_pool=ebbtide.PinnedMemoryPool("1MiB"))
    assert_bit_identical(copy.deepcopy(wrapped)(X), wrapped(X))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_keyword_arguments_reach_the_module_whatever_their_names(wrapper):
    original = Scaled()
    assert_bit_identical(wrapper(original)(X, function=torch.cos), original(X, function=torch.cos))
    names = {"debug": 1, "policy_fn": 2, "self": 3, "use_reentrant": True}
    assert wrapper(dict)(**names) == names


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_functions_and_methods_are_wrapped(wrapper):
    class Model(nn.Module):
        @wrapper
        def forward(self, x):
            """Text."""
            return self.part(x)

        def part(self, x):
            return x.sin()

    instance = Model()
    instance.part = part = wrapper(instance.part)
    assert instance.part is part
    assert_bit_identical(instance(X), X.sin())
    assert instance.forward.__doc__ == "Text."
    assert list(inspect.signature(instance.forward).parameters) == ["x"]
    assert_bit_identical(pickle.loads(pickle.dumps(wrapper(torch.sin)))(X), X.sin())
    with pytest.raises(TypeError, match="module or a function, not a Tensor"):
        wrapper(X)


@pytest.mark.parametrize("first", REGIONS)
@pytest.mark.parametrize("second", REGIONS)
def test_overlapping_wrappers_are_an_error(first, second):
    with pytest.raises(ValueError, match=f"overlap.*its argument is already in a {first.__name__}"):
        second(first(Scaled()))
    with pytest.raises(ValueError, match=r"overlap.*'0' in this Sequential is already"):
        second(model(first))
    outer = first(model())
    with pytest.raises(ValueError, match=r"overlap.*this Linear is '1\.0' in a Sequential"):
        second(outer[1][0])


def test_what_does_not_overlap_is_allowed():
    shared = nn.Tanh()
    layers = [ebbtide.checkpoint_wrapper(nn.Sequential(Scaled(), shared)) for _ in range(2)]
    excluded = ebbtide.checkpoint_exclude_wrapper(ebbtide.swap_wrapper(Scaled()))
    layers.append(ebbtide.checkpoint_wrapper(nn.Sequential(Scaled(), excluded)))
    whole = nn.Sequential(*layers)
    whole(X).sum().backward()
    assert all(weight.grad is not None for weight in whole.parameters())


def test_a_layer_may_be_sharded_before_or_after_it_is_wrapped():
    run_python("""
        import torch, torch.distributed as dist, ebbtide
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        from support import assert_bit_identical

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = dist.init_device_mesh("cpu", (1,))

        def shard(module):
            return fully_shard(module, mesh=mesh)

        def train(prepare):
            torch.manual_seed(0)
            layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)]
            calls = []
            layers[0][0].register_forward_hook(lambda *_: calls.append(None))
            model = shard(nn.Sequential(*map(prepare, layers), nn.Linear(8, 2)))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model(torch.ones(4, 8)).sum().backward()
                optimizer.step()
            return {name: each.full_tensor() for name, each in model.named_parameters()}, len(calls)

        expected, _ = train(shard)
        for wrap, passes in ((ebbtide.checkpoint_wrapper, 6), (ebbtide.swap_wrapper, 3)):
            for prepare in (lambda layer: wrap(shard(layer)), lambda layer: shard(wrap(layer))):
                actual, calls = train(prepare)
                assert_bit_identical(actual, expected)
                assert calls == passes
        dist.destroy_process_group()
    """)
