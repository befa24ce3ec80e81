"""``ebbtide run``: run a program within a memory budget."""

import argparse
import os
from collections.abc import Callable

from ebbtide import _adapter
from ebbtide._disk import parse_bandwidth, parse_disk_budget, resolve_disk
from ebbtide._limits import resolve_budget, resolve_host_budget
from ebbtide.cli._messages import unprefixed
from ebbtide.cli._program import Program, run_as_main
from ebbtide.cli._program_session import ProgramSession


def main(arguments: list[str]) -> int:
    options, program = _parse(arguments)
    # Fail before the program starts, and compile before it takes its memory.
    target = _adapter.find_target()
    options.spill_dir = resolve_disk(options.spill_dir, options.disk_budget, None).folder
    _adapter.ensure_built(target)

    with ProgramSession(**vars(options)).armed():
        run_as_main(program)
    return 0


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, Program]:
    parser = argparse.ArgumentParser(
        prog="ebbtide run",
        usage="%(prog)s [options] (script.py | -m module) [arguments ...]",
        description="Run an unmodified PyTorch program within a memory budget. "
        "Everything after the script or module is passed on to it.",
        allow_abbrev=False,
    )
    actions = [
        parser.add_argument(
            "--budget",
            type=_checked(resolve_budget),
            default="auto",
            metavar="SIZE",
            help="the peak of the process's resident memory, or of what an accelerator's allocator "
            "reserves, such as 6GiB, 500MB or 80%% (default: auto, which fits the limits in force)",
        ),
        parser.add_argument(
            "--device",
            help="the device that the program uses, such as cpu or cuda:1 (default: the "
            "accelerator, at the index LOCAL_RANK if that is set, else the CPU)",
        ),
        parser.add_argument(
            "--host-budget",
            type=_checked(resolve_host_budget),
            default="auto",
            metavar="SIZE",
            help="a cap on pinned host memory, for an accelerator; the rest goes on to disk "
            "(default: auto, which is half of what is available)",
        ),
        parser.add_argument(
            "--spill-dir",
            metavar="DIR",
            help="a folder on a fast disk (default: EBBTIDE_SPILL_DIR, else a temporary folder)",
        ),
        parser.add_argument(
            "--disk-budget",
            type=_checked(parse_disk_budget),
            default="auto",
            metavar="SIZE",
            help="a cap on spill space; 0 means no disk (default: auto, which is what is free)",
        ),
        parser.add_argument(
            "--disk-bandwidth",
            type=_checked(parse_bandwidth),
            metavar="RATE",
            help="a cap on reads and writes together, such as 200MB/s (default: none)",
        ),
        parser.add_argument(
            "--recompute",
            action=argparse.BooleanOptionalAction,
            default=True,
            help="recompute tensors where that is cheaper than swapping them (default: yes)",
        ),
    ]
    valued = {flag for action in actions if action.nargs != 0 for flag in action.option_strings}
    start = _program_start(arguments, valued)
    options = parser.parse_args(arguments[:start])

    match arguments[start:]:
        case [] | ["--"] | ["-m"]:
            parser.error("name a script, or a module after -m")
        case ["-m", name, *rest]:
            return options, Program(name, True, rest)
        case [joined, *rest] if joined.startswith("-m"):
            return options, Program(joined.removeprefix("-m"), True, rest)
        case words:
            name, *rest = words[1:] if words[0] == "--" else words
    if not os.access(name, os.R_OK):
        cause = "permission denied" if os.path.exists(name) else "no such file"
        hint = ". Leave out `python`" if name.startswith("python") and rest else ""
        parser.error(f"can't open the script {name!r}: {cause}{hint}")
    return options, Program(name, False, rest)


def _program_start(arguments: list[str], valued: set[str]) -> int:
    """The index of the first word that is the program's. argparse would alter those words."""
    index = 0
    while index < len(arguments):
        word = arguments[index]
        if word == "--" or word.startswith("-m") or not word.startswith("-"):
            break
        index += 2 if word in valued else 1
    return index


def _checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Keep the text: what "auto" comes to is only known once the program has imported torch."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(unprefixed(error)) from None
        return text

    return check
