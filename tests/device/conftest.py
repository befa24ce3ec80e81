"""The device suite. It needs a process of its own, since the emulator stays installed for good."""

import pytest
import rig


def pytest_configure(config):
    config.addinivalue_line("markers", "hollow: runs with tags in place of large tensors' values")


@pytest.fixture(scope="session", autouse=True)
def _warm():
    rig.warm_up()


@pytest.fixture(autouse=True)
def _free_of_races(request):
    rig.configure(hollow=request.node.get_closest_marker("hollow") is not None)
    yield
    assert rig.HARDWARE or rig.sim.races() == []
