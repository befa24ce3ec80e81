"""What a session did."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ebbtide._base.sizes import format_size
from ebbtide.planning import Prediction

# The reasons that `overhead_bytes` breaks down.
_OVERHEADS = ("code, other objects and small tensors", "small tensors and workspaces")


@dataclass(frozen=True, kw_only=True)
class Counters:
    """What happened over a period. docs/reference.md defines each field."""

    steps: int = 0
    inferred_steps: int = 0
    peak_bytes: int = 0
    swapped_out_bytes: int = 0
    swapped_in_bytes: int = 0
    written_bytes: int = 0
    host_written_bytes: int = 0
    copies: int = 0
    compacted_bytes: int = 0
    dropped_bytes: int = 0
    recomputed_bytes: int = 0
    sliced_bytes: int = 0
    replay_seconds: float = 0.0
    stall_seconds: float = 0.0
    demand_loads: int = 0
    rescues: int = 0
    revoked_addresses: int = 0
    plans_built: int = 0
    over_budget_bytes: int = 0
    unmanaged_bytes: dict[str, int] = field(default_factory=dict)

    def _rows(self, *, with_host: bool) -> dict[str, str]:
        host = {
            "compacted": format_size(self.compacted_bytes),
            "written to host": format_size(self.host_written_bytes),
            "revoked addresses": str(self.revoked_addresses),
        }
        return {
            "steps": str(self.steps),
            "inferred steps": str(self.inferred_steps),
            "peak": format_size(self.peak_bytes),
            "over budget": format_size(self.over_budget_bytes),
            "swapped out": format_size(self.swapped_out_bytes),
            "swapped in": format_size(self.swapped_in_bytes),
            **(host if with_host else {}),
            "written to disk": format_size(self.written_bytes),
            "dropped": format_size(self.dropped_bytes),
            "recomputed": format_size(self.recomputed_bytes),
            "sliced": format_size(self.sliced_bytes),
            "replayed": f"{self.replay_seconds:.2f} s",
            "stalled": f"{self.stall_seconds:.2f} s",
            "demand loads": str(self.demand_loads),
            "rescues": str(self.rescues),
            "plans built": str(self.plans_built),
        }


class StatsByDevice(dict[str, "Stats"]):
    """Keyed by names such as ``"cuda:1"``. A ``torch.device`` finds its entry too."""

    def __getitem__(self, device: object) -> "Stats":
        return super().__getitem__(str(device))

    def __contains__(self, device: object) -> bool:
        return super().__contains__(str(device))


@dataclass(frozen=True, kw_only=True)
class Stats(Counters):
    """A session's totals, with the same fields under ``last_step``. Prints as a table."""

    last_step: Counters
    budget_bytes: int
    resident_bytes: int
    spilled_bytes: int
    prediction: Prediction | None = None
    device: str = "cpu"
    host_bytes: int = 0
    pageable_bytes: int = 0
    unproved: tuple[str, ...] = ()
    overhead_bytes: dict[str, int] = field(default_factory=dict)
    devices: StatsByDevice = field(default_factory=StatsByDevice, repr=False)

    def __str__(self) -> str:
        if len(self.devices) < 2:
            return self._table(held_by=f"{self.device} holds")
        tables = [f"{name}\n{each._table(held_by=None)}" for name, each in self.devices.items()]
        holders = " and ".join(self.devices)
        return "\n".join([*tables, f"{holders} hold {format_size(self.host_bytes)} of host memory"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For IPython."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        """For a notebook."""
        parts = []
        for each in list(self.devices.values()) if len(self.devices) > 1 else [self]:
            (title, *columns), *rows = each._cells()
            head = _html_row("th", [f"{each.device}, {title}", *columns])
            body = "".join(_html_row("td", row) for row in rows)
            notes = html.escape("\n".join(each._notes(held_by=f"{each.device} holds")))
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
            parts.append(f"<pre>{notes}</pre>")
        return "".join(parts)

    def _table(self, *, held_by: str | None) -> str:
        lines = [f"{name:<20}{total:>12}{step:>12}" for name, total, step in self._cells()]
        return "\n".join([*lines, *self._notes(held_by=held_by)])

    def _cells(self) -> list[tuple[str, str, str]]:
        with_host = self.device != "cpu"
        totals, last = self._rows(with_host=with_host), self.last_step._rows(with_host=with_host)
        if not self.inferred_steps:
            del totals["inferred steps"]
        rows = [(name, total, last[name]) for name, total in totals.items()]
        return [(f"budget {format_size(self.budget_bytes)}", "total", "last step"), *rows]

    def _notes(self, *, held_by: str | None) -> list[str]:
        lines = []
        if self.device != "cpu" and held_by:
            lines.append(f"{held_by} {format_size(self.host_bytes)} of host memory")
        for reason, size in self.unmanaged_bytes.items():
            lines.append(f"unmanaged: {format_size(size)} ({reason})")
            if reason in _OVERHEADS:
                parts = sorted(self.overhead_bytes.items(), key=lambda part: -part[1])
                lines += [f"  {format_size(size):>11} {name}" for name, size in parts if size]
        if self.unproved:
            lines.append(f"unproved, so not recomputed or sliced: {', '.join(self.unproved)}")
        return lines


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
