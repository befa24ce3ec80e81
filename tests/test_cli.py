"""The commands, each run in a process of its own. `run` is compared with `python` itself."""

import py_compile
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from commands import EBBTIDE, call, write

import ebbtide
from ebbtide import _adapter

pytestmark = pytest.mark.usefixtures("in_empty_folder")

NO_TORCH = "ebbtide: the program did not import torch in this process, so no memory was managed\n"
SUMMARY = "ebbtide: summary"

DESCRIBE_SELF = """
    import sys
    print(sys.argv, sys.path, sorted(globals()), sys.modules["__main__"].__dict__ is globals())
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
    print(type(__builtins__), "torch" in sys.modules, "numpy" in sys.modules)
"""


@pytest.fixture(scope="module", autouse=True)
def _built_adapter():
    _adapter.ensure_built(_adapter.find_target())


def assert_runs_like_python(*arguments, **variables):
    expected = call(sys.executable, *arguments, **variables)
    actual = call(*EBBTIDE, "run", "--budget", "2GiB", *arguments, **variables)
    assert actual.stdout == expected.stdout
    assert actual.stderr == expected.stderr + NO_TORCH
    assert actual.returncode == expected.returncode
    return actual


def assert_fails_clearly(result, code, *phrases):
    assert result.returncode == code
    assert "Traceback" not in result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


@pytest.mark.parametrize(
    "program",
    [
        ["app/train.py"],
        ["--", "app/train.py"],
        ["link.py"],
        ["train.pyc"],
        ["-m", "app.train"],
        ["-mapp"],
        ["app"],
        ["app.zip"],
    ],
    ids=" ".join,
)
def test_a_program_sees_what_python_would_show_it(program):
    write(DESCRIBE_SELF, "app/train.py")
    write(DESCRIBE_SELF, "app/__main__.py")
    Path("link.py").symlink_to("app/train.py")
    py_compile.compile("app/train.py", "train.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.write("app/__main__.py", "__main__.py")
    result = assert_runs_like_python(*program, "--device", "x", "--", "-m", "-h", "", "a b")
    assert result.returncode == 0


def test_the_safe_path_setting_is_honoured():
    write(DESCRIBE_SELF)
    assert assert_runs_like_python("train.py", PYTHONSAFEPATH="1").returncode == 0


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("print(input())", 0),
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('gave up')", 1),
        ("def f():\n    raise ValueError('bad') from KeyError(1)\nf()", 1),
        ("def broken(:", 1),
        ("import sys\nsys.excepthook = lambda *e: print(e[2].tb_lineno)\n1 / 0", 1),
        ("import signal\nsignal.signal(2, signal.default_int_handler)\nsignal.raise_signal(2)", -2),
    ],
)
def test_a_program_ends_as_it_would_under_python(source, code):
    write(source)
    assert assert_runs_like_python("train.py").returncode == code


def test_a_module_fails_as_it_would_under_python():
    write("1 / 0")
    assert assert_runs_like_python("-m", "train").returncode == 1
    assert assert_runs_like_python("-m", "absent").returncode == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_exchange_classes_of_the_main_module(method):
    write(f"""
        import multiprocessing

        class Job:
            pass

        def work(job):
            return job

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(type(pool.apply(work, [Job()])) is Job)
    """)
    assert assert_runs_like_python("train.py").stdout == "True\n"


def test_a_signal_reaches_the_program_itself():
    write("import time, torch\nprint(flush=True)\ntime.sleep(300)")
    with subprocess.Popen([*EBBTIDE, "run", "train.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(timeout=60) == -signal.SIGTERM


def test_settings_made_before_importing_torch_hold_and_random_state_is_untouched():
    write("""
        import os, random
        import numpy
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        random.seed(1)
        numpy.random.seed(1)
        import torch
        torch.manual_seed(1)
        print(torch.get_num_threads(), type(torch.__loader__), type(torch.__spec__.loader))
        print(random.random(), numpy.random.rand(), torch.rand(1).item())
    """)
    result = call(*EBBTIDE, "run", "train.py")
    assert result.stdout == call(sys.executable, "train.py").stdout
    assert result.stdout.startswith("1 ")
    assert SUMMARY in result.stderr


@pytest.mark.parametrize(
    "first_import",
    [
        "from torch.nn import functional",
        "from ebbtide import Session",
        "from ebbtide import BudgetError",
        "import importlib.util; importlib.util.find_spec('torch'); import torch",
        "import threading; t = threading.Thread(target=lambda: __import__('torch')); "
        "t.start(); t.join()",
    ],
)
def test_the_budget_starts_however_torch_is_first_imported(first_import):
    write(f"""
        {first_import}
        import ebbtide
        print(ebbtide.Session.get_active().stats().budget_bytes)
    """)
    result = call(*EBBTIDE, "run", "--budget=3GiB", "--device", "cpu", "train.py")
    assert (result.returncode, result.stdout) == (0, f"{3 << 30}\n"), result.stderr
    assert "Traceback" not in result.stderr


def test_threads_and_exit_handlers_stay_under_the_budget_and_one_summary_follows():
    write("""
        import atexit, os, sys, threading

        def report(name):
            print(name, ebbtide.Session.get_active() is not None)

        atexit.register(report, "handler")
        import torch, ebbtide

        if os.fork() == 0:
            atexit.unregister(report)
            sys.exit()
        os.wait()
        threading.Thread(target=lambda: (threading.main_thread().join(), report("thread"))).start()
    """)
    result = call(*EBBTIDE, "run", "train.py")
    assert (result.returncode, result.stdout) == (0, "thread True\nhandler True\n")
    assert result.stderr.count(SUMMARY) == 1


def test_a_program_can_not_open_a_second_session():
    write("import ebbtide\nwith ebbtide.Session():\n    pass")
    result = call(*EBBTIDE, "run", "train.py")
    assert result.returncode == 1
    assert "RuntimeError" in result.stderr


def test_a_budget_error_is_a_message_with_the_programs_line():
    write("import torch\ntorch.ones(1 << 30)")
    result = call(*EBBTIDE, "run", "--budget", "2GiB", "--disk-budget", "0", "train.py")
    assert_fails_clearly(result, 1, "2.00 GiB", "train.py, line 2")


def test_a_budget_too_small_to_start_can_not_be_caught_and_ignored():
    write("""
        try:
            import torch
        except Exception:
            pass
        print("ran unbudgeted")
    """)
    result = call(*EBBTIDE, "run", "--budget", "10MiB", "train.py")
    assert_fails_clearly(result, 1, "10.00 MiB")
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("arguments", "code", "phrase"),
    [
        ([], 2, "COMMAND"),
        (["walk"], 2, "invalid choice"),
        (["run"], 2, "name a script"),
        (["run", "-m"], 2, "name a script"),
        (["run", "absent.py"], 2, "'absent.py': no such file"),
        (["run", "--no-children", "sh", "-c", "echo started"], 2, "nothing to manage"),
        (["run", "--trace-step", "2", "train.py"], 2, "needs --trace"),
        (["run", "--min-size", "4KiB", "train.py"], 2, "below the least"),
        (["run", "--budget", "6", "train.py"], 2, "has no unit"),
        (["run", "--budget", "1,500MB", "train.py"], 2, "ambiguous"),
        (["run", "--bugdet", "6G", "train.py"], 2, "--bugdet"),
        (["run", "--host-budget", "5kB", "train.py"], 2, "below the least"),
        (["run", "--spill-dir", "absent", "train.py"], 1, "absent does not exist"),
    ],
)
def test_a_bad_command_fails_before_the_program_starts(arguments, code, phrase):
    write("print('started')")
    result = call(*EBBTIDE, *arguments)
    assert_fails_clearly(result, code, phrase)
    assert result.stdout == ""


def test_a_device_that_is_not_there_stops_the_program_where_it_imports_torch():
    write("import torch; print('started')")
    result = call(*EBBTIDE, "run", "--device", "cuda:99", "train.py")
    assert_fails_clearly(result, 1, '"cpu"')
    assert result.stdout == ""


def test_a_missing_compiler_stops_a_first_run_with_advice(tmp_path):
    write("print('started')")
    result = call(*EBBTIDE, "run", "train.py", EBBTIDE_CACHE_DIR=str(tmp_path), CXX="absent++")
    assert_fails_clearly(result, 1, "apt install g++")
    assert result.stdout == ""


def test_the_version_is_printed():
    assert call(*EBBTIDE, "--version").stdout == f"ebbtide {ebbtide.__version__}\n"


def test_build_prints_the_adapters_path():
    result = call(*EBBTIDE, "build")
    assert result.returncode == 0
    assert Path(result.stdout.strip()).read_bytes().startswith(b"\x7fELF")


def test_doctor_shows_torch_limits_and_disk_speed():
    result = call(*EBBTIDE, "doctor")
    assert result.returncode == 0
    for phrase in (_adapter.find_target().torch_version, "automatic budget", "write speed"):
        assert phrase in result.stdout


def test_doctor_names_the_cache_and_a_command_clears_only_our_files_from_it(tmp_path):
    for name in ("adapter-1.so", "build-1-a.log", "notes.txt"):
        Path(name).write_text("x" * 1024)
    variables = {"EBBTIDE_CACHE_DIR": str(tmp_path), "CXX": "absent++"}
    assert f"{tmp_path} (1 adapter, 1.00 KiB)" in call(*EBBTIDE, "doctor", **variables).stdout
    assert "Removed 2.00 KiB" in call(*EBBTIDE, "cache", "clear", **variables).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_doctor_shows_every_problem_at_once(tmp_path):
    result = call(
        *EBBTIDE, "doctor", "--spill-dir", "absent", EBBTIDE_CACHE_DIR=str(tmp_path), CXX="absent++"
    )
    assert_fails_clearly(result, 1)
    for phrase in ("apt install g++", "automatic budget", "absent does not exist"):
        assert phrase in result.stdout


def test_run_passes_on_the_disk_and_recompute_flags():
    write("""
        import torch, ebbtide
        leaf = x = torch.ones(1 << 20, requires_grad=True)
        for _ in range((ebbtide.Session.get_active().stats().budget_bytes >> 22) + 1):
            x = x.sin()
        x.sum().backward()
        stats = ebbtide.Session.get_active().stats()
        print(stats.swapped_out_bytes > 0, stats.dropped_bytes > 0)
    """)
    run = [*EBBTIDE, "run", "--budget", "1GiB"]
    swapping = call(*run, "--no-recompute", "--disk-bandwidth", "4GB/s", "train.py")
    assert swapping.stdout == "True False\n"
    neither = call(*run, "--disk-budget", "0", "--no-recompute", "train.py")
    assert "larger disk budget" in neither.stderr


@pytest.mark.parametrize("flag", ["--disk-budget", "--disk-bandwidth"])
def test_run_refuses_a_cap_that_has_no_unit(flag):
    write("")
    assert_fails_clearly(call(*EBBTIDE, "run", flag, "50", "train.py"), 2, flag, "has no unit")
