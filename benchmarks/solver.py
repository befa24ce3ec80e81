"""A mixed-integer linear program, minimised by HiGHS on one thread."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import highspy  # type: ignore[import-not-found, unused-ignore]

# A linear expression of variables, or a number. Comparing two gives a constraint.
Term = Any

_RELATIVE_GAP = 1e-3


@dataclass(frozen=True, kw_only=True)
class Minimum:
    bound: float  # No solution is below it.
    is_proved: bool  # Whether a solution was found within 0.1% of it.


class Program:
    def __init__(self) -> None:
        self._highs: Any = highspy.Highs()  # type: ignore[no-untyped-call, unused-ignore]
        self._has_choices = False
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("threads", 1)
        self._highs.setOptionValue("mip_rel_gap", _RELATIVE_GAP)

    def choice(self) -> Term:
        self._has_choices = True
        return self._highs.addBinary()

    def amount(self) -> Term:
        """A real number, at least zero."""
        return self._highs.addVariable()

    def total(self, terms: Iterable[Term]) -> Term:
        """An expression, even if every term is a number."""
        return sum(terms, self._highs.expr())

    def at_most(self, left: Term, right: Term) -> None:
        self._highs.addConstr(self.total([left]) - right <= 0)

    def minimise(self, objective: Term, *, seconds: float) -> Minimum | None:
        """None if there is no solution. When time runs out, the bound is only weaker."""
        self._highs.setOptionValue("time_limit", float(seconds))
        self._highs.minimize(objective)
        status, info = self._highs.getModelStatus(), self._highs.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None
        is_proved = status == highspy.HighsModelStatus.kOptimal
        if not (is_proved or (status == highspy.HighsModelStatus.kTimeLimit and self._has_choices)):
            raise RuntimeError(f"HiGHS stopped with: {self._highs.modelStatusToString(status)}")
        bound = info.mip_dual_bound if self._has_choices else info.objective_function_value
        return Minimum(bound=bound, is_proved=is_proved)
