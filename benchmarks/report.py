"""The results, as tables and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from benchmarks.heat import LEAVE_OUT_RATIO
from benchmarks.planner_report import (
    describe_outliers,
    describe_plan_qualities,
    describe_planning_times,
)
from benchmarks.results import (
    WARMUP_STEPS,
    CopyCounts,
    Failure,
    ForecastResult,
    HookCost,
    PlanningTime,
    PlanQuality,
    RaceResult,
    Result,
    Row,
    Spread,
    only,
)
from benchmarks.targets import Verdict
from benchmarks.text import counter, mebibytes, section

_CASE_COLUMNS = (
    "workload",
    "case",
    "peak",
    "share",
    "in budget",
    "step",
    "tuned stock",
    "ratio (range)",
    "first step",
    "identical",
)

_LAST_STEP_COLUMNS = {
    "swapped out": "swapped_out_bytes",
    "swapped in": "swapped_in_bytes",
    "written": "written_bytes",
    "dropped": "dropped_bytes",
    "recomputed": "recomputed_bytes",
    "replay": "replay_seconds",
    "stall": "stall_seconds",
    "demand loads": "demand_loads",
    "rescues": "rescues",
}

_APART_NOTE = "* Noisier: ran one after the other, because together they exceed --memory-limit."
_LEFT_OUT_NOTE = (
    f"Left out: over {LEAVE_OUT_RATIO:g}x slower than the case that it raced. "
    "Only its losses were compared."
)


@dataclass(frozen=True, kw_only=True)
class Summary:
    machine: Mapping[str, str]
    steps: int
    results: Sequence[Result]
    verdicts: Sequence[Verdict]

    def to_json(self) -> str:
        document = asdict(self)
        for entry, result in zip(document["results"], self.results, strict=True):
            entry["kind"] = type(result).__name__
        return json.dumps(document, indent=2) + "\n"

    def __str__(self) -> str:
        sections = [
            ", ".join(f"{name}: {value}" for name, value in self.machine.items()),
            self._stock(),
            self._cases(),
            "" if all(row.took_turns for row in self._rows) else _APART_NOTE,
            _LEFT_OUT_NOTE if any(row.run.left_out for row in self._rows) else "",
            self._races(),
            self._forecasts(),
            self._last_steps(),
            describe_planning_times(only(PlanningTime, self.results)),
            describe_plan_qualities(only(PlanQuality, self.results)),
            describe_outliers(only(PlanQuality, self.results)),
            *(_describe_hook(cost) for cost in self.results if isinstance(cost, HookCost)),
            *map(_describe_copies, only(CopyCounts, self.results)),
            *(
                f"{failure.workload} {failure.case} failed in {failure.error}"
                for failure in self.results
                if isinstance(failure, Failure)
            ),
            self._targets(),
        ]
        return "\n\n".join(filter(None, sections))

    @property
    def _rows(self) -> list[Row]:
        return only(Row, self.results)

    def _stock(self) -> str:
        memories = {row.workload: row.stock for row in self._rows}
        return section(
            "Plain stock. A share is a fraction of its growth, above its memory after imports.",
            ["workload", "after imports", "growth"],
            [
                [name, mebibytes(stock.base_bytes), mebibytes(stock.growth_bytes)]
                for name, stock in memories.items()
            ],
        )

    def _cases(self) -> str:
        return section(
            f"Steps {WARMUP_STEPS + 1} to {self.steps}, taking turns with tuned stock.\n"
            "Peers get tuned malloc for their step time, and plain malloc for the rest.",
            _CASE_COLUMNS,
            [_case_cells(row) for row in self.results if isinstance(row, Row | Failure)],
        )

    def _races(self) -> str:
        return section(
            "ebbtide's step time over each rival's, taking turns with it.",
            ["workload", "case", "rival", "ratio (range)"],
            [
                [
                    race.workload,
                    race.case,
                    f"{rival} (left out)" if rival in race.left_out else rival,
                    _ratio(ratio, race.took_turns),
                ]
                for race in only(RaceResult, self.results)
                for rival, ratio in race.ratios.items()
            ],
        )

    def _forecasts(self) -> str:
        return section(
            "The simulator's prediction. Ratios are to a roomy run that took turns with the case.",
            ["workload", "case", "predicted peak", "peak", "predicted ratio", "ratio (range)"],
            [
                [
                    forecast.workload,
                    forecast.case,
                    mebibytes(forecast.predicted_peak_bytes),
                    mebibytes(forecast.peak_bytes),
                    f"{forecast.predicted_ratio:.3f}x",
                    _ratio(forecast.ratio, forecast.took_turns),
                ]
                for forecast in only(ForecastResult, self.results)
            ],
        )

    def _last_steps(self) -> str:
        return section(
            "What ebbtide did in the last step.",
            ["workload", "case", *_LAST_STEP_COLUMNS],
            [
                [row.workload, row.case]
                + [counter(name, stats[name]) for name in _LAST_STEP_COLUMNS.values()]
                for row in self._rows
                if (stats := row.run.last_step_stats)
            ],
        )

    def _targets(self) -> str:
        return section(
            "Targets.",
            ["case", "target", "measured", "verdict"],
            [[v.subject, v.target, v.figure, "met" if v.met else "MISSED"] for v in self.verdicts],
        )


def _ratio(ratio: Spread, took_turns: bool) -> str:
    return f"{ratio.median:.3f}x ({ratio.low:.2f} to {ratio.high:.2f})" + (
        "" if took_turns else " *"
    )


def _case_cells(row: Row | Failure) -> list[str]:
    if isinstance(row, Failure):
        return [row.workload, row.case, "failed"]
    in_budget = "-"
    if row.budget_bytes is not None:
        in_budget = "yes" if row.peak_bytes <= row.budget_bytes else "no"
    mark = f" (left out after step {len(row.run.step_seconds)})" if row.run.left_out else ""
    return [
        row.workload,
        row.case + mark,
        mebibytes(row.peak_bytes),
        f"{row.share:.3f}",
        in_budget,
        f"{Spread.after_warmup(row.run.step_seconds).median:.2f} s",
        f"{Spread.after_warmup(row.baseline.step_seconds).median:.2f} s",
        _ratio(row.ratio, row.took_turns),
        f"{row.first_step_seconds:.2f} s",
        "no" if row.differences else "yes",
    ]


def _describe_copies(counts: CopyCounts) -> str:
    return section(
        "Emulated: a step's copies of small tensors, to the host and back.",
        ["group_swap", "copies", "bytes"],
        [
            ["False", str(counts.single), mebibytes(counts.single_bytes)],
            ["True", str(counts.grouped), mebibytes(counts.grouped_bytes)],
        ],
    )


def _describe_hook(cost: HookCost) -> str:
    return section(
        "An operator on tiny tensors.",
        ["without ebbtide", "in a session", "added (range)"],
        [
            [
                f"{cost.stock.median:.3f} us",
                f"{cost.session.median:.3f} us",
                f"{cost.added.median:.3f} us ({cost.added.low:.2f} to {cost.added.high:.2f})",
            ]
        ],
    )
