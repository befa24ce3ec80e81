"""Messages for the user, on standard error. A closed stream never raises."""

import contextlib
import sys

ERASE_LINE = "\r\x1b[K"


def say(message: str, *, above_bars: bool = False) -> None:
    """Write a line with our name before it. With ``above_bars``, a progress bar may be showing."""
    line = f"ebbtide: {unprefixed(message)}\n"
    if above_bars and (tqdm := sys.modules.get("tqdm")) is not None:
        with _ignoring_closed_streams(), tqdm.tqdm.external_write_mode(file=sys.stderr):
            write(line)
    elif above_bars and sys.stderr is sys.__stderr__:  # rich's own stream moves its bars itself.
        write(ERASE_LINE + line)  # The program redraws its own bar on the next line.
    else:
        write(line)


def write(text: str) -> None:
    flush()  # Standard output first, which keeps the order when both go to one file.
    with _ignoring_closed_streams():
        sys.stderr.write(text)
        sys.stderr.flush()


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with _ignoring_closed_streams():
            stream.flush()


def is_terminal() -> bool:
    with _ignoring_closed_streams():
        return bool(sys.stderr.isatty())
    return False


def unprefixed(message: object) -> str:
    return str(message).removeprefix("ebbtide: ")


def _ignoring_closed_streams() -> contextlib.suppress:
    # A stream is None if the process started without it.
    return contextlib.suppress(AttributeError, OSError, ValueError)
