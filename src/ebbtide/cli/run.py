"""``ebbtide run``: run a program within a memory budget."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ebbtide import _adapter
from ebbtide._base.files import replace_file
from ebbtide._base.stderr import say
from ebbtide._launch.child_ranks import pass_on_to_child_ranks
from ebbtide._launch.messages import print_error
from ebbtide._launch.program import run_as_main
from ebbtide._launch.program_session import ProgramSession
from ebbtide._system.ranks import rank
from ebbtide.cli._arguments import check_spill_dir, output_file, parse_with_program, program_parser

if TYPE_CHECKING:
    from ebbtide import Session


def main(arguments: list[str]) -> int:
    parser, actions = program_parser(
        "run",
        "Run an unmodified PyTorch program within a memory budget.",
        default_budget="auto, which fits the limits in force",
    )
    parser.set_defaults(budget="auto")
    for flag, form in (("--trace", "as JSON, for `plan` and `report`"), ("--report", "as a page")):
        summary = f"at the end, write the last step {form}"
        actions.append(parser.add_argument(flag, type=output_file, metavar="FILE", help=summary))
    options, program = parse_with_program(parser, actions, arguments)
    trace, report = vars(options).pop("trace"), vars(options).pop("report")
    if trace is not None and trace == report:
        parser.error("--trace and --report name the same file")
    outputs = {os.path.realpath(path) for path in (trace, report) if path is not None}
    if not program.is_module and os.path.realpath(program.name) in outputs:
        parser.error("that would write over the script. Name another file")

    # Fail before the program starts, and compile before it takes its memory.
    target = _adapter.find_target()
    options.spill_dir = check_spill_dir(options)
    _adapter.ensure_built(target)

    at_end = (
        functools.partial(_save, _of_rank(trace), _of_rank(report)) if trace or report else None
    )
    session = ProgramSession(at_end=at_end, **vars(options))
    pass_on_to_child_ranks({**vars(options), "trace": trace, "report": report}, session.share_ram)
    with session.armed():
        run_as_main(program)
    return 0


def _of_rank(path: Path | None) -> Path | None:
    """Ranks are given the same arguments, and would replace each other's files."""
    if path is None or rank() == 0:
        return path
    return path.with_name(f"{path.stem}.rank{rank()}{path.suffix}")


def _save(trace: Path | None, report: Path | None, session: "Session") -> None:
    from ebbtide._report import render_page
    from ebbtide._trace.file import write_trace

    session._ensure_record()
    try:
        saved = session._saved_trace()
    except RuntimeError as error:
        return print_error(error)
    for path in filter(None, (trace, report)):
        try:
            write_trace(path, saved) if path == trace else replace_file(path, render_page(saved))
            say(f"wrote {path}")
        except (OSError, ValueError) as error:
            print_error(error)
