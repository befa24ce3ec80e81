"""The budget holds for the whole process: its imports, its malloc, its limits and its exit."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    MiB,
    assert_bit_identical,
    pattern,
    python_environment,
    run_python,
    status_bytes,
    tight_session,
)


def peak_of(*arguments):
    """The peak that the kernel reports to a parent, as /usr/bin/time shows it, and the errors."""
    # A child starts with its parent's record, so the parent must be small.
    parent = (
        "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10); sys.exit(code)"
    )
    result = subprocess.run(
        [sys.executable, "-S", "-c", parent, sys.executable, *map(str, arguments)],
        env=python_environment(),
        capture_output=True,
        text=True,
        timeout=300,
    )
    return int(result.stdout.split()[-1]), result


@pytest.fixture(scope="module")
def imported():
    """The resident bytes of a process that has imported torch, and the part that is code."""
    source = "import torch; print(*(line for line in open('/proc/self/status') if 'Rss' in line))"
    words = run_python(source).stdout.split()
    anonymous, code = (int(words[words.index(key) + 1]) << 10 for key in ("RssAnon:", "RssFile:"))
    return anonymous + code, code


def test_the_peak_holds_through_imports_into_a_full_budget_and_the_exit(tmp_path, imported):
    (tmp_path / "program.py").write_text(
        "import ctypes, torch\n"
        "tensors = [torch.full((1 << 20,), float(seed)) for seed in range(128)]\n"
        "import torch._dynamo\n"
        "assert all(tensor.mean() == seed for seed, tensor in enumerate(tensors))\n"
        "ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensors))  # Never freed.\n"
    )
    budget = imported[0] + 96 * MiB
    command = ["-m", "ebbtide", "run", "--device", "cpu", "--budget", budget]
    peak, result = peak_of(*command, tmp_path / "program.py")
    assert result.returncode == 0, result.stderr
    assert peak <= budget


def test_tensors_that_are_never_freed_leave_room_for_the_exit_and_keep_their_values(
    tmp_path, imported
):
    (tmp_path / "program.py").write_text(
        "import ctypes, os, torch\n"
        "tensors = [torch.full((1 << 20,), float(seed)) for seed in range(128)]\n"
        "ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensors))\n"
    )
    # This handler runs after the session's.
    (tmp_path / "launch.py").write_text(
        "import atexit, gc, runpy\n"
        "@atexit.register\n"
        "def report():\n"
        "    print(open('/proc/self/status').read().split('RssAnon:')[1].split()[0])\n"
        "    tensors = [each for each in gc.get_objects() if type(each).__name__ == 'Tensor']\n"
        "    print(sum(int(each[-1]) for each in tensors if each.shape == (1 << 20,)))\n"
        "runpy.run_module('ebbtide', run_name='__main__')\n"
    )
    budget = imported[0] + 16 * MiB
    command = ["run", "--device", "cpu", "--budget", budget, tmp_path / "program.py"]
    peak, result = peak_of(tmp_path / "launch.py", *command)
    assert result.returncode == 0, result.stderr
    anonymous, total, _ = map(int, result.stdout.split())
    assert (anonymous << 10) + 150 * MiB <= budget
    assert total == sum(range(128))
    assert peak <= budget


@pytest.mark.long
def test_a_budget_that_the_import_of_torch_has_passed_is_refused(tmp_path, imported):
    (tmp_path / "program.py").write_text("import torch\nprint(torch.ones(1 << 20).sum())\n")
    command = ["-m", "ebbtide", "run", "--device", "cpu", "--budget"]
    _, result = peak_of(*command, imported[0] - 16 * MiB, tmp_path / "program.py")
    assert result.returncode == 1
    needed = int(result.stderr.split("at least ")[1].split()[0]) * MiB
    peak, result = peak_of(*command, needed, tmp_path / "program.py")
    assert result.returncode == 0, result.stderr
    assert peak <= needed


def test_a_large_library_finds_its_room_free(tmp_path):
    library = tmp_path / "large.so"
    subprocess.run(["c++", "-shared", "-xc", os.devnull, "-o", library], check=True)
    os.truncate(library, 32 * MiB)
    with tight_session(64 * MiB) as session:
        tensors = [pattern(4, seed) for seed in range(24)]
        assert session.stats().resident_bytes > 40 * MiB
        ctypes.CDLL(name=str(library))
        assert status_bytes("VmRSS") + 32 * MiB + 16 * MiB <= session.stats().budget_bytes
        for seed, tensor in enumerate(tensors):
            assert_bit_identical(tensor, pattern(4, seed))
        with pytest.raises(OSError, match="missing"):
            ctypes.CDLL("missing.so")


def test_a_session_releases_code_to_be_entered():
    run_python("""
        import torch, ebbtide
        from support import MiB, pattern, reset_kernel_peak, status_bytes

        expected = pattern(4).sum()
        budget = status_bytes("VmRSS") + 16 * MiB - status_bytes("RssFile") // 4
        with ebbtide.Session(budget, device="cpu"):
            reset_kernel_peak()
            assert pattern(4).sum() == expected
            assert status_bytes("VmHWM") <= budget
    """)


@pytest.mark.parametrize(
    "name", ["tcmalloc_minimal", pytest.param("jemalloc", marks=pytest.mark.long)]
)
def test_what_another_malloc_keeps_is_given_back(name):
    if (library := ctypes.util.find_library(name)) is None:
        pytest.skip(f"lib{name} is not installed")
    source = """
        import torch, ebbtide
        from support import MiB, assert_bit_identical, pattern, reset_kernel_peak, status_bytes

        def sums():
            return [tensor.sum() for tensor in [pattern(4, seed) for seed in range(64)]]

        ebbtide.Session(device="cpu").close()
        budget = status_bytes("VmRSS") + 96 * MiB
        expected = sums()
        assert status_bytes("VmRSS") > budget
        with ebbtide.Session(budget, device="cpu") as session:
            reset_kernel_peak()
            assert_bit_identical(sums(), expected)
            assert status_bytes("VmHWM") <= budget
        assert session.stats().swapped_out_bytes > 128 * MiB
    """
    keeps = "dirty_decay_ms:-1,muzzy_decay_ms:-1"
    run_python(source, LD_PRELOAD=library, MALLOC_CONF=keeps, EBBTIDE_DISABLE="code_release")


def test_a_limit_on_addresses_is_named_as_the_cause():
    run_python("""
        import resource, pytest, torch, ebbtide
        from support import MiB, pattern, status_bytes

        expected = pattern(4).sum()
        ebbtide.Session(device="cpu").close()
        with ebbtide.Session(status_bytes("VmRSS") + 96 * MiB, device="cpu") as session:
            tensors = [pattern(4) for _ in range(32)]
            resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + 256 * MiB, -1))
            with pytest.raises(ebbtide.BudgetError, match="`ulimit -v`.* keeps its addresses"):
                while True:
                    tensors.append(pattern(4))
            del tensors[40:]
            assert all(tensor.sum() == expected for tensor in tensors)
        assert len(tensors) == 40 and session.stats().swapped_out_bytes > 0
    """)


@pytest.mark.long
@pytest.mark.skipif(int(Path("/proc/sys/vm/max_map_count").read_text()) > 70_000, reason="too many")
def test_storages_past_the_limit_on_mappings_are_refused_for_that():
    run_python(
        """
        import pytest, torch, ebbtide
        from support import MiB, reset_kernel_peak, status_bytes

        budget = status_bytes("VmRSS") + 256 * MiB
        with ebbtide.Session(budget, device="cpu"):
            reset_kernel_peak()
            with pytest.raises(ebbtide.BudgetError, match="vm.max_map_count"):
                tensors = [torch.zeros(16 << 10).add_(1) for _ in range(40_000)]
            assert status_bytes("VmHWM") <= budget
    """,
        EBBTIDE_DISABLE="code_release",
    )


@pytest.mark.skipif(
    "RssFile" in Path("/proc/self/status").read_text(),
    reason="this kernel counts files by the page",
)
def test_whole_mappings_are_not_counted_where_the_kernel_does_that():
    """As gVisor does. Run it under `scripts/on-system gvisor`."""
    run_python("""
        import torch, ebbtide
        from support import MiB, pattern, soon, status_bytes

        def anonymous():
            lines = [line for line in open("/proc/self/smaps") if line.startswith("Anonymous:")]
            return sum(int(line.split()[1]) << 10 for line in lines)

        expected = [pattern(8, seed).numpy().max() for seed in range(32)]
        ebbtide.Session(device="cpu").close()
        budget = anonymous() + 128 * MiB
        assert status_bytes("VmRSS") > budget
        with ebbtide.Session(budget, device="cpu") as session:
            tensors = [pattern(8, seed) for seed in range(32)]
            assert anonymous() <= budget
            before = status_bytes("VmRSS")
            assert [tensor.numpy().max() for tensor in tensors] == expected
            soon(lambda: status_bytes("VmRSS") < before + 32 * MiB)
        assert session.stats().swapped_out_bytes >= 128 * MiB
        assert budget - 64 * MiB < session.stats().peak_bytes <= budget
    """)
