"""Runs a program stock, and again with every storage forced out after each operator."""

import contextlib

import torch
from support import assert_bit_identical
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ebbtide
from ebbtide import _adapter
from ebbtide._torch.storages import storages_of

stress = _adapter.load().stress


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def contents(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).clone()


class FindWrites(TorchDispatchMode):
    """Notes each argument that an operator changes although the engine takes it to be read only."""

    def __init__(self):
        super().__init__()
        self.undeclared = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        schema, kwargs = op._schema, kwargs or {}
        names = [argument.name for argument in schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        held = {
            name: [each for each in storages_of(tensors_in(value)) if each.device.type == "cpu"]
            for name, value in given.items()
        }
        known = stress.written_arguments(schema.name, schema.overload_name)
        written = {each._cdata for index in known for each in held.get(names[index], [])}
        before = [
            (name, storage, contents(storage))
            for name, storages in held.items()
            for storage in storages
            if storage._cdata not in written and storage.data_ptr()
        ]
        result = op(*args, **kwargs)
        for name, storage, old in before:
            if not torch.equal(contents(storage), old):
                self.undeclared.add(f"{op}: {name}")
        return result


class PushOut(TorchDispatchMode):
    def __init__(self, drop):
        super().__init__()
        self.drop = drop

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        stress.push_out(drop=self.drop)
        return result


def outcome(program, mode):
    """What the program returns, or the kind of error with which torch refuses it."""
    torch.manual_seed(0)
    try:
        with mode:
            result = program()
    except Exception as error:
        if "ebbtide" in str(error):
            raise
        return type(error)
    values = [
        (leaf.to_dense() if leaf.layout != torch.strided else leaf).detach().resolve_neg().clone()
        if isinstance(leaf, torch.Tensor)
        else repr(leaf)
        for leaf in tree_leaves(result)
    ]
    return [*values, torch.get_rng_state()]


def check_forced(programs):
    """Returns the statistics of the runs that swap, and of those that replay.

    The stock runs are under a dispatch mode too, since one changes how some operators decompose.
    """
    writes = FindWrites()
    expected = {name: outcome(program, writes) for name, program in programs.items()}
    assert not writes.undeclared, writes.undeclared
    stats = []
    for drop in (False, True):
        session = ebbtide.Session("64GiB", device="cpu", recompute=drop)
        with contextlib.closing(session), session:
            for name, program in programs.items():
                try:
                    assert_bit_identical(outcome(program, PushOut(drop)), expected[name])
                except Exception as error:
                    error.add_note(f"{name}, {'replayed' if drop else 'swapped'}")
                    raise
        stats.append(session.stats())
    return stats
