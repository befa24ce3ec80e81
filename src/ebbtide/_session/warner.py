"""What a session warns of, each thing once."""

import os
import warnings
from collections.abc import Sequence

from ebbtide._base.rank import rank
from ebbtide._base.sizes import format_size
from ebbtide._session.devices import may_have_accelerator
from ebbtide._session.managed import ManagedDevice
from ebbtide._session.stats import Stats
from ebbtide._system.disk import Disk
from ebbtide._system.spill_dir import network_warning


class Warner:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def of_device(self, managed: ManagedDevice) -> None:
        """After a step, or the block."""
        stats = managed.stats()
        if stats.over_budget_bytes > 0:
            self._of_overshoot(managed, stats)
        if managed.setup.on_cpu:
            from ebbtide._engine import take_disk_failure

            if failure := take_disk_failure():
                cause = os.fsdecode(failure).removeprefix("ebbtide: ")
                self._once("disk", f"{cause} Meanwhile, more is recomputed or kept in RAM.")
            return
        if stats.pageable_bytes > 0:
            self._once(
                "pinning",
                f"{format_size(stats.pageable_bytes)} of the pinned host tier is pageable, because "
                "the system refused to pin it. Copies there are slower, and make the host wait. "
                "Lower host_budget, or raise the system's limit.",
            )
        if stats.written_bytes > 0:  # An accelerator may never need the disk.
            self.of_network(managed.setup.disk)

    def of_network(self, disk: Disk) -> None:
        if disk.folder and disk.network:
            self._once("network", network_warning(disk.folder, disk.network))

    def of_unmanaged_training(self, managed: Sequence[ManagedDevice]) -> None:
        from ebbtide._engine import take_training_devices

        names = [str(each.device) for each in managed]
        for name in take_training_devices():
            if name in names:
                continue
            where = f"is on {' and '.join(names)}" if names else "waits for another device"
            advice = f'To put it on {name}, pass --device {name} or device="{name}"'
            if names and "cpu" not in (name, *names):
                advice += f". For all of them, leave out --device, or pass device={[*names, name]}"
            self._once(
                name,
                f"the program trains on {name}, whose memory is not managed: the budget {where}. "
                f"{advice}.",
            )

    def _of_overshoot(self, managed: ManagedDevice, stats: Stats) -> None:
        if managed.excess_before > 0 and managed.setup.on_cpu and not may_have_accelerator():
            cause = "before it made its first large tensor. Leave room for its imports and data"
        elif managed.excess_before > 0:
            cause = (
                "before the program showed which device it uses. For a budget that binds from the "
                f"start, pass --device {managed.device}"
            )
        else:
            memory = (
                "torch does not allocate and that cannot be refused"
                if managed.setup.on_cpu
                else "could be neither moved nor refused"
            )
            cause = (
                f"through memory that {memory}. See stats().unmanaged_bytes, and leave room for it"
            )
        whole = "the process" if managed.setup.on_cpu else managed.device
        self._once(
            f"budget of {managed.device}",
            f"{whole} went {format_size(stats.over_budget_bytes)} over its budget of "
            f"{format_size(stats.budget_bytes)}, {cause}.",
        )

    def _once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            place = "" if (number := rank()) is None else f" (rank {number})"
            warnings.warn(f"ebbtide: {message}{place}", RuntimeWarning, stacklevel=1)
