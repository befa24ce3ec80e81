"""The one error of this package."""


class AdapterError(RuntimeError):
    """The adapter can't be built or loaded. The message says what to do about it."""

    def __str__(self) -> str:
        return f"ebbtide: {super().__str__()}"
