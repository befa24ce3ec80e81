"""The errors that need no torch. ``BudgetError`` is apart, since it derives from one of torch's."""


class SpillError(OSError):
    """The spill folder cannot be used. No tensor is lost."""

    __module__ = "ebbtide"

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno

    def __reduce__(self) -> tuple[type["SpillError"], tuple[str, int | None]]:
        return type(self), (self.args[0], self.errno)


class PlanError(ValueError):
    """A planner's plan, or a trace, is invalid. The message gives the reason."""

    __module__ = "ebbtide"


class AdapterError(RuntimeError):
    """The adapter can't be built or loaded. The message says what to do about it."""

    def __str__(self) -> str:
        return f"ebbtide: {super().__str__()}"
