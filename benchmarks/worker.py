"""Make one run in this process. The argument is a `Spec` as JSON.

The runner starts it, and prints the command with --verbose. It also runs alone, for a profiler:

    python -m benchmarks.worker '{"workload": "llama", "warmup": 2, "steps": 3, "budget": "1.5GiB"}'
"""

import contextlib
import importlib
import json
import sys
from collections.abc import Generator, Iterator
from dataclasses import asdict
from typing import Any

import torch

from benchmarks import machine, process, ranks
from benchmarks.accelerator import card
from benchmarks.process import Report
from benchmarks.results import Spec
from benchmarks.workloads import Workload, workloads

# "auto" would read the memory of the machine that runs the emulator.
_EMULATED_HOST_BUDGETS = {"h100": "96GiB", "pcie4": "48GiB"}


def reports(spec: Spec) -> Iterator[Report]:
    """Report after the imports, when set up, after each step, and with the rest of the `Run`."""
    workload = workloads(on_device=spec.on_device)[spec.workload]
    device = card.open_card() if spec.on_device else torch.device("cpu")
    # transformers takes seconds to import, which the tiny operators are spared.
    module = "training" if workload.model_class else "operators"
    loops = importlib.import_module(f"benchmarks.{module}")
    loops.import_dependencies(workload)
    yield {}

    name = card.label() if spec.on_device else machine.describe()
    try:
        outcome = yield from _measure(spec, workload, loops.Loop, device)
    except torch.OutOfMemoryError as error:
        needed_bytes = getattr(error, "needed_bytes", 0)
        outcome = {"error": str(error), "out_of_memory": True, "needed_bytes": needed_bytes}
    yield {"machine": name, **outcome}


def _measure(
    spec: Spec, workload: Workload, loop_class: Any, device: torch.device
) -> Generator[Report, None, Report]:
    if spec.on_device:
        card.take_workspaces(device)
    outcome: Report = {"base_bytes": 0 if spec.on_device else machine.process_memory("VmRSS")}

    # The model is built inside the session, as it is under `ebbtide run`.
    with ranks.joined(workload.ranks), _session(spec, device) as session:
        loop = loop_class(spec, workload, device, session)
        totals = [_counters(session)]
        outcome["model_bytes"] = torch.accelerator.memory_allocated() if spec.on_device else 0
        yield {}

        for _ in range(spec.warmup + spec.steps):
            ranks.most(0)  # No rank starts a step before the first one's turn.
            seconds = loop.step()
            totals.append(_counters(session))
            yield {"seconds": seconds}

        # Read before hashing, which is no part of training.
        outcome["peak_bytes"] = _peak_bytes(spec)
        if session is not None:
            outcome["totals"] = totals
            outcome["budget_bytes"] = session.stats().budget_bytes
            outcome["package"] = sys.modules["ebbtide"].__path__[0]
            if spec.trace is not None and ranks.own() == 0:
                session.save_trace(spec.trace)
    return {**outcome, "digests": loop.digests() if workload.compares_bits else {}}


def _session(spec: Spec, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if spec.budget is None:
        return contextlib.nullcontext()
    import ebbtide  # Here, because the other cases must never load it.

    defaults: dict[str, Any] = {}
    if spec.on_device:
        host_budget = _EMULATED_HOST_BUDGETS[card.profile()] if card.is_emulated() else "auto"
        defaults = {"host_budget": host_budget, "disk_budget": 0}
    return ebbtide.Session(spec.budget, device=device, **{**defaults, **spec.options})


def _counters(session: Any) -> dict[str, float]:
    fields = {} if session is None else asdict(session.stats())
    return {name: value for name, value in fields.items() if isinstance(value, int | float)}


def _peak_bytes(spec: Spec) -> int:
    if spec.on_device:
        return torch.accelerator.max_memory_reserved()
    return ranks.most(machine.process_memory("VmHWM"))


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    spec = Spec(**json.loads(sys.argv[1]))
    if ranks.own() == 0:
        process.serve(reports(spec))
        return
    process.die_with_parent()
    for _ in reports(spec):  # The other ranks keep step with the first, and report nothing.
        pass


if __name__ == "__main__":
    main()
