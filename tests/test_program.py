"""A script under `ebbtide run` is the module that it is under any version of `python`."""

import os
import sys

from commands import call
from support import TESTS

# This part of the command needs no torch, so the other Python can be a bare one.
PYTHON = os.environ.get("EBBTIDE_TEST_PYTHON", sys.executable)
SCRIPT = """
import sys, typing
print(sorted(globals()))
rate: float = 0.1
print(typing.get_type_hints(sys.modules[__name__]))
"""
RUN = """
import sys
from ebbtide._launch.program import Program, run_as_main
run_as_main(Program(sys.argv[1], "script", []))
"""


def test_a_script_has_pythons_own_globals_and_annotations(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    ours = call(PYTHON, "-c", RUN, script, PYTHONPATH=str(TESTS.parent / "src"))
    assert ours.stdout.endswith("{'rate': <class 'float'>}\n"), ours.stderr
    assert ours.stdout == call(PYTHON, script).stdout


def test_the_ledger_works_in_a_python_that_was_built_for_an_old_glibc():
    source = (
        "import os; vars(os).pop('memfd_create', None)\n"
        "from ebbtide._launch.ledger import Ledger\n"
        "(ledger := Ledger(Ledger.create())).add('managed', 'yes')\n"
        "print(ledger.entries('managed')[0].text)"
    )
    result = call(PYTHON, "-c", source, PYTHONPATH=str(TESTS.parent / "src"))
    assert result.stdout == "yes\n", result.stderr
