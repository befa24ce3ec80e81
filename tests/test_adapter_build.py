"""The adapter's cache and builder, on a toy project that compiles in a moment."""

import errno
import fcntl
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebbtide import _adapter
from ebbtide._adapter import AdapterError, Target, build_tree, cmake, ensure_built, find_target
from ebbtide._adapter.toolchain import find_toolchain
from ebbtide._system.limits import Limit

TOY_PROJECT = """
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CXX_COMPILER_FORCED ON)
project(toy LANGUAGES CXX)
add_library(_engine MODULE csrc/answer.cpp csrc/other.cpp)
set_target_properties(_engine PROPERTIES PREFIX "")
"""


def make_torch(folder, version):
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    (folder / "__init__.py").touch()
    (folder / "version.py").write_text(f"__all__ = ['__version__']\n__version__ = '{version}'\n")
    for name in ("libc10.so", "libtorch_cpu.so"):
        (folder / "lib" / name).write_text(name)


def set_answer(target, expression):
    source = f'extern "C" int answer() {{ return {expression}; }}\n'
    (target.source_dir / "csrc/answer.cpp").write_text(source)


def answer_of(library):
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).answer())"
    return int(subprocess.check_output([sys.executable, "-c", code, library]))


def build_command(target):
    code = (
        "import sys; from pathlib import Path; from ebbtide._adapter import Target, ensure_built;"
        "print(ensure_built(Target(Path(sys.argv[1]), False, Path(sys.argv[2]), '2.11.0')))"
    )
    return [sys.executable, "-c", code, target.source_dir, target.torch_dir]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EBBTIDE_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


@pytest.fixture
def target(tmp_path, cache, monkeypatch):
    monkeypatch.delenv("CMAKE_CXX_COMPILER_LAUNCHER", raising=False)
    target = Target(tmp_path / "toy sources", False, tmp_path / "site/torch", "2.11.0")
    make_torch(target.torch_dir, "2.11.0")
    (target.source_dir / "csrc").mkdir(parents=True)
    (target.source_dir / "CMakeLists.txt").write_text(TOY_PROJECT)
    (target.source_dir / "csrc/other.cpp").write_text("int other() { return 0; }\n")
    set_answer(target, 42)
    return target


@pytest.fixture
def installed_torch(target, monkeypatch):
    """Makes the toy torch the one that an import would find."""
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(target.torch_dir.parent)
    return target.torch_dir


def test_the_first_use_builds_and_later_ones_need_no_compiler(target, cache, capsys, monkeypatch):
    library = ensure_built(target)
    assert answer_of(library) == 42
    assert "building the adapter for torch 2.11.0" in capsys.readouterr().err
    assert not any(path.is_dir() for path in cache.iterdir())

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert ensure_built(target) == library
    assert capsys.readouterr().err == ""


def test_force_replaces_the_file_without_writing_to_the_old_one(target):
    before = ensure_built(target).stat().st_ino
    assert ensure_built(target, force=True).stat().st_ino != before


def test_another_torch_gets_its_own_adapter(target):
    first = ensure_built(target)
    make_torch(target.torch_dir, "2.12.0")
    assert ensure_built(target) != first
    assert first.exists()


def test_a_rebuilt_torch_of_the_same_version_changes_the_fingerprint(target):
    before = target.fingerprint()
    (target.torch_dir / "lib/libc10.so").write_text("LIBC10.SO")
    assert target.fingerprint() != before


def test_a_copied_installation_keeps_its_fingerprint(target, tmp_path):
    copy = target._replace(source_dir=tmp_path / "sources", torch_dir=tmp_path / "torch")
    shutil.copytree(target.source_dir, copy.source_dir, copy_function=shutil.copy)
    shutil.copytree(target.torch_dir, copy.torch_dir, copy_function=shutil.copy)
    assert copy.fingerprint() == target.fingerprint()


def test_a_checkout_recompiles_only_what_was_edited(target):
    checkout = target._replace(editable=True)
    ensure_built(checkout)
    set_answer(checkout, 43)
    assert answer_of(ensure_built(checkout)) == 43
    (log,) = checkout.source_dir.glob("build/*.log")
    assert "answer.cpp" in log.read_text()
    assert "other.cpp" not in log.read_text()


def test_an_edit_during_the_build_is_not_cached_as_the_old_sources(target, monkeypatch):
    count_jobs = cmake.count_jobs
    monkeypatch.setattr(cmake, "count_jobs", lambda: set_answer(target, 43) or count_jobs())
    assert answer_of(ensure_built(target)) == 43
    monkeypatch.setattr(cmake, "count_jobs", count_jobs)
    set_answer(target, 42)
    assert answer_of(ensure_built(target)) == 42


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:64] + bytes(512) + data[576:],
    ],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_rebuilt(target, damage):
    library = ensure_built(target)
    library.write_bytes(damage(library.read_bytes()))
    assert answer_of(ensure_built(target)) == 42


def test_an_entry_under_the_wrong_name_is_rebuilt(target):
    old = ensure_built(target)
    set_answer(target, 43)
    shutil.copy(old, ensure_built(target))
    assert answer_of(ensure_built(target)) == 43


def test_processes_that_start_together_build_once(target):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(build_command(target), **pipes) for _ in range(3)]
    paths, messages = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(set(paths)) == 1
    assert "".join(messages).count("building the adapter") == 1


def test_a_killed_build_does_not_block_or_spoil_the_next(target, cache):
    with subprocess.Popen(build_command(target), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(cache.glob("build-*/CMakeFiles")):
            time.sleep(0.005)
        process.kill()
    assert answer_of(ensure_built(target)) == 42


def refuse_locks(monkeypatch, under):
    def flock(file, operation, real=fcntl.flock):
        if os.readlink(f"/proc/self/fd/{file.fileno()}").startswith(str(under)):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)


def test_a_cache_with_no_locks_is_built_once_a_machine(target, cache, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(cache.parent))
    refuse_locks(monkeypatch, under=cache)
    with ThreadPoolExecutor() as pool:
        (library,) = set(pool.map(ensure_built, [target] * 3))
    assert answer_of(library) == 42
    assert capsys.readouterr().err.count("building the adapter") == 1


@pytest.mark.parametrize("editable", [False, True], ids=["installed", "checkout"])
@pytest.mark.parametrize("locks", ["none", "of one machine"])
def test_machines_that_locks_do_not_keep_apart_leave_each_others_trees_alone(
    target, cache, monkeypatch, locks, editable
):
    def become(machine):
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", machine, "", "", "")))

    monkeypatch.setattr(tempfile, "tempdir", str(cache.parent))
    monkeypatch.setattr(build_tree, "network_backing", lambda folder: "lustre")
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)
    if locks == "none":
        refuse_locks(monkeypatch, under="/")
    target = target._replace(editable=editable)
    cache.mkdir()
    become("first")
    with build_tree.build_tree(target, find_toolchain(), fresh=True) as tree:
        tree.folder.mkdir(exist_ok=True)
        (tree.folder / "half.o").touch()
        become("second")
        assert answer_of(ensure_built(target, force=True)) == 42
        assert [path.name for path in tree.folder.iterdir()] == ["half.o"]


def test_what_a_killed_build_left_long_ago_is_removed(target, cache):
    for name in ("build-a-old", "build-a-running"):
        (cache / name / "objects").mkdir(parents=True)
    os.utime(cache / "build-a-old", (0, 0))
    ensure_built(target)
    assert [path.name for path in cache.glob("build-*-*")] == ["build-a-running"]


WAITING_MODULE = """
#include <Python.h>
#include <condition_variable>
void wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock) {
  changed.wait(lock);
}
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_engine"};
PyMODINIT_FUNC PyInit__engine() { return PyModule_Create(&definition); }
"""


@pytest.fixture
def old_libstdcxx(target, tmp_path, monkeypatch):
    """The compiler's library, made to look like GCC 10's, and a toy that needs more than that."""
    library = tmp_path / "my conda/lib/libstdc++.so.6"
    library.parent.mkdir(parents=True)
    versions = tmp_path / "versions"
    versions.write_text(
        "GLIBCXX_3.4 { global: *; local: _ZNSt18condition_variable4wait*; }; GLIBCXX_3.4.28 {};"
    )
    flags = f"-soname,{library.name},--version-script,{versions}"
    contents = "-Wl,--whole-archive,-l:libstdc++.a,--no-whole-archive"
    subprocess.run(["gcc", "-shared", "-o", library, f"-Wl,{flags}", contents, "-lm"], check=True)
    (target.source_dir / "csrc/other.cpp").write_text(WAITING_MODULE)
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", sysconfig.get_path("include"))
    return library


def load_beside(library, target):
    code = (
        "import ctypes, sys; from pathlib import Path, PosixPath; from ebbtide import _adapter;"
        "ctypes.CDLL(sys.argv[1]); from ebbtide._adapter import Target;"
        f"_adapter.find_target = lambda: {target!r}; print(_adapter._library().__name__)"
    )
    return subprocess.run([sys.executable, "-c", code, library], capture_output=True, text=True)


def test_an_environment_with_an_older_libstdcxx_needs_one_build(
    target, installed_torch, old_libstdcxx, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "base_prefix", str(old_libstdcxx.parents[1]))
        in_conda = target._replace(libstdcxx=find_target().libstdcxx)
    assert in_conda.fingerprint() != target.fingerprint()
    ensure_built(in_conda)
    for library in (old_libstdcxx, "libstdc++.so.6"):
        result = load_beside(library, in_conda)
        assert (result.stdout, result.stderr) == ("ebbtide._engine\n", "")


@pytest.mark.long
def test_an_older_libstdcxx_that_was_not_foreseen_gets_an_adapter_too(target, old_libstdcxx):
    ensure_built(target)
    first, second = (load_beside(old_libstdcxx, target) for _ in range(2))
    assert first.stdout == second.stdout == "ebbtide._engine\n"
    assert "building the adapter" in first.stderr
    assert second.stderr == ""


def test_the_cache_keeps_only_its_newest_entries(target, cache):
    cache.mkdir()
    for age in range(40):
        (cache / f"adapter-{age}.so").touch()
        os.utime(cache / f"adapter-{age}.so", (1000 - age, 1000 - age))
    assert ensure_built(target).exists()
    assert (cache / "adapter-0.so").exists()
    assert not (cache / "adapter-39.so").exists()


def test_a_failed_compile_names_the_error_and_the_log(target, cache):
    set_answer(target, "undeclared_name")
    with pytest.raises(AdapterError, match="undeclared_name") as caught:
        ensure_built(target)
    (log,) = cache.glob("*.log")
    assert str(log) in str(caught.value)
    assert list(cache.glob("adapter-*")) == []


def test_a_compiler_killed_by_a_memory_limit_suggests_building_first(target):
    (target.source_dir / "csrc/other.cpp").write_text('#include <regex>\nstd::regex other("x");\n')
    limited = ["bash", "-c", 'ulimit -d 65536 && exec "$@"', "-", *build_command(target)]
    error = subprocess.run(limited, capture_output=True, text=True).stderr
    assert "out of memory under a `ulimit -d` of 64.00 MiB" in error
    assert "`ebbtide build`" in error


def test_a_missing_compiler_says_what_to_install(target, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(AdapterError, match=r"apt install g\+\+"):
        ensure_built(target)


def test_missing_python_headers_say_what_to_install(target, tmp_path, monkeypatch):
    get_path = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda n, **k: str(tmp_path) if n == "include" else get_path(n, **k)
    )
    with pytest.raises(AdapterError, match=r"apt install python3\.\d+-dev"):
        ensure_built(target)


def test_an_unwritable_cache_says_how_to_choose_another(target, cache):
    cache.touch()
    with pytest.raises(AdapterError, match="Set EBBTIDE_CACHE_DIR"):
        ensure_built(target)


def test_a_library_that_does_not_load_is_a_clear_error(target, monkeypatch):
    monkeypatch.delitem(sys.modules, "ebbtide._engine", raising=False)
    monkeypatch.setattr(_adapter, "_library", _adapter._library.__wrapped__)
    monkeypatch.setattr(_adapter, "find_target", lambda: target)
    with pytest.raises(AdapterError, match="could not be loaded"):
        _adapter.load()


def test_torch_is_found_without_importing_it(installed_torch):
    make_torch(installed_torch, "2.100.0a0+git123")
    assert find_target()[2:4] == (installed_torch, "2.100.0a0+git123")
    assert "torch" not in sys.modules


def test_an_old_torch_is_refused(installed_torch):
    make_torch(installed_torch, "2.9.1+cpu")
    with pytest.raises(AdapterError, match=r"2\.11 or newer.*2\.9\.1\+cpu.*pip install"):
        find_target()


def test_other_systems_are_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AdapterError, match="only Linux"):
        patch.setattr(sys, "platform", "darwin")
        find_target()


@pytest.mark.parametrize(("free_gib", "jobs"), [(0, 1), (5, 3), (100, 8)])
def test_parallel_jobs_are_bounded_by_memory_and_cores(monkeypatch, free_gib, jobs):
    limits = [
        Limit("machine", 1 << 40, free_gib << 30, shared=True),
        Limit("ulimit -d", 2 << 30, 2 << 30, shared=False),
    ]
    monkeypatch.setattr(cmake, "find_limits", lambda: limits)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert cmake.count_jobs() == jobs


def test_a_log_is_told_of_a_builds_progress_and_the_time_left(monkeypatch, capsys):
    from ebbtide._adapter import progress

    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.show_progress("building") as report:
        for done in range(1, 17):
            clock[0] += 10
            report(done, 16)
    left = list(map(int, re.findall(r" of 16, about (\d+) s left", capsys.readouterr().err)))
    assert len(left) == 7 and left == sorted(left, reverse=True)
    assert 80 <= left[3] <= 120
