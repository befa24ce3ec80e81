"""Train one job in each way, on this process's accelerator. `benchmarks.accelerator` starts it."""

import argparse
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import ebbtide
from benchmarks.accelerator import card, results, speeds
from benchmarks.accelerator.jobs import EXTRA_WAYS, JOBS, Way
from benchmarks.accelerator.results import Run
from benchmarks.accelerator.training import train

# The case of hidden swaps lacks what the link carries in this share of a step, which is 40% of a
# forward pass. A session's headroom comes on top.
_HIDDEN_SHARE = 0.4 / 3
# "auto" would read the memory of the machine that runs the emulator.
_EMULATED_HOST_BUDGETS = {"h100": "96GiB", "pcie4": "48GiB"}


@dataclass(frozen=True, kw_only=True)
class Bench:
    device: torch.device
    job: str
    batch: int
    warmup_steps: int
    timed_steps: int
    traces: Path | None

    def run_ways(self, ways: list[Way]) -> Iterator[Run]:
        fitted: dict[Way, Run] = {}
        for way in ways:
            if not way.startswith("ebbtide"):
                run = self._run(way, None)
            elif budget := self._budget(way, fitted):
                run = self._run(way, budget)
            else:
                continue
            if run.no_room is None:
                fitted[way] = run
            yield run

    def _budget(self, way: Way, fitted: Mapping[Way, Run]) -> int | None:
        """None if the run that sets it did not fit on the card."""
        rivals = {Way.AT_CHECKPOINTING: Way.CHECKPOINTING, Way.AT_CHUNKED: Way.CHUNKED}
        rival = fitted.get(rivals.get(way, Way.STOCK))
        if rival is None:
            return None
        if way is Way.HALF:
            return rival.peak // 2
        if way is Way.ROOMY:
            card.release_memory()
            return min(rival.peak * 9 // 8, torch.accelerator.get_memory_info()[0])
        if way is Way.HIDDEN_SWAPS:
            hideable = int(_HIDDEN_SHARE * rival.seconds * speeds.link_speed())
            # A step that is bound by the host may be long enough to swap everything.
            return rival.allocated - min(hideable, rival.allocated // 2)
        return rival.peak

    def _run(self, way: Way, budget: int | None) -> Run:
        self._take_workspaces()
        card.release_memory()
        name = f"{self.job}, {self.batch} x {JOBS[self.job].length}"
        run = Run(card=card.label(), job=name, way=way, budget=budget)
        try:
            if budget is None:
                return self._train(run, None)
            with contextlib.closing(self._session(way, budget)) as session, session:
                run = self._train(run, session)
                if self.traces is not None and way is Way.AT_CHECKPOINTING:
                    session.save_trace(self.traces / f"trace-{self.job}-{card.profile()}.json")
                return run
        except torch.OutOfMemoryError as error:
            return replace(run, no_room=str(error), needed=getattr(error, "needed_bytes", 0))

    def _take_workspaces(self) -> None:
        """Else the libraries would cut theirs from a large segment, which they would keep."""
        weight = torch.ones(64, 64, dtype=torch.bfloat16, device=self.device, requires_grad=True)
        (weight @ weight).sum().backward()

    def _session(self, way: Way, budget: int) -> ebbtide.Session:
        host = _EMULATED_HOST_BUDGETS[card.profile()] if card.is_emulated() else "auto"
        recompute = way is not Way.HIDDEN_SWAPS
        return ebbtide.Session(
            budget, device=self.device, host_budget=host, disk_budget=0, recompute=recompute
        )

    def _train(self, run: Run, session: ebbtide.Session | None) -> Run:
        count = self.warmup_steps + self.timed_steps
        losses, stamps, stats = [], [], []
        for loss in train(JOBS[self.job], Way(run.way), self.device, self.batch, count):
            # Copies on other streams run on into the next step, as the last step's did into this.
            stamps.append(card.timestamp())
            losses.append(loss)
            if session is not None and len(losses) - 1 in (self.warmup_steps, count):
                stats.append(session.stats())
        seconds = [card.seconds_between(*pair) for pair in itertools.pairwise(stamps)]

        def a_step(counter: str) -> float:
            totals = [getattr(each, counter) for each in stats] or [0]
            return (totals[-1] - totals[0]) / self.timed_steps

        return replace(
            run,
            peak=torch.accelerator.max_memory_reserved(),
            allocated=torch.accelerator.max_memory_allocated(),
            warmup_seconds=seconds[: self.warmup_steps],
            timed_seconds=seconds[self.warmup_steps :],
            losses=losses[1:],
            swapped=a_step("swapped_out_bytes"),
            recomputed=a_step("recomputed_bytes"),
            rescues=a_step("rescues"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("results", type=Path)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--half-batch", action="store_true")
    parser.add_argument("--warmup", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--all-ways", action="store_true")
    parser.add_argument("--traces", type=Path)
    arguments = parser.parse_args()
    device = card.open_card()
    batch = JOBS[arguments.job].batches[card.profile()]
    bench = Bench(
        device=device,
        job=arguments.job,
        batch=arguments.batch or (max(batch // 2, 1) if arguments.half_batch else batch),
        warmup_steps=arguments.warmup,
        timed_steps=arguments.steps,
        traces=arguments.traces,
    )
    for run in bench.run_ways([way for way in Way if arguments.all_ways or way not in EXTRA_WAYS]):
        results.append(arguments.results, run)


if __name__ == "__main__":
    main()
