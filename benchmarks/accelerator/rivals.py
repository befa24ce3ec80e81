"""Time ebbtide against gradient checkpointing, in that rival's own memory, on emulated cards.

Prints Markdown. Exits with 1 if ebbtide exceeds a budget or changes a loss.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.cases import Technique
from benchmarks.measure import LARGE_CARD, Bench
from benchmarks.results import Run, Spec
from benchmarks.text import section
from benchmarks.workloads import Latents, Tokens, workloads

GiB = 1 << 30
_LINKS = {"h100": 50e9, "pcie4": 22e9}  # Bytes a second, as the emulator has them.
_HOST = 96 * GiB
_SMALL_HOSTS = (12 * GiB, 24 * GiB)
_OFFLOADED = {
    Technique.CHECKPOINTING: Technique.CHECKPOINTING_OFFLOADED,
    Technique.CHUNKED_LOSS: Technique.CHUNKED_LOSS_OFFLOADED,
}
_RIVAL_NAMES = {
    Technique.CHECKPOINTING: "gradient checkpointing",
    Technique.CHUNKED_LOSS: "checkpointing and a chunked loss",
}


@dataclass(frozen=True)
class Match:
    profile: str
    rival: Technique
    # In place of the rival's peak, where that is more than the card. The rival gets a larger one.
    budget: int | None = None
    plotted: tuple[int, ...] = ()  # Further budgets, in GiB.


_ON_H100 = Match("h100", Technique.CHECKPOINTING)
_ON_24GB = Match("pcie4", Technique.CHUNKED_LOSS)
_FLUX = Match("pcie4", Technique.CHECKPOINTING, 11 * GiB)
MATCHES = {
    "llama-1.1b": replace(_ON_H100, plotted=(10, 24, 36)),
    "llama-1.1b-changing": _ON_H100,
    "qwen3-0.6b-8192": _ON_24GB,
    "llama-8b-lora-4096": _ON_24GB,
    "llama-8b-lora-changing": _ON_24GB,
    "llama-8b-qlora": _ON_24GB,
    "flux-lora": replace(_FLUX, plotted=(7, 16, 22)),
    "flux-lora-changing": _FLUX,
    "llama-8b-fsdp": _ON_H100,
}


class Job:
    """Each of its runs is made when it is first asked for."""

    def __init__(self, name: str, *, verbose: bool) -> None:
        self.name, self.match = name, MATCHES[name]
        self.failures: list[str] = []
        self._workload = workloads(on_device=True)[name]
        self._spec = Spec(
            workload=name,
            on_device=True,
            warmup=self._workload.warmup,
            steps=self._workload.steps,
            profile=self.match.profile,
        )
        self._bench = Bench(template=self._spec, verbose=verbose)

    def stock(self) -> Run:
        return self._run("stock", capacity=LARGE_CARD)

    def rival(self, *, offloaded: bool = False, link: float | None = None) -> Run:
        technique = _OFFLOADED[self.match.rival] if offloaded else self.match.rival
        capacity = LARGE_CARD if self.match.budget else None
        return self._run(technique, technique=technique, capacity=capacity, link_bandwidth=link)

    def budget(self) -> int:
        return self.match.budget or self.rival().peak_bytes

    def ours(self, budget: int | None = None, *, host: int = _HOST, **changes: Any) -> Run:
        options = {"host_budget": host}
        run = self._run("ebbtide", budget=budget or self.budget(), options=options, **changes)
        self.failures += [f"{self.name}: {why}" for why in run.failures(self.stock())]
        return run

    def settling(self) -> float:
        """The first steps over as many later ones. Where lengths change, stock's are the scale."""
        ours, first = self.ours(), self._spec.warmup
        assert isinstance(self._workload.inputs, Tokens | Latents)
        usual = float(first)
        if len(self._workload.inputs.lengths) > 1:
            usual = sum(self.stock().seconds[:first]) / self.stock().mean_seconds
        return sum(ours.seconds[:first]) / (usual * ours.mean_seconds)

    def lower_bound(self) -> float:
        """Stock's time, or that of loading the weights that do not fit in both passes."""
        beyond = self.stock().model_bytes - self.budget()
        return max(self.stock().mean_seconds, 2 * beyond / _LINKS[self.match.profile])

    def _run(self, name: str, **changes: Any) -> Run:
        return self._bench.alone({name: replace(self._spec, **changes)})[name]


def _ratio(run: Run, seconds: float) -> str:
    return "does not fit" if run.error else f"{run.mean_seconds / seconds:.2f}"


def _pinned(run: Run) -> int:
    return int(max(totals["host_bytes"] for totals in run.totals))


def main_row(job: Job) -> list[str]:
    ours, rival = job.ours(), job.rival()
    cells = [job.name, job.match.profile, f"{job.budget() / GiB:.1f}"]
    cells += [f"{1000 * run.mean_seconds:.0f}" for run in (job.stock(), rival)]
    if ours.error:
        return [*cells, "does not fit"]
    last = sum(ours.seconds[-4:]) / sum(rival.seconds[-4:])
    return [
        *cells,
        _ratio(ours, rival.mean_seconds),
        f"{last:.2f}",
        _ratio(ours, job.lower_bound()),
        f"{job.settling():.2f}",
        f"{_pinned(ours) / GiB:.1f}",
    ]


def further_row(job: Job) -> list[str]:
    stock, seconds, half = job.stock(), job.rival().mean_seconds, _LINKS[job.match.profile] / 2
    roomy = job.ours(stock.peak_bytes * 3 // 2, capacity=LARGE_CARD)
    usual = job.ours()
    hosts = [
        usual if not usual.error and _pinned(usual) <= host else job.ours(host=host)
        for host in _SMALL_HOSTS
    ]
    slow = [job.ours(link_bandwidth=half), job.rival(offloaded=True, link=half)]
    return [
        job.name,
        _ratio(roomy, stock.mean_seconds),
        *(_ratio(r, seconds) for r in hosts + slow),
    ]


def draw(job: Job, output: Path) -> None:
    from benchmarks import plot  # matplotlib is needed only here.

    budgets = sorted([job.budget(), *(size * GiB for size in job.match.plotted)])
    rival = _RIVAL_NAMES[job.match.rival]
    series = [
        ("ebbtide", plot.BLUE, "o", [job.ours(budget) for budget in budgets]),
        ("stock", plot.GREY, "X", [job.stock()]),
        (rival, plot.GREY, "^", [job.rival()]),
        ("that, with its inputs offloaded", plot.GREY, "v", [job.rival(offloaded=True)]),
    ]
    with plot.figure_in(output, height=3.8) as figure:
        axes = figure.subplots()
        for label, colour, marker, runs in series:
            points = [(r.peak_bytes / GiB, 1000 * r.mean_seconds) for r in runs if not r.error]
            line = "-" if len(points) > 1 else "none"
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, ls=line, label=label)
        axes.set(xlabel="peak memory of the card, GiB", ylabel="step time, ms", xlim=0, ylim=0)
        axes.set_title(f"{job.name} on an EMULATED {job.match.profile}", loc="left")
        axes.grid(color="#eeeeee")
        axes.legend(frameon=False, loc="lower right")


def _table(title: str, header: list[str], row: Callable[[Job], list[str]], jobs: list[Job]) -> None:
    print(section(f"EMULATED. {title}", header, [row(job) for job in jobs]), end="\n\n", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator.rivals")
    parser.description = __doc__
    parser.add_argument("--job", choices=MATCHES, nargs="+", default=list(MATCHES))
    parser.add_argument("--further", action="store_true", help="also other hosts and links")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw time against memory")
    parser.add_argument("--verbose", "-v", action="store_true", help="print each run's steps")
    arguments = parser.parse_args(argv)
    jobs = [Job(name, verbose=arguments.verbose) for name in arguments.job]

    header = ["job", "card", "budget, GiB", "stock, ms", "rival, ms", "over the rival"]
    header += ["in the last 4 steps", "over the lower bound", "first 3 steps", "pinned, GiB"]
    _table("Steps 4 to 16.", header, main_row, jobs)
    if arguments.further:
        header = [
            "job",
            "roomy, over stock",
            *(f"{host // GiB} GiB of host" for host in _SMALL_HOSTS),
        ]
        header += ["half the link", "the rival with offloading, on half the link"]
        _table("Times over the rival's, unless stated.", header, further_row, jobs)
    for job in jobs if arguments.plots else ():
        if job.match.plotted:
            draw(job, arguments.plots / f"{job.name}.svg")

    failures = dict.fromkeys(failure for job in jobs for failure in job.failures)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
