"""The machines that can be emulated. docs/emulator.md says where the figures come from."""

from dataclasses import dataclass

GiB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Profile:
    card: int  # The index in the C++ enum, which selects the kernels' times.
    total: int
    host_memory: int
    link_bandwidth: float


PROFILES = {
    "h100": Profile(card=0, total=79 * GiB, host_memory=256 * GiB, link_bandwidth=50e9),
    "pcie4": Profile(card=1, total=47 * GiB // 2, host_memory=128 * GiB, link_bandwidth=22e9),
}
