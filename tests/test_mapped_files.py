"""The clean pages of files that the program maps are given back, and changed ones never are."""

import contextlib
import ctypes
import mmap
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
import torch
from support import (
    MiB,
    assert_bit_identical,
    budget_with_room,
    pattern,
    run_python,
    status_bytes,
    tight_session,
)

import ebbtide

ROWS, WIDTH = 256, MiB // 4
FOREIGN = "shared, mapped or foreign memory"
OVERHEAD = "code, other objects and small tensors"
PAGE = mmap.PAGESIZE


@pytest.fixture(scope="module")
def data_file(tmp_path_factory):
    """256 rows of 1 MiB, each filled with its number."""
    path = tmp_path_factory.mktemp("data") / "rows.bin"
    with path.open("wb") as file:
        for row in range(ROWS):
            file.write(np.full(WIDTH, row, np.float32))
    yield path
    path.unlink()


def map_rows(path, mode):
    """The last mode is Arrow's: private and read-only."""
    if mode != "private":
        return np.memmap(path, np.float32, mode, shape=(ROWS, WIDTH))
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.frombuffer(mapped, np.float32).reshape(ROWS, WIDTH)


def epoch(rows):
    weight = torch.nn.Parameter(torch.ones(WIDTH))
    optimizer = torch.optim.SGD([weight], lr=1e-12)
    for first in range(0, ROWS, 4):
        optimizer.zero_grad()
        (torch.tensor(rows[first : first + 4]) * weight).mean().backward()
        optimizer.step()
    return weight


@contextlib.contextmanager
def another_reader(path):
    """A process that maps the same pages, as another rank does. They cannot be paged out then."""
    source = f"""
    import mmap
    with open({str(path)!r}, "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    print(flush=True)
    input()
    """
    command = [sys.executable, "-S", "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        try:
            yield
        finally:
            reader.communicate(b"\n")


@pytest.mark.parametrize("mode", ["r", "c", "private", pytest.param("r+", marks=pytest.mark.long)])
def test_an_epoch_over_a_mapped_data_set_fits_in_a_quarter_of_it(data_file, mode):
    expected = epoch(map_rows(data_file, mode))
    with another_reader(data_file), tight_session(64 * MiB, must_evict=False):
        actual = epoch(map_rows(data_file, mode))
    assert_bit_identical(actual, expected)


def test_pages_that_were_read_before_the_session_leave_when_it_is_entered(data_file):
    budget = budget_with_room(48 * MiB)
    rows = map_rows(data_file, "r")
    total = rows.sum()
    with contextlib.closing(ebbtide.Session(budget)) as session, session:
        assert status_bytes("VmRSS") < budget
    assert rows.sum() == total


@pytest.mark.parametrize("mode", ["c", "protected", pytest.param("r+", marks=pytest.mark.long)])
def test_stores_to_a_mapping_outlive_the_release_of_its_pages(data_file, tmp_path, mode):
    path = shutil.copy(data_file, tmp_path) if mode == "r+" else data_file
    rows = np.memmap(path, np.float32, "r+" if mode == "r+" else "c", shape=(ROWS, WIDTH))
    rows[:, 5000] = -1
    if mode == "protected":
        start, size = ctypes.c_void_p(rows.ctypes.data), ctypes.c_size_t(rows.nbytes)
        assert ctypes.CDLL(None).mprotect(start, size, mmap.PROT_READ) == 0
    expected = epoch(rows)
    with another_reader(path), tight_session(64 * MiB - rows.nbytes, must_evict=False):
        assert_bit_identical(epoch(rows), expected)
    assert (rows[:, 5000] == -1).all()


def read_until(rows, done):
    """Keeps the process near its budget, and the pages going."""
    for row in range(10**9):
        if row >= 4 * ROWS and done():
            return
        assert torch.tensor(rows[row % ROWS]).max() == row % ROWS


# On a busy machine a thread that runs no operator can outrun the watchdog.
@pytest.mark.filterwarnings("ignore:.*over its budget")
@pytest.mark.long
def test_a_store_that_races_with_a_release_is_kept(data_file):
    rows = map_rows(data_file, "c")
    places = [(row, page * PAGE // 4) for page in range(0, 256, 32) for row in range(ROWS)]

    def store():
        for row, column in places:
            rows[row, column + 1 : column + 513] = rows[row, column] - 1  # Without the GIL.
            time.sleep(1e-5)

    budget = budget_with_room(64 * MiB)
    with another_reader(data_file), contextlib.closing(ebbtide.Session(budget)) as session, session:
        writer = threading.Thread(target=store)
        writer.start()
        read_until(rows, lambda: not writer.is_alive())
        assert status_bytes("VmRSS") <= budget
    assert all(rows[row, column + 1] == row - 1 for row, column in places)


@pytest.mark.long
def test_memory_that_takes_the_addresses_of_a_closed_mapping_keeps_its_contents(data_file):
    stop, lost, reused = threading.Event(), [], []

    def reuse_addresses():
        while not stop.is_set():
            with data_file.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 8 * MiB, access=mmap.ACCESS_COPY)
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
            mapped[::PAGE]
            mapped.close()
            with mmap.mmap(-1, 8 * MiB, mmap.MAP_PRIVATE) as fresh:
                reused.append(address == ctypes.addressof(ctypes.c_char.from_buffer(fresh)))
                fresh[:: 16 * PAGE] = marks = b"x" * (8 * MiB // (16 * PAGE))
                time.sleep(5e-4)
                lost.append(fresh[:: 16 * PAGE] != marks)

    with tight_session(64 * MiB, must_evict=False):
        thread = threading.Thread(target=reuse_addresses)
        thread.start()
        try:
            read_until(map_rows(data_file, "r"), lambda: len(lost) > 300 or not thread.is_alive())
        finally:
            stop.set()
            thread.join()
    assert any(reused)
    assert not any(lost)


def test_a_table_larger_than_the_budget_serves_its_rows(data_file):
    def program():
        table = torch.from_file(str(data_file), size=ROWS * WIDTH).view(-1, 256)
        generator = torch.Generator().manual_seed(0)
        picks = [torch.randint(len(table), (512,), generator=generator) for _ in range(4)]
        rows = [torch.nn.functional.embedding(each, table).sum() for each in picks]
        return rows, table[picks[0].view(8, 64)], table.index_select(0, picks[1].int())

    expected = program()
    with tight_session(96 * MiB, must_evict=False):
        assert_bit_identical(program(), expected)


def test_the_breakdown_has_only_the_resident_part_of_a_mapped_table(data_file):
    with contextlib.closing(ebbtide.Session("1024GiB")) as session, session:
        before = session.stats().unmanaged_bytes
        table = torch.from_file(str(data_file), size=ROWS * WIDTH).view(ROWS, WIDTH)
        table.index_select(0, torch.arange(32))
        after = session.stats().unmanaged_bytes
    assert after[FOREIGN] - before.get(FOREIGN, 0) == pytest.approx(32 * MiB, abs=4 * MiB)
    assert after[OVERHEAD] == pytest.approx(before[OVERHEAD], abs=8 * MiB)


@pytest.mark.filterwarnings("ignore:.*over its budget")
def test_a_refusal_names_the_file_whose_changed_pages_fill_the_budget(data_file):
    with contextlib.closing(ebbtide.Session(budget_with_room(48 * MiB))) as session, session:
        rows = map_rows(data_file, "c")
        rows[:56] += 1
        with pytest.raises(ebbtide.BudgetError, match=f"mapped file {data_file}") as caught:
            pattern(4).sin()
    assert "smaller batch" not in str(caught.value)


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="it must become another user")
def test_weights_in_a_file_of_another_user_are_read_within_the_budget(tmp_path):
    torch.save([pattern(8, seed) for seed in range(24)], tmp_path / "weights.pt")
    run_python(f"""
        import os, torch
        from support import MiB, pattern, tight_session

        expected = [pattern(8, seed).numpy().max() for seed in range(24)]
        with tight_session(64 * MiB) as session:
            weights = torch.load({str(tmp_path / "weights.pt")!r}, mmap=True)
            os.seteuid(65534)
            __import__("ctypes").CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE keeps /proc/self ours.
            for weight in weights:
                weight.sum()
            assert [weight.numpy().max() for weight in weights] == expected
            os.seteuid(0)
    """)
