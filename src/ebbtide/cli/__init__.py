"""The ``ebbtide`` command. Each subcommand is a module here, with ``main(arguments) -> int``."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import ebbtide
from ebbtide._launch.messages import is_about_a_file, is_ours, print_error, trim_traceback_on_exit

_COMMANDS = {
    "run": "run a training script within a memory budget",
    "verify": "compare a script's first steps with and without a budget, bit for bit",
    "plan": "predict a trace's peak and step time for other budgets and link speeds",
    "report": "turn a trace into an HTML page or a Perfetto timeline",
    "doctor": "show torch, the adapter, memory limits and disk speed",
    "build": "compile the adapter ahead of time",
    "cache": "show or clear the built adapters",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    # Only the first word is parsed here: the rest may belong to a script.
    name = _parser().parse_args(arguments[:1]).command
    command = importlib.import_module(f"ebbtide.cli.{name}")
    try:
        status: int = command.main(arguments[1:])
    except KeyboardInterrupt:
        # Left to Python, which then dies of SIGINT as shells expect.
        if name != "run":
            trim_traceback_on_exit(None)
        raise
    except Exception as error:
        if not is_ours(error) and not (name in ("plan", "report") and is_about_a_file(error)):
            raise
        print_error(error)
        return 3 if name == "verify" else 1  # For verify, 1 means that the results differ.
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ebbtide",
        description="Train a PyTorch model in a fraction of its memory, with identical results.",
        epilog="`ebbtide COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"ebbtide {ebbtide.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
