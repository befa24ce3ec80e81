"""The device suite. It needs a process of its own, since the simulator stays installed for good."""

import pytest
import rig


@pytest.fixture(scope="session", autouse=True)
def _warm():
    rig.warm_up()


@pytest.fixture(autouse=True)
def _free_of_races():
    rig.configure()
    yield
    assert rig.HARDWARE or rig.sim.races() == []
