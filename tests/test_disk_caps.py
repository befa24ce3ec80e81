"""Caps on the disk's space and bandwidth."""

import os
import threading
import time
from pathlib import Path

import pytest
from models import train_family
from support import (
    MiB,
    assert_bit_identical,
    check_against_stock,
    pattern,
    tight_session,
)

import ebbtide
from ebbtide._system.disk import parse_bandwidth, parse_disk_budget


def watch(measure, program):
    """Returns (before, value, after) samples, taken while the program runs."""
    samples, stop = [], threading.Event()

    def sample():
        while not stop.wait(0.005):
            samples.append((time.monotonic(), measure(), time.monotonic()))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        program()
    finally:
        stop.set()
        thread.join()
    return samples


def space_taken(folder):
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        try:
            total = max(total, link.stat().st_blocks * 512 * (folder in link.readlink().parents))
        except FileNotFoundError:
            continue
    return total


def bytes_transferred():
    """By the engine's threads, as the kernel counts them."""
    total = 0
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text().strip() in ("ebbtide-out", "ebbtide-in"):
                total += sum(int(word) for word in (task / "io").read_text().split()[1:4:2])
        except OSError:
            continue
    return total


def test_spill_space_stays_under_its_cap_and_recomputing_does_the_rest(tmp_path):
    def program():
        options = {"disk_budget": "40MiB", "spill_dir": tmp_path}
        stats = check_against_stock(lambda: train_family("perceptron"), 84 * MiB, **options)
        assert stats.swapped_out_bytes > 0 and stats.recomputed_bytes > 0

    most = max(value for _, value, _ in watch(lambda: space_taken(tmp_path), program))
    assert 8 * MiB < most <= 40 * MiB + 64 * 1024  # The file system's own index counts too.


def test_a_full_disk_budget_is_a_budget_error_and_nothing_is_lost():
    with tight_session(disk_budget="16MiB"):
        tensors = []
        with pytest.raises(ebbtide.BudgetError, match="larger disk budget"):
            tensors.extend(pattern(seed=seed) for seed in range(100))
        del tensors[-4:]
        for seed, tensor in enumerate(tensors):
            assert_bit_identical(tensor[::64], pattern(seed=seed)[::64])


def test_with_no_disk_the_spill_folder_is_not_needed():
    with tight_session(must_evict=False, disk_budget=0, spill_dir="/nonexistent") as session:
        pattern()
    assert session.stats().written_bytes == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel counts no I/O")
def test_bandwidth_holds_over_any_second_even_after_a_rest():
    cap = 60_000_000

    def program():
        time.sleep(1)
        tensors = [pattern(seed=seed) for seed in range(24)]
        for seed, tensor in enumerate(tensors[:12]):
            assert_bit_identical(tensor, pattern(seed=seed))

    with tight_session(disk_bandwidth="60MB/s"):
        samples = watch(bytes_transferred, program)
    assert samples[-1][1] - samples[0][1] > 1.5 * cap
    for start, first, _ in samples:
        assert (
            max((value for _, value, end in samples if end <= start + 1), default=0) - first <= cap
        )


@pytest.mark.parametrize(
    ("text", "size"),
    [(0, 0), ("0", 0), (" 0 GiB", 0), ("Auto", None), ("2G", 2 << 30), ("50%", 500)],
)
def test_a_disk_budget_as_people_type_it(text, size):
    assert parse_disk_budget(text, free=1000) == size


@pytest.mark.parametrize("text", ["50MB", "50 mb/s", "0.05GB / sec", 50e6, 50_000_000])
def test_a_bandwidth_as_people_type_it(text):
    assert parse_bandwidth(text) == 50_000_000


@pytest.mark.parametrize(
    "options",
    [{"disk_budget": value} for value in (-1, "lots", "6")]
    + [{"disk_bandwidth": value} for value in (0, 50, "10%", float("nan"), "50MB/h")],
    ids=str,
)
def test_a_bad_cap_is_refused(options):
    with pytest.raises(ValueError, match=r"^ebbtide: "):
        ebbtide.Session("8GiB", **options)
