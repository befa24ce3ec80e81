"""``ebbtide verify``: compare a program's first steps with and without a budget."""

import os

from ebbtide import _adapter
from ebbtide._base.stderr import say
from ebbtide._verify.trial import Request
from ebbtide._verify.verdict import verify
from ebbtide.cli._arguments import (
    check_spill_dir,
    parse_with_program,
    program_parser,
    session_options,
)

_MOST_STEPS = 1000


def main(arguments: list[str]) -> int:
    parser, actions = program_parser(
        "verify",
        "Run a program's first steps with and without a budget, and compare its losses, gradients, "
        "weights, buffers, optimizer state and random state bit for bit. The exit code is 0 if "
        "they are identical, 1 if they differ, and 3 if there is no telling.",
        default_budget="halfway between torch alone and the stock run's peak, or more if need be",
    )
    actions += [
        parser.add_argument(
            "--steps", type=int, default=4, metavar="N", help="steps to compare (default: 4)"
        ),
        parser.add_argument(
            "--steps-by",
            choices=["optimizer", "backward"],
            default="optimizer",
            help="what ends a step (default: any optimizer's step)",
        ),
        parser.add_argument(
            "--seed",
            type=int,
            default=0,
            metavar="N",
            help="seeds torch, NumPy and Python before the program may (default: 0)",
        ),
        parser.add_argument(
            "--deterministic",
            action="store_true",
            help="turn on torch's deterministic algorithms, which accelerators often need",
        ),
    ]
    options, program = parse_with_program(parser, actions, arguments)
    session = session_options(parser, options)
    if not 1 <= options.steps <= _MOST_STEPS:
        parser.error(f"--steps must be from 1 to {_MOST_STEPS}")
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}")
    if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "1"):
        parser.error(
            "it runs the whole job several times, and cannot be one rank of it. Put it before the "
            "launcher, as in `ebbtide verify torchrun ...`"
        )

    if folder := check_spill_dir(session):
        session.values["spill_dir"] = str(folder)
    _adapter.ensure_built(_adapter.find_target())
    own = {name: vars(options).pop(name) for name in ("steps", "steps_by", "seed", "deterministic")}
    verdict = verify(Request(program=program, options=session.values, **own), say)
    print(verdict.text)
    return verdict.status
