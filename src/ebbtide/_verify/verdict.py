"""Which trials to run, and what they show."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from ebbtide._base.sizes import format_size
from ebbtide._verify.trial import Request, Trial, run_trial

IDENTICAL, DIFFERENT, INCONCLUSIVE = 0, 1, 3

_MOST_BUDGETS = 4
# A script that is repeatable only most of the time may agree with itself once by chance.
_REPEATS = 2


class Verdict(NamedTuple):
    status: int
    text: str


class _Difference(NamedTuple):
    step: int
    name: str

    def __str__(self) -> str:
        return f"in step {self.step}, at {self.name}"


def verify(request: Request, announce: Callable[[str], None]) -> Verdict:
    announce("running with no budget")
    stock = run_trial(request, None)
    if stock.cannot_start:
        return _inconclusive(f"{stock.failure}".partition(": ")[2].rstrip(".") + ".")
    if stock.out_of_memory:
        return _inconclusive(
            f"the stock run does not fit in memory ({stock.failure}), so there is nothing to "
            "compare with. Verify with a smaller batch or model, or on a larger machine."
        )
    if stock.failure is not None:
        return _inconclusive(f"the script fails without ebbtide ({stock.failure}). Fix that first.")
    if not stock.steps:
        hint = " If it has no optimizer, use --steps-by backward."
        return _inconclusive(
            "the program ended without a training step."
            + (hint if request.steps_by == "optimizer" else "")
        )

    budget, ours = _run_under_budget(request, stock, announce)
    if ours.needed_bytes:
        return _inconclusive(f"the run under {budget} was refused. {ours.failure}")
    difference = _first_difference(stock, ours, whole=ours.failure is None)
    if difference is not None:
        return _judge(request, stock, ours, difference, budget, announce)
    if ours.failure is not None:
        return _inconclusive(f"the script fails only under {budget} ({ours.failure}).")
    if not ours.has_moved:
        return _inconclusive(
            f"the results are identical, but nothing was moved under {budget}, so that proves "
            f"little. The stock run peaks at {format_size(stock.peak_bytes)}: use a budget well "
            "below that, or a larger batch."
        )
    steps = f"{len(stock.steps)} step{'s' * (len(stock.steps) != 1)}"
    sliced = f", {format_size(ours.sliced_bytes)} was sliced" if ours.sliced_bytes else ""
    return Verdict(
        IDENTICAL,
        f"Identical: {sum(map(len, stock.steps)):,} tensors over {steps} agree bit for bit. "
        f"Under {budget}, {format_size(ours.swapped_bytes)} was swapped and "
        f"{format_size(ours.recomputed_bytes)} recomputed{sliced}, and the peak was "
        f"{format_size(ours.peak_bytes)} in place of {format_size(stock.peak_bytes)}.",
    )


def _run_under_budget(
    request: Request, stock: Trial, announce: Callable[[str], None]
) -> tuple[str, Trial]:
    """With no budget given, it looks for one that is not refused and that moves something."""
    given = request.options.get("budget")
    low, high = stock.base_bytes, stock.peak_bytes
    size = (low + high) // 2
    too_roomy = None
    for _ in range(_MOST_BUDGETS):
        budget = given or f"{(size >> 20) + 1}MiB"
        announce(f"running under a budget of {budget}")
        trial = run_trial(request, budget)
        if given:
            break
        if trial.needed_bytes:
            low = trial.needed_bytes
            size = max(low, (2 * size + high) // 3)
        elif trial.failure is None and not trial.has_moved and trial.steps == stock.steps:
            # What malloc wastes can be more than half of the stock run's growth.
            too_roomy, high = (budget, trial), trial.peak_bytes
            size = (low + high) // 2
        else:
            break
        if too_roomy and low >= high:
            break
    return too_roomy if too_roomy and trial.needed_bytes else (budget, trial)


def _judge(
    request: Request,
    stock: Trial,
    ours: Trial,
    difference: _Difference,
    budget: str,
    announce: Callable[[str], None],
) -> Verdict:
    later = None
    for _ in range(_REPEATS):
        announce("the results differ; running with no budget again")
        again = run_trial(request, None)
        if again.failure is not None:
            return _inconclusive(
                f"the runs first differ {difference}, but the script failed when it was run again "
                f"without ebbtide ({again.failure})."
            )
        own = _first_difference(stock, again, whole=True)
        if own is not None and own.step <= difference.step:
            flag = "" if request.deterministic else "use --deterministic, "
            return _inconclusive(
                f"the script is not repeatable by itself: two runs without ebbtide differ {own}. "
                f"Seed its own generators, {flag}and see that it does not resume from a checkpoint."
            )
        later = later or own
    if reading := _other_reading(stock, ours, difference.step):
        return _inconclusive(
            f"the runs first differ {difference}, and before that the program got another answer "
            f"from {reading}. If it sizes its work from that answer, give it a fixed size instead."
        )
    return Verdict(
        DIFFERENT,
        f"DIFFERENT: under {budget}, the first difference is {difference}. {_REPEATS + 1} runs "
        f"without ebbtide agree {'up to that step' if later else 'with each other'}, so the fault "
        "is ebbtide's, or the disk's. Do not train with it until this is explained: try "
        "--no-recompute and another --spill-dir, and report it.",
    )


def _other_reading(stock: Trial, ours: Trial, until: int) -> str | None:
    """The first question about a device's memory whose answer differs ."""
    for (step, place, one), (_, same, other) in zip(stock.readings, ours.readings, strict=False):
        if step <= until and place == same and one != other:
            return f"{place}: {format_size(other)} in place of {format_size(one)}"
    return None


def _first_difference(one: Trial, other: Trial, *, whole: bool) -> _Difference | None:
    for step, (ours, theirs) in enumerate(zip(one.steps, other.steps, strict=False), start=1):
        for first, second in itertools.zip_longest(ours, theirs):
            if first != second:
                return _Difference(step, (first or second)[0])
    if whole and len(one.steps) != len(other.steps):
        return _Difference(min(len(one.steps), len(other.steps)) + 1, "its start: one run ended")
    return None


def _inconclusive(reason: str) -> Verdict:
    return Verdict(INCONCLUSIVE, f"Not verified: {reason}")
