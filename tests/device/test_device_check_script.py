"""How scripts/gpu-check handles its parts. `make test-gpu-check` runs the real ones."""

import os
import subprocess

from support import TESTS

PYTHON_THAT_CANNOT_BUILD = """#!/bin/sh
case "$*" in
  -) echo h100 ;;
  "-m ebbtide build") echo "no compiler"; exit 3 ;;
  *) echo "ran $*" ;;
esac
"""


def test_every_part_runs_after_one_fails_and_the_failure_is_named(tmp_path):
    python, out = tmp_path / "python", tmp_path / "out"
    python.write_text(PYTHON_THAT_CANNOT_BUILD)
    python.chmod(0o755)
    result = subprocess.run(
        [TESTS.parent / "scripts/gpu-check", "--job", "llama-1b"],
        env={**os.environ, "PYTHON": str(python), "OUT": str(out)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1
    assert "build FAILED with status 3" in result.stdout
    assert "no compiler" in result.stdout
    assert (out / "failed.txt").read_text() == "build\n"
    for part in ["speeds", "emulated-speeds", "assumptions", "suite", "pool", "report"]:
        assert (out / f"{part}.txt").read_text().startswith("ran ")
    for part in ["jobs", "emulated-jobs"]:
        assert (out / f"{part}.txt").read_text().endswith("--job llama-1b\n")
