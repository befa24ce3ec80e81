"""The session options that flags and environment variables can set."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ebbtide._base import environment
from ebbtide._base.sizes import format_size, parse_size
from ebbtide._base.stderr import unprefixed
from ebbtide._system.disk import parse_bandwidth, parse_disk_budget
from ebbtide._system.limits import resolve_budget, resolve_host_budget

SMALLEST_STORAGE = 64 << 10

_SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class Options(NamedTuple):
    values: dict[str, Any]  # A session's arguments. Those that are missing have its defaults.
    source: str = "the default"  # Of the budget.

    def updated(self, values: Mapping[str, Any], source: str) -> "Options":
        """A value of None was not given."""
        given = {name: value for name, value in values.items() if value is not None}
        return Options(self.values | given, source if "budget" in given else self.source)


def parse_min_size(value: int | str) -> int:
    if (size := parse_size(value)) < SMALLEST_STORAGE:
        raise ValueError(
            f"ebbtide: a min_size of {format_size(size)} is below the least, 64KiB. Smaller "
            "storages always stay in place, so leave it out."
        )
    return size


def _parse_switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError(f"ebbtide: {text!r} is neither on nor off. Write 1 or 0.")
    return _SWITCHES[text.lower()]


# Sizes stay text: what "auto" comes to is only known once the program has imported torch.
CHECKS: dict[str, Callable[[str], object]] = {
    "budget": resolve_budget,
    "device": str,
    "host_budget": resolve_host_budget,
    "disk_budget": parse_disk_budget,
    "disk_bandwidth": parse_bandwidth,
    "recompute": _parse_switch,
    "min_size": parse_min_size,
}


def from_environment(*, but: Mapping[str, Any]) -> Options:
    """``EBBTIDE_BUDGET`` and so on, for the options that ``but`` does not give.

    ``EBBTIDE_SPILL_DIR`` is left to the search for a folder, which every session makes.
    """
    values: dict[str, Any] = {}
    for name, check in CHECKS.items():
        variable = f"EBBTIDE_{name.upper()}"
        text = environment.variable(variable)
        if not text or but.get(name) is not None:
            continue
        try:
            checked = check(text)
        except ValueError as error:
            raise ValueError(f"ebbtide: {variable}: {unprefixed(error)}") from None
        values[name] = checked if name == "recompute" else text
    if "device" in values:
        values["device"] = values["device"].lower()
    return Options({}).updated(values, "EBBTIDE_BUDGET")
