"""Take each of the engine's waits out in turn, and check that a test of the core then fails.

It works on a copy of the sources. The arguments are the command that runs CMake.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build" / "mutants" / "source"
TREE = COPY.with_name("tree")
# A stream's wait for a mark, a thread's for a mark or a job, and the allocator's for a stream.
WAIT = re.compile(r"->(stall|synchronize|wait|share_with)\([^;]*\);")
TESTS = "Device*Test.*:DeviceLink.*:DeviceBlock.*:OperatorCost.*:*Pool*:DiskProbe.*"
PATIENCE_SECONDS = 120


def mutants() -> Iterator[tuple[Path, str, str]]:
    """Yield a file, where the wait is, and the file's text without it."""
    for path in sorted((COPY / "csrc" / "core").glob("*/*")):
        text = path.read_text()
        for wait in WAIT.finditer(text):
            line = text.count("\n", 0, wait.start())
            place = f"{path.relative_to(COPY)}:{line + 1}: {text.splitlines()[line].strip()}"
            yield path, place, f"{text[: wait.start()]}.operator bool();{text[wait.end() :]}"


def passes(cmake: str) -> bool:
    jobs = str(len(os.sched_getaffinity(0)))
    build = subprocess.run(
        [cmake, "--build", TREE, "-j", jobs, "--target", "core_tests"],
        capture_output=True,
        text=True,
    )
    if build.returncode != 0:
        sys.exit(f"The tests do not build:\n{build.stdout}")
    command = [TREE / "tests/core/core_tests", f"--gtest_filter={TESTS}", "--gtest_fail_fast"]
    try:
        run = subprocess.run(command, cwd=TREE, capture_output=True, timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return run.returncode == 0


def main(cmake: list[str]) -> int:
    shutil.rmtree(COPY.parent, ignore_errors=True)
    for folder in ("csrc/core", "tests/core", "tests/simulator"):
        shutil.copytree(ROOT / folder, COPY / folder)
    shutil.copy(ROOT / "CMakeLists.txt", COPY)
    subprocess.run([*cmake, "-S", COPY, "-B", TREE, "-DEBBTIDE_TESTS=ON"], check=True)
    if not passes(cmake[0]):
        sys.exit("The tests fail with every wait in place. Run `make test-core`.")

    caught = []
    for path, place, mutated in mutants():
        original = path.read_text()
        path.write_text(mutated)
        caught.append(not passes(cmake[0]))
        path.write_text(original)
        print("caught  " if caught[-1] else "SURVIVED", place, flush=True)
    print(f"{sum(caught)} of {len(caught)} missing waits made a test fail")
    return 0 if caught and all(caught) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
