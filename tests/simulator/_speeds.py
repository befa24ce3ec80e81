"""How fast the simulated device is."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """Operations or bytes a second, and seconds. The fields are in the order of the C++ struct."""

    flops: float = 1e12
    memory_bandwidth: float = 100e9
    link_bandwidth: float = 10e9
    link_latency: float = 5e-6
    kernel_latency: float = 2e-6
    launch_cost: float = 5e-6
    query_cost: float = 1e-6


def h100(*, compute_efficiency=0.7, memory_efficiency=0.8, link_efficiency=0.8):
    """An H100 SXM's published peaks: dense bfloat16, HBM3, and PCIe 5 x16 in one direction.

    The efficiencies and the latencies are assumptions, not measurements.
    """
    return Speeds(
        flops=989e12 * compute_efficiency,
        memory_bandwidth=3.35e12 * memory_efficiency,
        link_bandwidth=64e9 * link_efficiency,
    )
