"""Giving a budget to the ranks that Lightning's own launcher starts under ``ebbtide run``.

It starts them as ``python script.py``, and has no public way to change that.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence

from ebbtide._base.import_hook import after_import

# The library comes under two names. Its Trainer takes these modules' functions too.
_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in ("lightning.fabric", "lightning_fabric")
]


def pass_on_to_child_ranks(options: Mapping[str, object], on_launch: Callable[[], None]) -> None:
    """``on_launch`` is called before each child starts, once the job's variables are set."""
    flags = [_flag(name, value) for name, value in options.items() if value is not None]

    def with_budget(command: Sequence[str]) -> list[str]:
        on_launch()
        return [command[0], "-m", "ebbtide", "run", *flags, *command[1:]]

    def patch(module: str) -> None:
        names = vars(sys.modules[module])
        if basic := names.get("_basic_subprocess_cmd"):
            names["_basic_subprocess_cmd"] = lambda: with_budget(basic())
        if hydra := names.get("_hydra_subprocess_cmd"):

            def under_hydra(local_rank: int) -> tuple[list[str], str]:
                command, folder = hydra(local_rank)
                return with_budget(command), folder

            names["_hydra_subprocess_cmd"] = under_hydra

    for module in _LAUNCHERS:
        after_import(module, functools.partial(patch, module))


def _flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"
