"""What the commands share in reading their arguments."""

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ebbtide._base.files import is_stream
from ebbtide._base.stderr import unprefixed
from ebbtide._launch.program import Program
from ebbtide._system.disk import parse_bandwidth, parse_disk_budget, resolve_disk
from ebbtide._system.limits import resolve_budget, resolve_host_budget
from ebbtide._system.options import CHECKS, Options, from_environment, parse_min_size


def program_parser(
    command: str, description: str, *, default_budget: str
) -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    """A parser for a command that runs a program, with a flag for each option of a session."""
    parser = argparse.ArgumentParser(
        prog=f"ebbtide {command}",
        usage="%(prog)s [options] (script.py | -m module | command) [arguments ...]",
        description=f"{description} A command may be a launcher, such as torchrun. Everything "
        "after the script, module or command is passed on to it. EBBTIDE_BUDGET, EBBTIDE_DEVICE "
        "and so on are the defaults of the session's flags.",
        allow_abbrev=False,
    )
    return parser, [
        parser.add_argument(
            "--budget",
            type=checked(resolve_budget),
            metavar="SIZE",
            help="the peak of the process's resident memory, or of what an accelerator's allocator "
            "reserves, such as 6GiB, 500MB or 80%%, or min for as little as will do "
            f"(default: {default_budget})",
        ),
        parser.add_argument(
            "--device",
            help="the device that gets the budget: cpu, one such as cuda:1, or a type such as cuda "
            "for the one at LOCAL_RANK, else each that is used (default: those that are used)",
        ),
        parser.add_argument(
            "--host-budget",
            type=checked(resolve_host_budget),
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
            help="recompute tensors where that is cheaper than swapping them (default: yes)",
        ),
        parser.add_argument(
            "--min-size",
            type=checked(parse_min_size),
            metavar="SIZE",
            help="smaller storages stay in place (default: 64KiB, which is the least)",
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
            parser.error("name a script, a command, or a module after -m")
        case ["-m", name, *rest]:
            return options, Program(name, "module", rest)
        case [joined, *rest] if joined.startswith("-m"):
            return options, Program(joined.removeprefix("-m"), "module", rest)
        case words:
            name, *rest = words[1:] if words[0] == "--" else words
    if _is_command(name):
        return options, Program(
            os.path.abspath(name) if os.path.isfile(name) else name, "command", rest
        )
    if not os.access(name, os.R_OK):
        cause = (
            "permission denied" if os.path.exists(name) else "no such file, nor a command on PATH"
        )
        parser.error(f"can't open the script {name!r}: {cause}")
    return options, Program(name, "script", rest)


def session_options(parser: argparse.ArgumentParser, given: argparse.Namespace) -> Options:
    """From the flags, and else from the environment."""
    flags = {name: getattr(given, name) for name in (*CHECKS, "spill_dir")}
    try:
        return from_environment(but=flags).updated(flags, "--budget")
    except ValueError as error:
        parser.error(unprefixed(error))


def check_spill_dir(options: Options) -> Path | None:
    """Only RAM must have one, and whether the budget goes there may not be known yet."""
    values = options.values
    needed = values.get("device") == "cpu"
    return resolve_disk(
        values.get("spill_dir"), values.get("disk_budget", "auto"), None, needed=needed
    ).folder


def _is_command(name: str) -> bool:
    """Whether it is a program to start, and not something for this Python to run."""
    if not os.path.isfile(name):
        # A checkout of TRL or Accelerate has a folder of the command's name.
        is_package = any(Path(name).glob("__main__.py*"))
        return not is_package and shutil.which(name) is not None
    if name.endswith((".py", ".pyc", ".pyz", ".zip")) or not os.access(name, os.R_OK | os.X_OK):
        return False
    with open(name, "rb") as file:
        line = file.readline(256)
    is_installed = Path(name).absolute().parent.name == "bin"
    return line.startswith(b"\x7fELF") or (
        line.startswith(b"#!") and (is_installed or b"python" not in line)
    )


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
