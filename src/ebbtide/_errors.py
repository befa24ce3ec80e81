"""The errors that a program may want to handle. The session stays usable after each."""

import torch


class BudgetError(torch.OutOfMemoryError):
    """The budget is too small. ``needed_bytes`` is one that gets past the refused operator."""

    __module__ = "ebbtide"

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class SpillError(OSError):
    """The spill folder cannot be used. No tensor is lost."""

    __module__ = "ebbtide"

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno

    def __reduce__(self) -> tuple[type["SpillError"], tuple[str, int | None]]:
        return type(self), (self.args[0], self.errno)
