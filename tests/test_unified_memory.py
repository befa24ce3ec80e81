"""A GPU whose memory is the machine's RAM, as on a DGX Spark or a Jetson."""

from types import SimpleNamespace

import pytest
import torch

from ebbtide._session.setup import resolve_setup
from ebbtide._system import limits

GIB = 1 << 30


@pytest.fixture
def properties(monkeypatch):
    """120 GiB, of which 100 are available, and 60 of those hold the page cache."""
    properties = SimpleNamespace(is_integrated=1)
    ram = limits.Limit("machine memory", 120 * GIB, 100 * GIB, shared=True)
    monkeypatch.setattr(limits, "find_limits", lambda root: [ram])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (40 * GIB, 120 * GIB))
    return properties


def budgets(**options):
    setup = resolve_setup(torch.device("cuda:0"), **options)
    return setup.budget / GIB, setup.host_budget / GIB


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (89, 1)),
        ({"disk_budget": 0}, (89, 1)),
        ({"host_budget": "30GiB"}, (60, 30)),
        ({"budget": "20GiB"}, (20, 1)),
        ({"budget": "20GiB", "disk_budget": 0}, (20, 50)),
        ({"budget": "70GiB", "disk_budget": 0}, (70, 20)),
        ({"budget": "70GiB", "host_budget": "40GiB"}, (70, 40)),
    ],
    ids=str,
)
def test_automatic_budgets_fit_in_the_one_memory_together(properties, options, expected):
    assert budgets(**options) == expected


def test_a_host_budget_that_leaves_the_device_nothing_is_refused(properties):
    with pytest.raises(ValueError, match=r"shares its memory.*Lower host_budget"):
        budgets(host_budget="95GiB")


def test_a_gpu_with_memory_of_its_own_has_both_budgets_in_full(properties):
    properties.is_integrated = 0
    assert budgets() == (36, 50)
