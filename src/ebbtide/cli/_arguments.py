"""What the commands share in reading their arguments."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from ebbtide._base.files import is_stream
from ebbtide._base.stderr import unprefixed
from ebbtide._launch.program import Program
from ebbtide._system.disk import parse_bandwidth, parse_disk_budget, resolve_disk
from ebbtide._system.limits import resolve_budget, resolve_host_budget


def program_parser(
    command: str, description: str, *, default_budget: str
) -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    """A parser for a command that runs a program, with a flag for each option of a session."""
    parser = argparse.ArgumentParser(
        prog=f"ebbtide {command}",
        usage="%(prog)s [options] (script.py | -m module) [arguments ...]",
        description=f"{description} Everything after the script or module is passed on to it.",
        allow_abbrev=False,
    )
    return parser, [
        parser.add_argument(
            "--budget",
            type=checked(resolve_budget),
            metavar="SIZE",
            help="the peak of the process's resident memory, or of what an accelerator's allocator "
            f"reserves, such as 6GiB, 500MB or 80%% (default: {default_budget})",
        ),
        parser.add_argument(
            "--device",
            help="the device that gets the budget: cpu, one such as cuda:1, or a type such as cuda "
            "for the one at LOCAL_RANK, else each that is used (default: those that are used)",
        ),
        parser.add_argument(
            "--host-budget",
            type=checked(resolve_host_budget),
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
            type=checked(parse_disk_budget),
            default="auto",
            metavar="SIZE",
            help="a cap on spill space; 0 means no disk (default: auto, which is what is free)",
        ),
        parser.add_argument(
            "--disk-bandwidth",
            type=checked(parse_bandwidth),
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


def parse_with_program(
    parser: argparse.ArgumentParser, actions: list[argparse.Action], arguments: list[str]
) -> tuple[argparse.Namespace, Program]:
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


def check_spill_dir(options: argparse.Namespace) -> Path | None:
    """Only RAM must have one, and whether the budget goes there may not be known yet."""
    needed = options.device == "cpu"
    return resolve_disk(options.spill_dir, options.disk_budget, None, needed=needed).folder


def _program_start(arguments: list[str], valued: set[str]) -> int:
    """The index of the first word that is the program's. argparse would alter those words."""
    index = 0
    while index < len(arguments):
        word = arguments[index]
        if word == "--" or word.startswith("-m") or not word.startswith("-"):
            break
        index += 2 if word in valued else 1
    return index


def checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Keep the text: what "auto" comes to is only known once the program has imported torch."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(unprefixed(error)) from None
        return text

    return check


def output_file(text: str) -> Path:
    """Checked now, not after a long run, and made absolute, since a program may change folders."""
    path = Path(os.path.abspath(text))
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder. Name a file")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    # A file is replaced by a new one in its folder.
    places = [path] if os.path.exists(path) else []
    places += [] if is_stream(path) else [Path(os.path.realpath(path)).parent]
    if not all(os.access(place, os.W_OK) for place in places):
        raise argparse.ArgumentTypeError(f"can't write {text!r}: permission denied")
    return path
