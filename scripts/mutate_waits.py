"""Take each of the engine's waits out in turn, and check that a test then fails.

A copy of the sources is built once, with every wait behind a switch that a variable turns off. The
tests are the core's, and then the device suite's for waits. The arguments are the command that runs
CMake.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build" / "mutants" / "source"
TREE = COPY.with_name("tree")
SWITCH = "EBBTIDE_MUTANT"
PATIENCE_SECONDS = 300

# A stream's wait for an event, a thread's for an event, a job or a device, and the allocator's for
# a stream. Each is a whole statement, whose call may follow an `if`.
_CALLEE = r"(?:[\w:]|\.|->|\([^();]*(?:\(\))?\))+"
_CORE_WAIT = rf"{_CALLEE}->(?:block|synchronize|wait|share_with)\([^;]*\);"
_ADAPTER_WAIT = (
    rf"{_CALLEE}(?:\.|->)"
    r"(?:block|synchronize\w*|recordStream|attr\(\"synchronize\"\))\([^;]*\);"
)
_PYTHON_WAIT = r"torch\.accelerator\.synchronize\(.*\)"
# Its only wait is for a plan, and only tests ask for that.
_NO_TRANSFERS = "csrc/engine/steps/*"
_CXX_SWITCH = '(std::getenv("{switch}_{number}") != nullptr ? void() : void({call}));'
_PYTHON_SWITCH = '"{switch}_{number}" in __import__("os").environ or {call}'

CORE_TESTS = [
    str(TREE / "tests/core/core_tests"),
    "--gtest_filter=*Device*:OperatorCost.*:*Pool*:DiskProbe.*-DevicePlan.*",
    "--gtest_fail_fast",
]
# An editable install's own finder would lead to the checkout.
_PYTEST = f"""
import sys, pytest
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
sys.path.insert(0, {str(COPY / "src")!r})
import ebbtide
assert ebbtide.__file__.startswith(sys.path[0])
sys.exit(pytest.main(sys.argv[1:]))
"""
ADAPTER_TESTS = [
    sys.executable,
    "-c",
    _PYTEST,
    "-x",
    str(ROOT / "tests/device/test_device_waits.py"),
]


@dataclass(frozen=True)
class Mutant:
    place: str
    in_core: bool


def copy_with_switches() -> list[Mutant]:
    shutil.rmtree(COPY.parent, ignore_errors=True)
    for folder in ("csrc", "src", "tests/core", "tests/simulator"):
        shutil.copytree(ROOT / folder, COPY / folder)
    shutil.copy(ROOT / "CMakeLists.txt", COPY)
    mutants: list[Mutant] = []
    for files, wait, switch in [
        ("src/ebbtide/_session/*.py", _PYTHON_WAIT, _PYTHON_SWITCH),
        ("csrc/[!t]*/**/*.*", _CORE_WAIT, _CXX_SWITCH),
        ("csrc/torch/**/*.*", _ADAPTER_WAIT, _CXX_SWITCH),
    ]:
        for path in sorted(set(COPY.glob(files)) - set(COPY.glob(_NO_TRANSFERS))):
            add_switches(path, wait, switch, mutants)
    return mutants


def add_switches(path: Path, wait: str, switch: str, mutants: list[Mutant]) -> None:
    text = path.read_text()

    def guard(found: re.Match[str]) -> str:
        line = text.count("\n", 0, found.start())
        place = f"{path.relative_to(COPY)}:{line + 1}: {text.splitlines()[line].strip()}"
        mutants.append(Mutant(place, not path.is_relative_to(COPY / "csrc" / "torch")))
        return switch.format(switch=SWITCH, number=len(mutants), call=found[0].rstrip(";"))

    guarded, count = re.subn(wait, guard, text)
    if count:
        path.write_text(guarded if path.suffix == ".py" else f"#include <cstdlib>\n{guarded}")


def passes(tests: Sequence[str], number: int) -> bool:
    """Number 0 leaves every wait in place. That run shows its output, and may build the adapter."""
    try:
        run = subprocess.run(
            tests,
            cwd=TREE,
            env={**os.environ, f"{SWITCH}_{number}": "1"},
            capture_output=number > 0,
            timeout=PATIENCE_SECONDS if number > 0 else None,
        )
    except subprocess.TimeoutExpired:
        return False
    return run.returncode == 0


def main(cmake: list[str]) -> int:
    mutants = copy_with_switches()
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.run([*cmake, "-S", COPY, "-B", TREE, "-DEBBTIDE_TESTS=ON"], check=True)
    subprocess.run([cmake[0], "--build", TREE, "-j", jobs, "--target", "core_tests"], check=True)
    if not (passes(CORE_TESTS, 0) and passes(ADAPTER_TESTS, 0)):
        sys.exit("The tests fail with every wait in place. Run `make test-core test-device`.")

    caught = []
    for number, mutant in enumerate(mutants, 1):
        suites = [CORE_TESTS, ADAPTER_TESTS] if mutant.in_core else [ADAPTER_TESTS]
        caught.append(not all(passes(tests, number) for tests in suites))
        print("caught  " if caught[-1] else "SURVIVED", mutant.place, flush=True)
    print(f"{sum(caught)} of {len(caught)} missing waits made a test fail")
    return 0 if caught and all(caught) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
