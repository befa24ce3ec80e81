"""Hold figures against their targets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.cases import Case
from benchmarks.hook import HOOK, MAX_ADDED_MICROSECONDS
from benchmarks.results import Failure, HookCost, Row
from benchmarks.text import mebibytes
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True, kw_only=True)
class Verdict:
    subject: str
    target: str
    figure: str
    met: bool
    is_timing: bool = False  # Depends on the machine and its load, so it never fails the command.


def judge(results: Sequence[Row | HookCost | Failure], cases: Mapping[str, Case]) -> list[Verdict]:
    """Only ebbtide has targets. The other cases are there for scale."""
    verdicts: list[Verdict] = []
    for result in results:
        if isinstance(result, HookCost):
            verdicts.append(_judge_hook(result))
        elif isinstance(result, Row):
            verdicts += _judge_row(result, cases[result.case])
        elif result.case == HOOK or cases[result.case].share is not None:
            subject = f"{result.workload} {result.case}"
            verdicts.append(Verdict(subject=subject, target="runs", figure="failed", met=False))
    return verdicts


def _judge_row(row: Row, case: Case) -> Iterator[Verdict]:
    if row.budget_bytes is None:
        return
    verdict = partial(Verdict, subject=f"{row.workload} {row.case}")
    yield verdict(
        target=f"peak at most {mebibytes(row.budget_bytes)}",
        figure=mebibytes(row.peak_bytes),
        met=row.peak_bytes <= row.budget_bytes,
    )
    yield verdict(
        target="bit-identical",
        figure=f"{', '.join(row.differences)} differ" if row.differences else "identical",
        met=not row.differences,
    )
    if case.must_move_nothing:
        assert row.run.total_stats is not None
        moved = row.run.total_stats["swapped_out_bytes"] + row.run.total_stats["swapped_in_bytes"]
        yield verdict(target="no byte moved", figure=mebibytes(moved), met=moved == 0)
    if (limit := case.ratio_target(WORKLOADS[row.workload])) is not None:
        yield verdict(
            target=f"step at most {limit:.2f}x",
            figure=f"{row.ratio.median:.3f}x" + ("" if row.took_turns else " *"),
            met=row.ratio.median <= limit,
            is_timing=True,
        )


def _judge_hook(cost: HookCost) -> Verdict:
    return Verdict(
        subject=HOOK,
        target=f"at most {MAX_ADDED_MICROSECONDS} us an operator",
        figure=f"{cost.added.median:.3f} us",
        met=cost.added.median <= MAX_ADDED_MICROSECONDS,
        is_timing=True,
    )
