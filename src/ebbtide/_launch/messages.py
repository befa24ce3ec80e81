"""How the commands show errors: ours as a message, and the program's with its traceback."""

import sys
from types import TracebackType

from ebbtide._base.errors import AdapterError, PlanError, SpillError
from ebbtide._base.stderr import say


def is_ours(error: BaseException) -> bool:
    """Whether ``error`` is one whose message says it all, so that a traceback would be noise."""
    # Importing the module would import torch, and if it isn't imported it has raised nothing.
    module = sys.modules.get("ebbtide._base.budget_error")
    return isinstance(error, AdapterError | SpillError) or (
        module is not None and isinstance(error, module.BudgetError)
    )


def is_about_a_file(error: BaseException) -> bool:
    """Whether ``error`` says that a trace or another file cannot be used."""
    return isinstance(error, OSError | PlanError)


def print_error(error: BaseException) -> None:
    say("\n".join([str(error), *getattr(error, "__notes__", ())]))


def trim_traceback_on_exit(shown: TracebackType | None) -> None:
    """Have Python print ``shown`` as the traceback of the exception that is ending the program."""
    original = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = original
        original(kind, error.with_traceback(shown), shown)

    sys.excepthook = hook
