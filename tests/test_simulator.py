"""The simulated accelerator catches what it should, and trains what a real one would."""

import json

import pytest
from simulator.checks import CHECKS
from support import run_python


@pytest.fixture(scope="module")
def failures():
    return json.loads(run_python("from simulator.checks import run_all; run_all()").stdout)


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_simulator(failures, name):
    assert failures[name] is None, failures[name]
