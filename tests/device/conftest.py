"""The device suite. It needs a process of its own, since the emulator stays installed for good."""

import pytest
import rig
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "hollow: runs with tags in place of large tensors' values")


@pytest.fixture(scope="session")
def workspaces():
    """What torch reserves with no tensor alive."""
    rig.warm_up()
    return rig.reserved_at_rest()


@pytest.fixture(autouse=True)
def _free_of_races(request, workspaces):
    torch.accelerator.empty_cache()
    if torch.accelerator.memory_reserved() > workspaces and rig.DEVICE.type == "cuda":
        # A workspace that was taken in an earlier test may be holding a whole segment of its.
        torch._C._cuda_clearCublasWorkspaces()
        rig.reserved_at_rest()
        rig.warm_up()
    rig.configure(hollow=request.node.get_closest_marker("hollow") is not None)
    yield
    assert rig.HARDWARE or rig.sim.races() == []
