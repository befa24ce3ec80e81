"""Time operators on tiny tensors, where dispatch is nearly all of the cost."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.protocol import Report, add_protocol_argument, serve

_LOOPS_A_STEP = 1000
_OPERATORS_A_LOOP = 3
_STEPS_A_ROUND = 15


def time_operators(rounds: int, *, in_session: bool) -> Iterator[Report]:
    with _session(in_session) as session:
        operand = torch.ones(4)
        yield {}
        for _ in range(rounds):
            seconds = statistics.median(_time_step(operand, session) for _ in range(_STEPS_A_ROUND))
            yield {"microseconds": seconds * 1e6 / (_LOOPS_A_STEP * _OPERATORS_A_LOOP)}


def _time_step(operand: torch.Tensor, session: Any) -> float:
    start = time.perf_counter()
    for _ in range(_LOOPS_A_STEP):
        # One operator that allocates, one that writes in place and one that aliases.
        torch.add(operand, operand).mul_(operand).view(2, 2)
    # Timed too, since work put off to the end of a step is still a cost of its operators.
    if session is not None:
        session.step()
    return time.perf_counter() - start


def _session(in_session: bool) -> contextlib.AbstractContextManager[Any]:
    if not in_session:
        return contextlib.nullcontext()
    import ebbtide  # Here, because the baseline must never load it.

    return ebbtide.Session(device="cpu")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hook_worker", description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--session", action="store_true", help="run inside a session")
    add_protocol_argument(parser)
    arguments = parser.parse_args()
    serve(time_operators(arguments.rounds, in_session=arguments.session), arguments.report_fd)


if __name__ == "__main__":
    main()
