"""Traces, limits and plans, for a session's ``planner`` and for trying plans out.

Storages and operators are named by their index in the trace. A *position* p is the moment before
operator p, and ``len(trace.operators)`` is the end of the step.
"""

from ebbtide._trace.file import load_trace
from ebbtide._trace.planner import Planner, make_plan, simulate
from ebbtide._trace.schema import (
    Drop,
    Event,
    Limits,
    Operator,
    OperatorRun,
    Plan,
    Prediction,
    Run,
    SavedTrace,
    Site,
    Storage,
    Swap,
    Trace,
)

__all__ = [
    "Drop",
    "Event",
    "Limits",
    "Operator",
    "OperatorRun",
    "Plan",
    "Planner",
    "Prediction",
    "Run",
    "SavedTrace",
    "Site",
    "Storage",
    "Swap",
    "Trace",
    "load_trace",
    "make_plan",
    "simulate",
]
