import gc
import os
import sys

import pytest
from commands import tight_budget

# A session would otherwise manage the machine's GPU, in these tests and in their child processes.
if not os.environ.get("EBBTIDE_TEST_HARDWARE"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Code that one test released would fault back into the next one's room, which is only some tens of
# MiB. So it is off where tests share a process. `child_environment` turns it back on.
os.environ.setdefault("EBBTIDE_DISABLE", "code_release")

pytest.register_assert_rewrite("support")

_FROZEN_MODULES = pytest.StashKey[int]()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Hides what imports have made from the collector, which each tight session walks 3 times."""
    if len(sys.modules) > item.config.stash.get(_FROZEN_MODULES, 0) + 100:
        item.config.stash[_FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="module")
def budget():
    """For a command that trains."""
    return tight_budget()


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
