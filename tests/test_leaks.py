"""Memory, spill space, descriptors, threads and mappings all come back."""

import contextlib
import gc
import os
import random
from pathlib import Path

import torch
from models import mlp
from support import (
    ROOM,
    MiB,
    assert_bit_identical,
    budget_with_room,
    is_swapped,
    pattern,
    seeded_share,
    soon,
    status_bytes,
    tight_session,
)

import ebbtide


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def spill_space():
    """On disk, in this process's files that have no name."""
    files = [link.stat() for link in Path("/proc/self/fd").iterdir() if link.is_file()]
    return sum(file.st_blocks * 512 for file in files if file.st_nlink == 0)


def engine_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((task / "comm").read_text())
    return [name for name in names if name.startswith("ebbtide")]


def managed_bytes(session):
    return session.stats().resident_bytes + session.stats().spilled_bytes


def assert_levels_off(repeats, make_step):
    make_step()()
    with tight_session(24 * MiB) as session:
        others = managed_bytes(session)
        step, levels = make_step(), []
        for _ in range(repeats):
            step()
            levels.append((descriptors(), mappings(), managed_bytes(session)))
        del step
        # Tensors of earlier tests may count twice: resident, and with a copy on disk.
        assert managed_bytes(session) <= 2 * others
    early, late = levels[: repeats // 2], levels[repeats // 2 :]
    for kind, margin in enumerate([0, 40, 8 * MiB]):
        assert max(level[kind] for level in late) <= max(level[kind] for level in early) + margin


def test_fifty_steps_with_a_branch_that_never_reaches_the_loss():
    def make_step():
        trunk, branch = mlp(64, 512, 3), mlp(64, 512, 3)
        optimizer = torch.optim.AdamW([*trunk.parameters(), *branch.parameters()])

        def step():
            hidden = trunk(torch.randn(1024, 64))
            unused = branch(hidden)
            hidden.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.state.clear()  # Optimizers lie in reference cycles.
            return unused

        return step

    assert_levels_off(50, make_step)


def test_a_hundred_forwards_with_no_backward_and_no_collector():
    def make_step():
        model = mlp(64, 512, 6)
        return lambda: model(torch.randn(1024, 64))

    gc.disable()
    try:
        assert_levels_off(100, make_step)
    finally:
        gc.enable()


def test_a_soak_of_random_shapes():
    """EBBTIDE_TEST_SHARE=1 makes it 2,000 steps."""

    def train(after_step):
        torch.manual_seed(0)
        model, draw = mlp(64, 512, 4), random.Random(0)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            x = torch.randn(draw.randrange(64, 2048), 64)
            model[: 4 * draw.randint(1, 4)](x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
        return model.state_dict()

    steps = len(seeded_share(range(2000), 0.05))
    expected = train(lambda: None)
    with tight_session(24 * MiB) as session:
        levels = []

        def measure():
            other = sum(session.stats().unmanaged_bytes.values())
            levels.append((descriptors(), mappings(), other, spill_space()))

        assert_bit_identical(train(measure), expected)
    early, late = levels[: steps // 2], levels[steps // 2 :]
    for kind, margin in enumerate([0, 60, 4 * MiB]):
        assert max(level[kind] for level in late) <= max(level[kind] for level in early) + margin
    # How much is swapped follows the measured times. A step's tensors come to 60 MiB at most.
    assert max(level[-1] for level in levels) <= 192 * MiB


def test_closing_releases_everything_and_tensors_stay_valid():
    gc.collect()
    before = descriptors()
    with tight_session():
        tensors = [pattern(8, seed) for seed in range(12)]
        assert engine_threads() and descriptors() > before
    assert not any(map(is_swapped, tensors))
    assert descriptors() <= before
    soon(lambda: not engine_threads())
    assert_bit_identical(tensors, [pattern(8, seed) for seed in range(12)])


def test_sessions_that_are_never_closed_do_not_pile_up():
    budget, counts = budget_with_room(ROOM), []
    for _ in range(6):
        with ebbtide.Session(budget) as session:
            assert len([pattern(8) for _ in range(10)]) == 10
        counts.append(descriptors())
    # A thread starts with its first job, so their number varies. But there is one of a kind.
    soon(lambda: len(threads := engine_threads()) == len(set(threads)) > 0)
    session.close()
    assert counts[-1] == counts[1]


def test_spare_memory_goes_back_to_the_system_after_the_block():
    with contextlib.closing(ebbtide.Session(budget_with_room(512 * MiB))) as session:
        with session:
            torch.zeros(64 * MiB)
            held = status_bytes("VmRSS")
        soon(lambda: status_bytes("VmRSS") <= held - 200 * MiB)
