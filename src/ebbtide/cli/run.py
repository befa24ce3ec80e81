"""``ebbtide run``: run a program within a memory budget."""

import argparse
import atexit
import contextlib
import os
import sys

from ebbtide import _adapter
from ebbtide._base.stderr import say
from ebbtide._launch import flag_hints, outcome
from ebbtide._launch.bootstrap import Bootstrap
from ebbtide._launch.job import Job, stop_inheritance
from ebbtide._launch.ledger import Ledger
from ebbtide._launch.program import Program, run_as_main
from ebbtide.cli._arguments import (
    check_spill_dir,
    output_file,
    parse_with_program,
    program_parser,
    session_options,
)

_USAGE_ERROR = 2


def main(arguments: list[str]) -> int:
    parser, actions = _parser()
    given, program = parse_with_program(parser, actions, arguments)
    _check_outputs(parser, given, program)
    options = session_options(parser, given)

    # Fail before the program starts, and compile before it takes its memory.
    target = _adapter.find_target()
    if folder := check_spill_dir(options):
        options.values["spill_dir"] = str(folder)
    _adapter.ensure_built(target)

    if Bootstrap.current is not None:  # This process is a descendant of another `ebbtide run`.
        Ledger(Bootstrap.current.job.ledger).add("managed")
    flags = [flag for action in actions for flag in action.option_strings]
    job = Job(
        *options,
        root=os.getpid(),
        is_launcher=program.is_launcher(),
        ledger=Ledger.create(),
        trace=given.trace and str(given.trace),
        report=given.report and str(given.report),
        trace_step=given.trace_step,
        hint=flag_hints.misplaced(program, flags, failed=False),
    )
    stop_inheritance()
    if program.kind != "command":
        return _run_here(program, job, flags, children=given.children)
    if not given.children:
        parser.error(
            f"--no-children leaves nothing to manage, since {program.name} runs as a child"
        )
    return _run_command(program, job, flags)


def _parser() -> tuple[argparse.ArgumentParser, list[argparse.Action]]:
    parser, actions = program_parser(
        "run",
        "Run an unmodified PyTorch program within a memory budget.",
        default_budget="auto, which fits the limits in force",
    )
    for flag, form in (("--trace", "as JSON, for `plan` and `report`"), ("--report", "as a page")):
        summary = f"at the end, write the last step {form}"
        actions.append(parser.add_argument(flag, type=output_file, metavar="FILE", help=summary))
    return parser, [
        *actions,
        parser.add_argument(
            "--trace-step", type=int, metavar="N", help="write step N, counted from 1, not the last"
        ),
        parser.add_argument(
            "--no-children",
            dest="children",
            action="store_false",
            help="manage this process alone (default: each descendant that trains gets the budget)",
        ),
    ]


def _check_outputs(
    parser: argparse.ArgumentParser, given: argparse.Namespace, program: Program
) -> None:
    if given.trace is not None and given.trace == given.report:
        parser.error("--trace and --report name the same file")
    outputs = {os.path.realpath(path) for path in (given.trace, given.report) if path is not None}
    if program.kind == "script" and os.path.realpath(program.name) in outputs:
        parser.error("that would write over the script. Name another file")
    if given.trace_step is not None and (given.trace_step < 1 or not outputs):
        parser.error("--trace-step takes a step from 1 on, and needs --trace or --report")


def _run_command(program: Program, job: Job, flags: list[str]) -> int:
    from ebbtide._launch.command import end_like, run_command

    if job.hint:
        say(job.hint)
    try:
        status = run_command([program.name, *program.arguments], job.variables())
    except OSError as error:
        say(f"can't run {program.name!r}: {error.strerror}")
        return 1
    if status == _USAGE_ERROR and (hint := flag_hints.misplaced(program, flags, failed=True)):
        say(hint)
    if status == 0 and not outcome.managed_children(job):
        say(f"no memory was managed: no process used a large tensor. {outcome.CHILDREN_NEED}")
        return outcome.NOTHING_MANAGED
    return end_like(status)


def _run_here(program: Program, job: Job, flags: list[str], *, children: bool) -> int:
    """The program's exceptions pass through to the interpreter."""
    ending = _Ending()
    atexit.register(ending.finish)
    outcome.note_start(job)
    if children:
        os.environ.update(job.variables())
    bootstrap = Bootstrap(job, children=children)
    bootstrap.arm()
    try:
        run_as_main(program)
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        if code not in (0, None):
            ending.is_interrupted = isinstance(error, KeyboardInterrupt)
            if os.getpid() == job.root:
                ending.hint = flag_hints.misplaced(program, flags, failed=code == _USAGE_ERROR)
            if bootstrap.session is not None:
                bootstrap.session.note_failure(error)
            raise
    finally:
        # Python forgets a module whose import raised, but torch can't be imported twice, and its
        # exit handlers import it.
        if bootstrap.session is not None and bootstrap.session.abandoned_torch is not None:
            sys.modules.setdefault("torch", bootstrap.session.abandoned_torch)
    if os.getpid() != job.root or not (job.is_launcher or outcome.unmanaged_child(job)):
        return 0
    used = bootstrap.session is not None and bootstrap.session.has_used_tensors()
    return 0 if used or outcome.managed_children(job) else outcome.NOTHING_MANAGED


class _Ending:
    """What follows the summary of a program that has failed."""

    hint: str | None = None
    is_interrupted = False

    def finish(self) -> None:
        if self.hint:
            say(self.hint)
        if self.is_interrupted:
            # Python ends by SIGINT only if the last string that it ran raised this, and imports
            # have run others since.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
