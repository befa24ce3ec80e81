"""Noticing a flag of ours that was put after the script, and so went to the script."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ebbtide._launch.program import Program

# Scripts often have flags of these names, which a library may define for them.
_COMMON = ("--device", "--trace", "--report", "--recompute", "--no-recompute")
_MOST_BYTES = 4 << 20


def misplaced(program: Program, flags: Iterable[str], *, failed: bool) -> str | None:
    """A hint. Unless the program has ``failed`` to parse its arguments, common flags get none."""
    words = {word.partition("=")[0] for word in program.arguments}
    found = [flag for flag in flags if flag in words and (failed or flag not in _COMMON)]
    source = _source_of(program) if found else ""
    unknown = [flag for flag in found if flag.lstrip("-").replace("-", "_") not in source]
    if not unknown:
        return None
    return (
        f"{unknown[0]} comes after {program.name}, so it was passed on, and ebbtide did not use "
        f"it. If it is meant for ebbtide, put it first: ebbtide run {unknown[0]} ... {program.name}"
    )


def _source_of(program: Program) -> str:
    """The script's text, or that of the scripts that a launcher is given."""
    texts = []
    scripts = [program.name] if program.kind == "script" else []
    for name in [*scripts, *(word for word in program.arguments if word.endswith(".py"))]:
        with contextlib.suppress(OSError):
            if Path(name).is_file():  # A pipe can be read only once.
                with open(name, errors="replace") as file:
                    texts.append(file.read(_MOST_BYTES))
    return "".join(texts).replace("-", "_")
