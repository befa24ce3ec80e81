"""Turn the cases of a workload into runs, and the runs into rows with their verdicts."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES, Case, Share
from benchmarks.process import Command, Transcript, run_workers
from benchmarks.results import Row, Run, Spec
from benchmarks.text import duration, mebibytes
from benchmarks.workloads import workloads

OTHER = "the other version"
_ON_LARGE_CARD = "stock on a larger card"
LARGE_CARD = 2 << 40
_MOVED = ("swapped_out_bytes", "swapped_in_bytes", "dropped_bytes")
# A heap that is never returned fragments. This only decides which runs fit in memory together.
_TUNED_PEAK_OVER_PLAIN = 1.4


@dataclass(kw_only=True)
class Bench:
    """Measures one workload. What its runs have in common is in `template`."""

    template: Spec
    options: Mapping[str, Any] = field(default_factory=dict)  # For every session.
    against: str | None = None  # An interpreter whose ebbtide takes the place of every rival.
    traces: Path | None = None
    memory_limit_bytes: int = 16 << 30
    verbose: bool = False

    def __post_init__(self) -> None:
        self._workload = workloads(on_device=self.template.on_device)[self.template.workload]
        self._lone_runs: dict[str, Run] = {}

    def measure(self, cases: Sequence[Case]) -> Iterator[Row]:
        """A case is left out if the run that sets its budget does not fit on the card."""
        # These give the budgets, the rivals' peaks and the bits to compare with.
        sizing = [CASES["stock"]] if self._workload.compares_bits else []
        sizing += [CASES[case.budget.of] for case in cases if isinstance(case.budget, Share)]
        sizing += [case for case in cases if case.tuned_malloc]
        sized = self.alone({case.name: self._plain(case) for case in sizing})
        for name, run in sized.items():
            if any(run.failures(None)):
                yield Row(case=name, run=run, peak_bytes=0, failures=[f"{name}: {run.error}"])
                if name == "stock":
                    return
                cases = [case for case in cases if case.name != name]

        groups = [(case, self._group(case)) for case in cases if self._has_budget(case)]
        apart = [group for _, group in groups if not self._can_take_turns(group)]
        self.alone({name: spec for group in apart for name, spec in group.items()})
        for case, group in groups:
            runs = self.alone(group) if group in apart else self.run(group, in_turns=True)
            yield self._row(case, runs, took_turns=group not in apart)

    def alone(self, specs: Mapping[str, Spec]) -> dict[str, Run]:
        """Run them one after the other, except those that have run alone before."""
        names = {spec.to_json(): name for name, spec in reversed(specs.items())}
        new = {name: specs[name] for key, name in names.items() if key not in self._lone_runs}
        runs = self.run({name: new[name] for name in specs if name in new}, in_turns=False)
        self._lone_runs |= {run.spec.to_json(): run for run in runs.values()}
        return {name: self._lone_runs[spec.to_json()] for name, spec in specs.items()}

    def run(self, specs: Mapping[str, Spec], *, in_turns: bool) -> dict[str, Run]:
        if not specs:
            return {}
        manner = "in turns" if in_turns else "alone"
        _progress(f"{self._workload.name}, {manner}: {', '.join(specs)}")
        commands = [_command(spec) for spec in specs.values()]
        transcripts = run_workers(commands, in_turns=in_turns)
        runs = dict(zip(specs, map(_collect, specs.values(), transcripts), strict=True))
        for (name, run), command in zip(runs.items(), commands, strict=True):
            steps = ", ".join(map(duration, run.seconds))
            outcome = run.error or f"peak {mebibytes(run.peak_bytes)}; steps {steps}"
            if self.verbose or run.error:
                _progress(f"  {name}: {outcome}")
            if self.verbose:
                _progress(f"    {shlex.join(command.arguments)}")
        return runs

    def _plain(self, case: Case) -> Spec:
        """Its run under plain malloc."""
        budget: Share | int | str | None = case.budget
        if isinstance(budget, Share):
            budget = self._plain_run(budget.of).budget_for(budget.fraction)
        options = {} if budget is None else {**case.options, **self.options}
        return replace(self.template, technique=case.technique, budget=budget, options=options)

    def _plain_run(self, name: str) -> Run:
        return self.alone({name: self._plain(CASES[name])})[name]

    def _timed(self, case: Case) -> Spec:
        tuned_malloc = case.tuned_malloc and not self._workload.on_device
        return replace(self._plain(case), tuned_malloc=tuned_malloc)

    def _has_budget(self, case: Case) -> bool:
        return not isinstance(case.budget, Share) or not self._plain_run(case.budget.of).error

    def _group(self, case: Case) -> dict[str, Spec]:
        """The runs that the case is timed against, and then its own."""
        own = self._timed(case)
        if self.against is not None:
            others = {OTHER: replace(own, python=self.against)}
        else:
            others = {name: self._timed(CASES[name]) for name in case.versus}
        others = {name: spec for name, spec in others.items() if spec != own}
        if self.traces is not None and own.budget is not None:
            name = "-".join(filter(None, ["trace", own.workload, own.profile, case.name]))
            own = replace(own, trace=str(self.traces.resolve() / f"{name}.json"))
        return {**others, case.name: own}

    def _can_take_turns(self, group: Mapping[str, Spec]) -> bool:
        """A stopped run keeps its memory, so on a real card there is room for only one."""
        if len(group) == 1:
            return False
        if self._workload.on_device:
            # The emulator's clock drifts too little to make it worth running the rivals again.
            return self.template.profile is not None and self.against is not None
        if not self._workload.compares_bits:  # No stock run says how large it is.
            return all(spec.budget in (None, "auto") for spec in group.values())
        needed = sum(map(self._expected_bytes, group.values())) * self._workload.ranks
        return needed <= self.memory_limit_bytes

    def _expected_bytes(self, spec: Spec) -> float:
        stock = self._plain_run("stock").peak_bytes
        if isinstance(spec.budget, int):
            return min(spec.budget, stock)
        plain = self._lone_runs.get(replace(spec, tuned_malloc=False, python=None).to_json())
        peak = plain.peak_bytes if plain else stock
        return peak * _TUNED_PEAK_OVER_PLAIN if spec.tuned_malloc else peak

    def _reference(self) -> Run | None:
        """The run whose bits are right: stock's. Where that does not fit, it is stock's on a larger
        emulated card, or checkpointing's on a real one."""
        if not self._workload.compares_bits:
            return None
        run = self._plain_run("stock")
        if run.error and self.template.profile is not None:
            run = self.alone({_ON_LARGE_CARD: replace(run.spec, capacity=LARGE_CARD)})[
                _ON_LARGE_CARD
            ]
        elif run.error:
            run = self._plain_run("checkpoint")
        return None if run.error else run

    def _row(self, case: Case, runs: Mapping[str, Run], *, took_turns: bool) -> Row:
        run, reference = runs[case.name], self._reference()
        failures = []
        for name, each in runs.items():
            is_ours = (case if name in (case.name, OTHER) else CASES[name]).is_ours
            failures += [f"{name}: {why}" for why in each.failures(reference if is_ours else None)]
        if run.error:
            return Row(case=case.name, run=run, peak_bytes=0, failures=failures)
        if case.must_move_nothing and (moved := sum(run.totals[-1][name] for name in _MOVED)):
            failures.append(f"{case.name}: moved {mebibytes(moved)} although all of it fits")

        plain = self.alone({case.name: self._plain(case)})[case.name] if case.tuned_malloc else run
        has_stock = reference is not None and reference.spec.technique is None
        return Row(
            case=case.name,
            run=run,
            versus={
                name: each for name, each in runs.items() if each is not run and not each.error
            },
            took_turns=took_turns,
            peak_bytes=plain.peak_bytes,
            share=reference.share_of(plain.peak_bytes) if reference and has_stock else None,
            identical=None if reference is None else not run.differences_from(reference),
            failures=failures,
        )


def _command(spec: Spec) -> Command:
    arguments = [spec.python or sys.executable, "-m", "benchmarks.worker", spec.to_json()]
    if spec.profile is not None:
        emulator = ["-m", "simulator", "--profile", spec.profile, "--hollow", "--host-time"]
        emulator += [f"--capacity={spec.capacity}"] if spec.capacity else []
        emulator += [f"--link-bandwidth={spec.link_bandwidth}"] if spec.link_bandwidth else []
        arguments = [sys.executable, *emulator, *arguments]
    return Command(arguments=arguments, tuned_malloc=spec.tuned_malloc)


def _collect(spec: Spec, transcript: Transcript) -> Run:
    if transcript.error is not None:
        return Run(spec=spec, error=transcript.error)
    *turns, outcome = transcript.reports
    del outcome["turn_seconds"]
    seconds = [turn["seconds"] or turn["turn_seconds"] for turn in turns if "seconds" in turn]
    return Run(spec=spec, seconds=() if "error" in outcome else seconds, **outcome)


def _progress(text: str) -> None:
    print(text, file=sys.stderr)
