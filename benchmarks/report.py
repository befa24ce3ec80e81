"""The results, as tables and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from benchmarks.results import WARMUP_STEPS, Failure, HookCost, Row, Spread
from benchmarks.targets import Verdict
from benchmarks.text import counter, mebibytes, table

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
    "recomputed": "recomputed_bytes",
    "stall": "stall_seconds",
    "demand loads": "demand_loads",
    "rescues": "rescues",
}

_APART_NOTE = "* Noisier: ran after tuned stock, because the two together exceed --memory-limit."


@dataclass(frozen=True, kw_only=True)
class Summary:
    machine: Mapping[str, str]
    steps: int
    results: Sequence[Row | HookCost | Failure]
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
            self._last_steps(),
            *(_describe_hook(cost) for cost in self.results if isinstance(cost, HookCost)),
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
        return [row for row in self.results if isinstance(row, Row)]

    def _stock(self) -> str:
        memories = {row.workload: row.stock for row in self._rows}
        return _section(
            "Plain stock. A share is a fraction of its growth, above its memory after imports.",
            ["workload", "after imports", "growth"],
            [
                [name, mebibytes(stock.base_bytes), mebibytes(stock.growth_bytes)]
                for name, stock in memories.items()
            ],
        )

    def _cases(self) -> str:
        return _section(
            f"Steps {WARMUP_STEPS + 1} to {self.steps}, taking turns with tuned stock.\n"
            "Peers get tuned malloc for their step time, and plain malloc for the rest.",
            _CASE_COLUMNS,
            [_case_cells(row) for row in self.results if not isinstance(row, HookCost)],
        )

    def _last_steps(self) -> str:
        return _section(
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
        return _section(
            "Targets.",
            ["case", "target", "measured", "verdict"],
            [[v.subject, v.target, v.figure, "met" if v.met else "MISSED"] for v in self.verdicts],
        )


def _section(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return f"{caption}\n\n{table(header, rows)}" if rows else ""


def _case_cells(row: Row | Failure) -> list[str]:
    if isinstance(row, Failure):
        return [row.workload, row.case, "failed"]
    in_budget = "-"
    if row.budget_bytes is not None:
        in_budget = "yes" if row.peak_bytes <= row.budget_bytes else "no"
    mark = "" if row.took_turns else " *"
    return [
        row.workload,
        row.case,
        mebibytes(row.peak_bytes),
        f"{row.share:.3f}",
        in_budget,
        f"{Spread.after_warmup(row.run.step_seconds).median:.2f} s",
        f"{Spread.after_warmup(row.baseline.step_seconds).median:.2f} s",
        f"{row.ratio.median:.3f}x ({row.ratio.low:.2f} to {row.ratio.high:.2f}){mark}",
        f"{row.first_step_seconds:.2f} s",
        "no" if row.differences else "yes",
    ]


def _describe_hook(cost: HookCost) -> str:
    return _section(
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
