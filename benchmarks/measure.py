"""Measure the cases of a workload, each in a fresh process that takes turns with tuned stock."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.cases import STOCK, Case
from benchmarks.job import Command, JobError, Turn, started, take_turns
from benchmarks.progress import Progress
from benchmarks.protocol import Report
from benchmarks.results import Failure, Row, Run, StockMemory
from benchmarks.stock_cache import StockCache
from benchmarks.workloads import Workload

# A heap that is never returned fragments. This only decides whether a pair is tried apart first.
_TUNED_PEAK_OVER_PLAIN = 1.4


@dataclass(frozen=True, kw_only=True)
class Bench:
    workload: Workload
    steps: int
    memory_limit_bytes: int
    progress: Progress
    cache: StockCache
    reuse_stock: bool = False
    _lone_runs: dict[Command, Run] = field(default_factory=dict, init=False)

    def measure(self, cases: Sequence[Case]) -> Iterator[Row | Failure]:
        for case in cases:
            if not case.applies_to(self.workload):
                continue
            try:
                yield self._compare(case, self._stock_memory())
            except JobError as error:
                yield Failure(workload=self.workload.name, case=case.name, error=str(error))

    def _stock_memory(self) -> StockMemory:
        memory = self.cache.load(self.workload) if self.reuse_stock else None
        if memory is None:
            memory = self._run_alone(self._command(STOCK)).memory
            self.cache.save(self.workload, memory)
        return memory

    def _compare(self, case: Case, stock: StockMemory) -> Row:
        budget = None if case.share is None else stock.budget_for(case.share)
        # Before the timed run, so that its first step is the one that pays for any compilation.
        untuned = self._run_alone(self._command(case)) if case.is_peer else None

        pair = (
            self._command(STOCK, tuned_malloc=True),
            self._command(case, budget=budget, tuned_malloc=case.is_peer),
        )
        if untuned is None:
            expected = min(stock.peak_bytes, budget or stock.peak_bytes)
        else:
            expected = int(untuned.peak_bytes * _TUNED_PEAK_OVER_PLAIN)
        took_turns = self._fit_together(pair, stock.peak_bytes * _TUNED_PEAK_OVER_PLAIN + expected)
        baseline, run = self._run(*pair) if took_turns else map(self._run_alone, pair)

        untuned = untuned or run
        return Row(
            workload=self.workload.name,
            case=case.name,
            stock=stock,
            budget_bytes=budget,
            peak_bytes=untuned.peak_bytes,
            share=stock.share_of(untuned.peak_bytes),
            first_step_seconds=untuned.step_seconds[0],
            ratio=run.ratio_to(baseline),
            took_turns=took_turns,
            differences=run.differences_from(baseline),
            run=run,
            baseline=baseline,
        )

    def _fit_together(self, commands: Sequence[Command], expected_bytes: float) -> bool:
        """A stopped job keeps its memory. When in doubt, find each one's peak by itself."""
        if expected_bytes <= self.memory_limit_bytes:
            return True
        peaks = [self._run_alone(command).peak_bytes for command in commands]
        return sum(peaks) <= self.memory_limit_bytes

    def _run_alone(self, command: Command) -> Run:
        if command not in self._lone_runs:
            [self._lone_runs[command]] = self._run(command)
        return self._lone_runs[command]

    def _run(self, *commands: Command) -> list[Run]:
        labels = [command.label for command in commands]
        self.progress.begin(self.workload.name, labels)
        rounds = []
        with started(*commands) as jobs:
            for turns in take_turns(jobs, self.steps):
                rounds.append(turns)
                self.progress.step(len(rounds), labels, turns)
            outcomes = [job.take_turn().report for job in jobs]
        return [
            _collect([turns[index] for turns in rounds], outcome)
            for index, outcome in enumerate(outcomes)
        ]

    def _command(
        self, case: Case, *, budget: int | None = None, tuned_malloc: bool = False
    ) -> Command:
        arguments = ["-m", "benchmarks.worker", self.workload.name, f"--steps={self.steps}"]
        if budget is not None:
            options = json.dumps(dict(case.session_options))
            arguments += [f"--budget={budget}", f"--session-options={options}"]
        if case.checkpointing:
            arguments.append("--checkpointing")
        if case.activation_memory_budget is not None:
            arguments.append(f"--activation-memory-budget={case.activation_memory_budget}")
        label = f"tuned {case.name}" if tuned_malloc else case.name
        return Command(label=label, arguments=tuple(arguments), tuned_malloc=tuned_malloc)


def _collect(steps: Sequence[Turn], outcome: Report) -> Run:
    return Run(
        base_bytes=outcome["base_bytes"],
        peak_bytes=outcome["peak_bytes"],
        step_seconds=[step.seconds for step in steps],
        losses=[step.report["loss"] for step in steps],
        digests=outcome["digests"],
        total_stats=outcome["stats"],
        last_step_stats=steps[-1].report["stats"],
    )
