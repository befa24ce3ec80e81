"""A Llama-shaped model on an accelerator: ebbtide beside stock, checkpointing and save_on_cpu.

Exits with 1 if ebbtide exceeds a budget or changes a result. A missed target is only reported.
"""

import argparse
import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import ebbtide
from benchmarks.digest import digest_state
from benchmarks.job import ROOT
from benchmarks.text import table

sys.path.insert(0, str(ROOT / "tests"))
import simulator
from simulator.workloads import Llama

GiB = 1 << 30
WARMUP_STEPS = 8
LENGTH = 2048
SHAPES = {
    "1b": {"layers": 22, "width": 2048, "heads": 32, "hidden": 5632, "words": 32000},
    "3b": {"layers": 28, "width": 3072, "heads": 24, "hidden": 8192, "words": 32000},
    "7b": {"layers": 32, "width": 4096, "heads": 32, "hidden": 11008, "words": 32000},
}
# The largest powers of two at which a stock run fits in 80 GB.
BATCHES = {"1b": 8, "3b": 4, "7b": 2}
# The case of hidden swaps lacks what the link carries in this share of a forward pass. A session's
# headroom comes on top.
HIDDEN_SHARE = 0.4
MAX_HIDDEN_RATIO = 1.02
MIN_SPEEDUP = 1.15


@dataclass(frozen=True, kw_only=True)
class Run:
    seconds: float
    peak: int
    allocated: int
    rescues: int  # In the timed steps.
    digest: dict[str, str] | None
    stats: ebbtide.Stats | None


@dataclass(frozen=True, kw_only=True)
class Bench:
    shape: dict[str, int]
    batch: int
    length: int = LENGTH
    probe_bytes: int = 256 << 20
    steps: int
    clock: Callable[[], float]
    simulated: bool

    @property
    def device(self) -> torch.device:
        return torch.device(torch.accelerator.current_accelerator() or "cpu")

    def run(
        self,
        *,
        checkpointed: bool = False,
        on_cpu: bool = False,
        trace: Path | None = None,
        **options: Any,
    ) -> Run:
        """With `options`, in a session that has them."""
        # The libraries' workspaces must not be cut from a large segment, which they would keep.
        weight = torch.ones(64, 64, dtype=torch.bfloat16, device=self.device, requires_grad=True)
        (weight @ weight).sum().backward()
        gc.collect()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:
            session = None
            if options:
                session = stack.enter_context(contextlib.closing(ebbtide.Session(**options)))
                stack.enter_context(session)
            with self.device:
                model = Llama(**self.shape).bfloat16()
            model.checkpointed = checkpointed
            seconds, rescues = self._train(model, on_cpu)
            if session is not None and trace is not None:
                session.save_trace(trace)
            return Run(
                seconds=seconds,
                rescues=rescues,
                peak=torch.accelerator.max_memory_reserved(),
                allocated=torch.accelerator.max_memory_allocated(),
                stats=session and session.stats(),
                digest=None if self.simulated else digest_state(model),
            )

    def _train(self, model: Llama, on_cpu: bool) -> tuple[float, int]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        tokens = torch.randint(self.shape["words"], (self.batch, self.length)).to(self.device)
        offload = torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=self.device.type)

        def step() -> None:
            optimizer.zero_grad()
            with offload if on_cpu else contextlib.nullcontext():
                loss = model(tokens)
            loss.backward()
            optimizer.step()

        for _ in range(WARMUP_STEPS):
            step()
        start, rescues = self._now(), _rescues()
        for _ in range(self.steps):
            step()
        return (self._now() - start) / self.steps, _rescues() - rescues

    def link_speed(self) -> float:
        host = torch.empty(self.probe_bytes, dtype=torch.uint8, pin_memory=True)
        there = host.to(self.device)
        start = self._now()
        host.copy_(there, non_blocking=True)
        return host.nbytes / (self._now() - start)

    def _now(self) -> float:
        # Copies on other streams run on into the next step, as the last step's did into the first.
        torch.accelerator.current_stream().synchronize()
        return self.clock()


def _rescues() -> int:
    session = ebbtide.Session.get_active()
    return 0 if session is None else session.stats().rescues


def measure(bench: Bench, trace: Path | None) -> tuple[str, bool]:
    """Return the report, and whether every run kept its promises."""
    stock = bench.run()
    checkpointing = bench.run(checkpointed=True)
    # A forward pass is a third of a step.
    hideable = int(HIDDEN_SHARE * bench.link_speed() * stock.seconds / 3)
    # The host of a simulated device holds no bytes, so it need not have them.
    host = {"host_budget": 256 * GiB if bench.simulated else "auto"}
    runs = {
        "stock": stock,
        "gradient checkpointing": checkpointing,
        "ebbtide, roomy": bench.run(budget=stock.peak * 9 // 8, **host),
        "ebbtide, swaps only": bench.run(
            budget=stock.allocated - hideable, recompute=False, **host
        ),
        "ebbtide, half of stock's peak": bench.run(budget=stock.peak // 2, **host),
        "ebbtide, checkpointing's peak": bench.run(budget=checkpointing.peak, trace=trace, **host),
        # Last, because torch keeps what this pins.
        "save_on_cpu": bench.run(on_cpu=True),
    }
    repeatable = bench.simulated or checkpointing.digest == stock.digest
    rows, kept = [], True
    for name, run in runs.items():
        same = run.digest == stock.digest
        row = [name, f"{run.peak / GiB:.2f}", f"{run.seconds * 1e3:.1f}"]
        row += [
            f"{run.seconds / stock.seconds:.3f}",
            "" if bench.simulated else "yes" if same else "NO",
        ]
        if run.stats is not None:
            last = run.stats.last_step
            row += [f"{size / GiB:.2f}" for size in (last.swapped_out_bytes, last.recomputed_bytes)]
            row.append(str(run.rescues))
            kept &= run.peak <= run.stats.budget_bytes and same
        rows.append(row)
    header = ["case", "peak, GiB", "step, ms", "over stock", "identical"]
    lines = [table([*header, "swapped, GiB", "recomputed, GiB", "rescues"], rows), ""]
    hidden = runs["ebbtide, swaps only"].seconds / stock.seconds
    speedup = checkpointing.seconds / runs["ebbtide, checkpointing's peak"].seconds
    for figure, met, target in [
        (f"hidden swaps: {hidden:.3f}x stock's time", hidden <= MAX_HIDDEN_RATIO, MAX_HIDDEN_RATIO),
        (f"{speedup:.3f}x checkpointing's speed at its peak", speedup >= MIN_SPEEDUP, MIN_SPEEDUP),
    ]:
        lines.append(f"{figure}; the target of {target} is {'met' if met else 'MISSED'}")
    if not repeatable:
        lines.append("Checkpointing differs from stock too: these kernels may not be repeatable.")
    return "\n".join(lines), kept


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="on the simulator, as an H100")
    parser.add_argument("--model", choices=SHAPES, action="append", help="default: all that fit")
    parser.add_argument("--batch", type=int, help="default: one that a stock run fits")
    parser.add_argument("--steps", type=int, default=20, help="how many to time")
    parser.add_argument("--trace", type=Path, help="save the trace of the tightest run here")
    arguments = parser.parse_args(argv)

    if arguments.simulated:
        sim = simulator.install()
        sim.configure(capacity=80 * 10**9, schedule="timed", hollow=True, speeds=simulator.h100())
        clock, where = sim.now, "SIMULATED H100"
    elif torch.accelerator.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        clock, where = time.perf_counter, torch.get_device_module().get_device_name()
    else:
        parser.error("torch finds no accelerator here. Use --simulated, or another machine")

    total = torch.accelerator.get_memory_info()[1]
    large = total >= 79 * 10**9
    kept = True
    for name in arguments.model or (SHAPES if large else ["1b"]):
        fitting = BATCHES[name] if large else max((total - 12 * GiB) // (7 * GiB), 1)
        batch = arguments.batch or fitting
        bench = Bench(
            shape=SHAPES[name],
            batch=batch,
            steps=arguments.steps,
            clock=clock,
            simulated=arguments.simulated,
        )
        report, passed = measure(bench, arguments.trace)
        print(f"{where}, torch {torch.__version__}: Llama {name}, batch {batch} x {LENGTH}\n")
        print(report, end="\n\n", flush=True)
        kept &= passed
    return 0 if kept else 1


if __name__ == "__main__":
    sys.exit(main())
