"""The device suite. It needs a process of its own, since the emulator stays installed for good."""

import pytest
import rig
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "hollow: runs with tags in place of large tensors' values")


def pytest_collection_modifyitems(items):
    # TRL leaves small tensors on the device for good, whose segments would be room in later tests.
    items.sort(key=lambda item: item.path.name == "test_device_recipes.py")


def held():
    torch.accelerator.empty_cache()
    return torch.accelerator.memory_reserved(), torch.accelerator.memory_allocated()


@pytest.fixture(scope="session")
def workspaces():
    """What torch holds with no tensor alive."""
    rig.warm_up()
    rig.reserved_at_rest()
    return held()


@pytest.fixture(autouse=True)
def _free_of_races(request, workspaces):
    # What an earlier test left would become room in this one. Autograd's thread keeps its last
    # graph until the next, and a workspace may be holding a whole segment.
    if held() != workspaces:
        rig.warm_up()
        if rig.DEVICE.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
        rig.reserved_at_rest()
        rig.warm_up()
    rig.configure(hollow=request.node.get_closest_marker("hollow") is not None)
    yield
    assert rig.HARDWARE or rig.sim.races() == []
