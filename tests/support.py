"""Tight budgets, the kernel's view of memory, and bit-for-bit comparison."""

import contextlib
import ctypes
import gc
import os
import random
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import torch
from commands import child_environment

import ebbtide
from ebbtide import _adapter

MiB = 1 << 20
ROOM = 48 * MiB
TESTS = Path(__file__).parent


def seeded_share(cases, share, least=1):
    """The same few of many cases in every run, unless EBBTIDE_TEST_SHARE asks for more."""
    count = round(len(cases) * float(os.environ.get("EBBTIDE_TEST_SHARE", share)))
    chosen = random.Random(0).sample(range(len(cases)), min(max(count, least), len(cases)))
    return [cases[place] for place in sorted(chosen)]


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def budget_with_room(room):
    """A budget that leaves about `room` bytes for tensors in this process as it is now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with contextlib.closing(ebbtide.Session("1024GiB", device="cpu")) as probe, probe:
        fixed = sum(probe.stats().unmanaged_bytes.values())
    headroom = (20 + 2 * torch.get_num_threads()) * MiB
    return fixed + headroom + room


def reset_kernel_peak():
    Path("/proc/self/clear_refs").write_text("5")


@contextlib.contextmanager
def tight_session(room=ROOM, *, must_evict=True, **options):
    """Also checks that the kernel saw the budget hold, and that memory was given up."""
    budget = budget_with_room(room)
    with contextlib.closing(ebbtide.Session(budget, device="cpu", **options)) as session:
        with session:
            reset_kernel_peak()
            yield session
            assert status_bytes("VmHWM") <= budget
        assert session.stats().over_budget_bytes == 0
        assert evicted_bytes(session.stats()) > 0 or not must_evict


@contextlib.contextmanager
def blocks_forced(size=200_000):
    """Every operator that can runs in blocks of about that many bytes, unless that is 0."""
    stress = _adapter.load().stress
    stress.force_blocks(size)
    try:
        yield
    finally:
        stress.force_blocks(0)


def evict_all(*, drop):
    """Drops or swaps out every idle tensor. With no session, it does nothing."""
    if ebbtide.Session.get_active():
        _adapter.load().stress.push_out(drop=drop)


def evicted_bytes(counters):
    return counters.swapped_out_bytes + counters.dropped_bytes


def squeeze(room=ROOM):
    """Push every idle tensor out, by using newer ones that more than fill the room."""
    # With no gradients, a loop around this would be planned, and keep the tensors that it uses.
    torch.zeros(MiB // 16, requires_grad=True).neg()
    newer = [torch.zeros(4 * MiB, dtype=torch.uint8) for _ in range(room // (2 * MiB))]
    del newer


def is_swapped(tensor):
    return is_swapped_at(middle_of(tensor))


def is_swapped_at(address):
    return _mapping_at(address).endswith("(deleted)")


def is_dropped(tensor):
    return _mapping_at(middle_of(tensor)).split()[1].startswith("---")


def middle_of(tensor):
    """The address of the middle of the tensor's storage."""
    return unannounced_address(tensor) + tensor.untyped_storage().nbytes() // 2


def unannounced_address(tensor):
    """Of the tensor's storage, as native code can take it without the engine's knowledge."""
    return _adapter.load().stress.address_of(tensor.untyped_storage()._cdata)


def array_at(address, tensor):
    """A NumPy view of as many floats as the tensor has."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


def _mapping_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(end, 16) for end in line.split()[0].split("-"))
        if low <= address < high:
            return line
    raise AssertionError("the tensor's address is not mapped")


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def swapped_out(*tensors):
    squeeze()
    assert all(is_swapped(tensor) for tensor in tensors)


def pattern(mebibytes=4, seed=0):
    return torch.rand(mebibytes * MiB // 4, generator=torch.Generator().manual_seed(seed))


def assert_bit_identical(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(_bits(actual), _bits(expected))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_bit_identical(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_bit_identical(one, other)
    else:
        assert actual == expected


def _bits(tensor):
    values = tensor.detach().resolve_conj().flatten()
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def check_against_stock(program, room=ROOM, **options):
    """Run `program` with no session and then in a tight one. Returns the statistics."""
    torch.manual_seed(0)
    expected = program(), torch.get_rng_state()
    with tight_session(room, **options) as session:
        torch.manual_seed(0)
        actual = program(), torch.get_rng_state()
    assert_bit_identical(actual, expected)
    return session.stats()


def check_recomputed(program, room=ROOM):
    """With no disk, so that only recomputing can make it fit."""
    stats = check_against_stock(program, room, disk_budget=0)
    assert stats.recomputed_bytes > 0
    assert stats.swapped_out_bytes == 0
    return stats


def python_environment(**variables):
    """For a fresh process that can import the tests' modules."""
    search_path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return child_environment(**{"PYTHONPATH": search_path, **variables})


def run_python(source, *, before=(), check=True, **variables):
    """Run `source` in a fresh process, where it can import the tests' modules."""
    result = subprocess.run(
        [*before, sys.executable, "-c", textwrap.dedent(source)],
        env=python_environment(**variables),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0 or not check, result.stderr
    return result


def run_examples(page, setup=""):
    """Run a page's Python blocks in order, in one fresh process."""
    text = (TESTS.parent / "docs" / page).read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    run_python("\n".join([setup, *blocks]), PYTHONWARNINGS="error::RuntimeWarning")
