"""Train one workload in this process, and report each step as a line of JSON.

The harness starts it. It also runs alone, for a profiler:

    python -m benchmarks.worker llama --steps 5 --budget 1.5GiB
"""

import argparse
import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from benchmarks import ranks
from benchmarks.digest import digest_state
from benchmarks.machine import process_memory
from benchmarks.protocol import Report, add_protocol_argument, follow, serve
from benchmarks.training import Training, import_model_class
from benchmarks.workloads import WORKLOADS

_COUNTERS = (
    "swapped_out_bytes",
    "swapped_in_bytes",
    "written_bytes",
    "dropped_bytes",
    "recomputed_bytes",
    "replay_seconds",
    "stall_seconds",
    "demand_loads",
    "rescues",
    "plans_built",
    "over_budget_bytes",
)


def train(arguments: argparse.Namespace) -> Iterator[Report]:
    """Report once when set up, once a step, and once with the outcome."""
    workload = WORKLOADS[arguments.workload]
    import_model_class(workload)
    base_bytes = process_memory("VmRSS")

    # The model is built inside the session, as it is under `ebbtide run`.
    with ranks.joined(workload.ranks), _session(arguments) as session:
        training = Training(
            workload,
            wrapper=arguments.wrapper,
            checkpointing=arguments.checkpointing,
            activation_memory_budget=arguments.activation_memory_budget,
        )
        yield {"base_bytes": base_bytes}

        for _ in range(arguments.steps):
            ranks.most(0)  # No rank starts a step before the first one's turn.
            start = time.perf_counter()
            loss = training.step()
            yield {
                "seconds": time.perf_counter() - start,
                "loss": loss,
                "base_bytes": base_bytes,
                "peak_bytes": ranks.most(process_memory("VmHWM")),
                "stats": None if session is None else _counters(session.stats().last_step),
            }

        # Read before hashing, which is no part of training.
        outcome = {
            "base_bytes": base_bytes,
            "peak_bytes": ranks.most(process_memory("VmHWM")),
            "stats": None if session is None else _counters(session.stats()),
            "prediction": None if session is None else _prediction(session.stats()),
        }
        if arguments.trace and session is not None:
            session.save_trace(arguments.trace)
    yield {**outcome, "digests": digest_state(training.model) if arguments.digests else {}}


def _session(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[Any]:
    if arguments.budget is None:
        return contextlib.nullcontext()
    import ebbtide  # Here, because the other cases must never load it.

    budget = int(arguments.budget) if arguments.budget.isdigit() else arguments.budget
    return ebbtide.Session(budget, device="cpu", **arguments.session_options)


def _counters(stats: object) -> dict[str, float]:
    return {name: getattr(stats, name) for name in _COUNTERS}


def _prediction(stats: Any) -> dict[str, float] | None:
    return None if stats.prediction is None else asdict(stats.prediction)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.worker",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--budget", metavar="SIZE", help="train in a session with this budget")
    parser.add_argument("--session-options", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--digests", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--wrapper", choices=["checkpoint_wrapper", "swap_wrapper"])
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--activation-memory-budget", type=float, metavar="FRACTION")
    parser.add_argument("--trace", metavar="FILE", help="save the last step")
    add_protocol_argument(parser)
    arguments = parser.parse_args()
    if ranks.own() == 0:
        serve(train(arguments), arguments.report_fd)
    else:
        follow(train(arguments))


if __name__ == "__main__":
    main()
