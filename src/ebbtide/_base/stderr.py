"""Messages for the user, on standard error. A closed stream never raises."""

import contextlib
import sys

from ebbtide._base.rank import rank

ERASE_LINE = "\r\x1b[K"


def say(message: str, *, above_bars: bool = False) -> None:
    """With ``above_bars``, a progress bar may be showing."""
    (write_above_bars if above_bars else write)(labelled(message) + "\n")


def labelled(message: str) -> str:
    """With our name before it, and the rank before each line, as torch writes that."""
    text = f"ebbtide: {unprefixed(message)}"
    if (number := rank()) is None:
        return text
    return "\n".join(f"[rank{number}]: {line}" for line in text.split("\n"))


def write_above_bars(lines: str) -> None:
    if not is_terminal():
        write(lines)
    elif (tqdm := sys.modules.get("tqdm")) is not None:
        with _ignoring_closed_streams(), tqdm.tqdm.external_write_mode(file=sys.stderr):
            write(lines)
    elif sys.stderr is sys.__stderr__:  # rich's own stream moves its bars itself.
        write(ERASE_LINE + lines)  # The program redraws its own bar on the next line.
    else:
        write(lines)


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
