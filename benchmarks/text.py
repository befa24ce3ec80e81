"""Figures and tables as text."""

from collections.abc import Sequence


def mebibytes(size: float) -> str:
    # A few stray bytes must not read as none.
    return f"{size:.0f} B" if 0 < size < 2**20 else f"{size / 2**20:.0f} MiB"


def duration(seconds: float) -> str:
    if 0 < abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.2f} us"
    return f"{seconds * 1e3:.2f} ms" if abs(seconds) < 1 else f"{seconds:.2f} s"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned Markdown, to read in a terminal or paste into the docs. Short rows are padded."""
    cells = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def section(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table under its caption, or nothing if it has no rows."""
    return f"{caption}\n\n{table(header, rows)}" if rows else ""
