import subprocess
import sys

import pytest

from ebbtide._system.limits import available_bytes, find_limits, resolve_budget

MIB = 1 << 20
GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712


class Machine:
    """A fake /proc and /sys: 64 GiB with 32 available, and a process of 1 GiB."""

    def __init__(self, root):
        self.root = root
        self.kilobytes("proc/meminfo", MemTotal=64 * GIB, MemFree=GIB, MemAvailable=32 * GIB)
        self.process()

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def kilobytes(self, path, **fields):
        self.write(path, "\n".join(f"{name}:\t{size >> 10} kB" for name, size in fields.items()))

    def process(self, code_pages=0):
        self.kilobytes(
            "proc/self/status", VmRSS=GIB, RssFile=code_pages, VmData=2 * GIB, VmSize=5 * GIB
        )

    def join_v2(self, group, subtree="/"):
        self.write("proc/self/cgroup", f"0::{group}")
        self.write("proc/self/mountinfo", f"9 1 0:9 {subtree} /cg rw shared:1 - cgroup2 none rw")

    def join_v1(self, group, subtree="/"):
        self.write("proc/self/cgroup", f"5:cpu:/other\n4:memory:{group}\n0::/")
        self.write(
            "proc/self/mountinfo",
            "7 1 0:7 / /cpu rw - cgroup cgroup rw,cpu\n"
            f"8 1 0:8 {subtree} /cg rw - cgroup cgroup rw,memory\n"
            "9 1 0:9 / /unified rw - cgroup2 cgroup2 rw",
        )

    def group(self, path, stat=(), **files):
        for name, value in files.items():
            self.write(f"cg/{path}/memory.{name}", value)
        self.write(f"cg/{path}/memory.stat", "\n".join(f"{k} {v}" for k, v in dict(stat).items()))

    def rlimits(self, data="unlimited", address_space="unlimited"):
        self.write(
            "proc/self/limits",
            f"Max data size             {data}   unlimited   bytes\n"
            f"Max address space         {address_space}   unlimited   bytes",
        )

    def budget(self, text="auto"):
        return resolve_budget(text, root=self.root)

    def available(self):
        return available_bytes(root=self.root)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return Machine(tmp_path)


def safe(size):
    return int(0.9 * size)


def test_auto_is_a_share_of_what_is_held_and_available(machine):
    assert machine.available() == 32 * GIB
    assert machine.budget(" Auto ") == safe(33 * GIB)


def test_an_explicit_size_is_taken_as_given(machine):
    assert machine.budget("100GiB") == 100 * GIB
    assert machine.budget(12345) == 12345


def test_a_percentage_is_of_the_tightest_limit(machine):
    assert machine.budget("50%") == 32 * GIB
    machine.join_v2("/job")
    machine.group("job", max=8 * GIB, current=6 * GIB)
    assert machine.budget("50%") == 4 * GIB


def test_other_processes_in_the_cgroup_count_but_its_page_cache_does_not(machine):
    machine.join_v2("/job")
    cache = {"active_file": GIB, "inactive_file": 2 * GIB, "shmem": GIB}
    machine.group("job", max=8 * GIB, high="max", current=7 * GIB, stat=cache)
    assert machine.available() == 4 * GIB
    assert machine.budget() == safe(5 * GIB)


def test_our_own_code_pages_are_not_counted_twice(machine):
    machine.process(code_pages=256 * MIB)
    machine.join_v2("/job")
    machine.group("job", max=2 * GIB, current=GIB, stat={"active_file": 256 * MIB})
    assert machine.available() == GIB


def test_memory_high_binds_like_memory_max(machine):
    machine.join_v2("/job")
    machine.group("job", max=8 * GIB, high=4 * GIB, current=GIB)
    assert machine.budget() == safe(4 * GIB)


def test_a_crowded_ancestor_binds_more_than_a_smaller_leaf(machine):
    machine.join_v2("/pod/job")
    machine.group("pod/job", max=8 * GIB, current=GIB)
    machine.group("pod", max=16 * GIB, current=14 * GIB)
    assert machine.available() == 2 * GIB


def test_a_cgroup_over_its_limit_has_nothing_available(machine):
    machine.join_v2("/")
    machine.group(".", high=2 * GIB, current=3 * GIB)
    assert machine.available() == 0


def test_cgroup_v1_is_found_on_a_hybrid_system(machine):
    machine.join_v1("/job")
    cache = {"total_inactive_file": GIB}
    machine.group("job", limit_in_bytes=4 * GIB, usage_in_bytes=2 * GIB, stat=cache)
    assert machine.budget() == safe(4 * GIB)


def test_an_unlimited_v1_cgroup_is_no_limit(machine):
    machine.join_v1("/")
    machine.group(".", limit_in_bytes=V1_UNLIMITED, usage_in_bytes=GIB)
    assert [limit.name for limit in find_limits(root=machine.root)] == ["machine memory"]


def test_a_v1_limit_on_a_hidden_ancestor_is_found(machine):
    machine.join_v1("/docker/abc", subtree="/docker/abc")
    inherited = {"hierarchical_memory_limit": 3 * GIB}
    machine.group(".", limit_in_bytes=V1_UNLIMITED, usage_in_bytes=GIB, stat=inherited)
    assert machine.available() == 2 * GIB


@pytest.mark.parametrize(
    ("group", "subtree"), [("/docker/abc", "/docker/abc"), ("/host/path", "/"), ("/../x", "/")]
)
def test_a_container_that_mounts_only_its_own_group_is_limited(machine, group, subtree):
    machine.join_v2(group, subtree)
    machine.group(".", max=2 * GIB, current=GIB)
    assert machine.available() == GIB


def test_the_data_limit_is_used_in_full(machine):
    machine.rlimits(data=3 * GIB)
    assert machine.available() == GIB
    assert machine.budget() == 2 * GIB


def test_the_address_space_limit_counts_what_is_already_mapped(machine):
    machine.rlimits(address_space=8 * GIB)
    assert machine.budget() == 4 * GIB


def test_local_ranks_split_the_machine_but_not_an_rlimit(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert machine.budget() == safe(9 * GIB)
    assert machine.budget("50%") == 8 * GIB
    machine.rlimits(data=6 * GIB)
    assert machine.budget() == 5 * GIB


@pytest.mark.parametrize("ranks", ["", "0", "-2", "many"])
def test_a_malformed_rank_count_means_one(machine, monkeypatch, ranks):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert machine.budget() == safe(33 * GIB)


def test_garbled_files_are_ignored(machine):
    machine.join_v2("/job")
    machine.group("job", max="", current="what", stat={"active_file": "?"})
    machine.write("proc/self/cgroup", "nonsense\n\n0::/job")
    assert machine.budget() == safe(33 * GIB)


def test_a_real_ulimit_is_found():
    code = "from ebbtide._system.limits import resolve_budget; print(resolve_budget('auto'))"
    command = ["bash", "-c", 'ulimit -d 262144 && exec "$@"', "-", sys.executable, "-c", code]
    assert 200 * MIB < int(subprocess.check_output(command)) <= 256 * MIB
