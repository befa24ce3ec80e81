"""Measure the cases of a workload, each in a fresh process that takes turns with tuned stock."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.cases import Case, Entry, Forecast, Race, cases_of
from benchmarks.heat import pack, run_heat
from benchmarks.job import Command, JobError
from benchmarks.progress import Progress
from benchmarks.results import Failure, ForecastResult, RaceResult, Result, Row, Run
from benchmarks.run_cache import RunCache
from benchmarks.suite import STOCK
from benchmarks.workloads import Workload

# A heap that is never returned fragments. This only decides which jobs are put together.
_TUNED_PEAK_OVER_PLAIN = 1.4


@dataclass(frozen=True, kw_only=True)
class _Contender:
    case: Case
    command: Command
    budget_bytes: int | None
    expected_bytes: float  # A stopped job keeps its memory.


@dataclass(frozen=True, kw_only=True)
class Bench:
    workload: Workload
    steps: int
    memory_limit_bytes: int
    progress: Progress
    cache: RunCache
    reuse_stock: bool = False
    share_baseline: bool = True  # Whether entries that fit together take turns in one heat.
    _lone_runs: dict[Command, Run | JobError] = field(default_factory=dict, init=False)

    def measure(self, entries: Sequence[Entry]) -> Iterator[Result]:
        contenders: dict[str, _Contender] = {}
        ready = []
        for entry in entries:
            if not all(case.applies_to(self.workload) for case in cases_of(entry)):
                continue
            try:
                contenders |= {case.name: self._prepare(case) for case in cases_of(entry)}
                ready.append(entry)
            except JobError as error:
                yield self._failure(entry, error)
        if not ready:
            return

        groups = [[case.name for case in cases_of(entry)] for entry in ready]
        sizes = {name: contender.expected_bytes for name, contender in contenders.items()}
        room = self._limit - self._expected_baseline_bytes()
        for heat in pack(groups, sizes, room if self.share_baseline else 0):
            names = dict.fromkeys(name for index in heat for name in groups[index])
            yield from self._compare([ready[i] for i in heat], [contenders[n] for n in names])

    @property
    def _limit(self) -> int:
        """For each rank."""
        return self.memory_limit_bytes // self.workload.ranks

    def _prepare(self, case: Case) -> _Contender:
        stock = self._plain_run(STOCK).memory
        budget = None
        if case.peak_of is not None:
            budget = self._plain_run(case.peak_of).peak_bytes
        elif case.share is not None:
            budget = stock.budget_for(case.share)
        expected: float = min(stock.peak_bytes, budget or stock.peak_bytes)
        if case.is_peer:
            # Before the timed run, so that its first step is the one that pays for compilation.
            expected = self._plain_run(case).peak_bytes * _TUNED_PEAK_OVER_PLAIN
        command = self._command(case, budget=budget, tuned_malloc=case.is_peer)
        return _Contender(case=case, command=command, budget_bytes=budget, expected_bytes=expected)

    def _compare(
        self, entries: Sequence[Entry], contenders: Sequence[_Contender]
    ) -> Iterator[Result]:
        baseline = self._command(STOCK, tuned_malloc=True)
        commands = {contender.case.name: contender.command for contender in contenders}
        pacers = {
            commands[rival.name]: commands[race.subject.name]
            for race in entries
            if isinstance(race, Race)
            for rival in race.rivals
            if rival.may_be_left_out
        }
        expected = sum(contender.expected_bytes for contender in contenders)
        with_baseline = self._fits_beside(baseline, expected)
        together = expected <= self._limit and len(commands) > 1

        if with_baseline:
            outcomes = self._run([baseline, *commands.values()], pacers)
        else:
            outcomes = self._run([*commands.values()], pacers) if together else {}
            for command in baseline, *commands.values():
                outcomes[command] = outcomes.get(command) or self._run_alone(command)

        runs = {name: outcomes[command] for name, command in commands.items()}
        for contender in contenders:
            try:
                run = _finished(runs[contender.case.name])
                yield self._row(contender, run, _finished(outcomes[baseline]), with_baseline)
            except JobError as error:
                yield self._failure(contender.case, error)
        for entry in entries:
            try:
                if isinstance(entry, Race):
                    yield self._race(entry, runs, with_baseline or together)
                elif isinstance(entry, Forecast):
                    yield self._forecast(entry, runs, with_baseline or together)
            except JobError as error:
                yield self._failure(entry, error)

    def _row(self, contender: _Contender, run: Run, baseline: Run, took_turns: bool) -> Row:
        case, stock = contender.case, self._plain_run(STOCK).memory
        untuned = self._plain_run(case) if case.is_peer else run
        return Row(
            workload=self.workload.name,
            case=case.name,
            stock=stock,
            budget_bytes=contender.budget_bytes,
            peak_bytes=untuned.peak_bytes,
            share=stock.share_of(untuned.peak_bytes),
            first_step_seconds=untuned.step_seconds[0],
            ratio=run.ratio_to(baseline),
            took_turns=took_turns,
            differences=run.differences_from(baseline),
            run=run,
            baseline=baseline,
            session_options=dict(case.session_options),
        )

    def _race(self, race: Race, runs: Mapping[str, Run | JobError], took_turns: bool) -> RaceResult:
        subject = _finished(runs[race.subject.name])
        rivals = {rival.name: _finished(runs[rival.name]) for rival in race.rivals}
        return RaceResult(
            workload=self.workload.name,
            case=race.name,
            ratios={name: subject.ratio_to(run) for name, run in rivals.items()},
            left_out=[name for name, run in rivals.items() if run.left_out],
            took_turns=took_turns,
        )

    def _forecast(
        self, forecast: Forecast, runs: Mapping[str, Run | JobError], took_turns: bool
    ) -> ForecastResult:
        subject, roomy = (_finished(runs[case.name]) for case in forecast.cases)
        if (prediction := subject.prediction) is None:
            raise JobError(f"{forecast.subject.name}: its last step followed no plan")
        return ForecastResult(
            workload=self.workload.name,
            case=forecast.name,
            predicted_peak_bytes=int(prediction["peak_bytes"]),
            peak_bytes=subject.peak_bytes,
            predicted_ratio=prediction["seconds"] / prediction["roomy_seconds"],
            ratio=subject.ratio_to(roomy),
            took_turns=took_turns,
        )

    def _failure(self, entry: Entry, error: JobError) -> Failure:
        return Failure(workload=self.workload.name, case=entry.name, error=str(error))

    def _expected_baseline_bytes(self) -> float:
        return self._plain_run(STOCK).peak_bytes * _TUNED_PEAK_OVER_PLAIN

    def _fits_beside(self, baseline: Command, expected_bytes: float) -> bool:
        """When in doubt, find the baseline's peak by itself."""
        room = self._limit - expected_bytes
        if self._expected_baseline_bytes() <= room:
            return True
        alone = self._run_alone(baseline)
        return isinstance(alone, Run) and alone.peak_bytes <= room

    def _plain_run(self, case: Case) -> Run:
        command = self._command(case)
        if self.reuse_stock and command not in self._lone_runs:
            cached = self.cache.load(self.workload, case)
            if cached is not None:
                return cached
        run = _finished(self._run_alone(command))
        self.cache.save(self.workload, case, run)
        return run

    def _run_alone(self, command: Command) -> Run | JobError:
        if command not in self._lone_runs:
            self._lone_runs.update(self._run([command], {}))
        return self._lone_runs[command]

    def _run(
        self, commands: Sequence[Command], pacers: Mapping[Command, Command]
    ) -> dict[Command, Run | JobError]:
        self.progress.begin(self.workload.name, [command.label for command in commands])
        return run_heat(commands, steps=self.steps, progress=self.progress, pacers=pacers)

    def _command(
        self, case: Case, *, budget: int | None = None, tuned_malloc: bool = False
    ) -> Command:
        arguments = ["-m", "benchmarks.worker", self.workload.name, f"--steps={self.steps}"]
        if budget is not None:
            options = json.dumps(dict(case.session_options))
            arguments += [f"--budget={budget}", f"--session-options={options}"]
        if case.wrapper is not None:
            arguments.append(f"--wrapper={case.wrapper}")
        if case.checkpointing:
            arguments.append("--checkpointing")
        if case.activation_memory_budget is not None:
            arguments.append(f"--activation-memory-budget={case.activation_memory_budget}")
        label = f"tuned {case.name}" if tuned_malloc else case.name
        return Command(label=label, arguments=tuple(arguments), tuned_malloc=tuned_malloc)


def _finished(outcome: Run | JobError) -> Run:
    if isinstance(outcome, JobError):
        raise outcome
    return outcome
