"""Sizes in bytes, to and from text as people type it."""

import operator
import re
import unicodedata
from fractions import Fraction

_MAX_BYTES = 1 << 60
_MAX_LENGTH = 64
# Nobody means gigabytes or megabytes by a bare number this large.
_MIN_BARE_BYTES = 1 << 20
_EXAMPLES = "Write a number and a unit, such as 6GiB, 500MB or 1.5G."

_SIZE = re.compile(
    r"(?P<sign>[+-]?) ?(?P<number>[0-9.,][0-9.,_ ]*?)(?:e(?P<exponent>[+-]?[0-9]{1,2}))?"
    r" ?(?P<unit>[a-z][a-z ]*|%|)"
)


def _unit_table() -> dict[str, int]:
    units = {"b": 1, "byte": 1, "bytes": 1}
    prefixes = ["kilo kibi", "mega mebi", "giga gibi", "tera tebi", "peta pebi"]
    for power, (decimal, binary) in enumerate(map(str.split, prefixes), start=1):
        letter = decimal[0]
        for name in (letter, f"{letter}i", f"{letter}ib", f"{binary}byte", f"{binary}bytes"):
            units[name] = 1024**power
        for name in (f"{letter}b", f"{decimal}byte", f"{decimal}bytes"):
            units[name] = 1000**power
    return units


_UNITS = _unit_table()


def parse_size(value: int | str, *, total: int | None = None) -> int:
    """Return the positive number of bytes that ``value`` names.

    ``6GiB`` and ``6G`` are binary, ``6GB`` is decimal, and ``80%`` is a share of ``total``.
    Text that could be read in two ways is a ``ValueError``, never a guess.
    """
    if isinstance(value, str):
        size, shown = _parse_text(value, total), repr(value)
    elif isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(
            "ebbtide: a size is an int of bytes or text such as '6GiB', "
            f"not {type(value).__name__}."
        )
    else:
        size = operator.index(value)
        shown = str(size) if abs(size) < _MAX_BYTES else "given"
    if size <= 0:
        raise ValueError(f"ebbtide: the size {shown} must be at least one byte. {_EXAMPLES}")
    if size >= _MAX_BYTES:
        raise ValueError(f"ebbtide: the size {shown} is too large for any machine. Check its unit.")
    return size


def parse_rate(text: str) -> int:
    """Return the bytes a second that ``text`` names: a size, with or without ``/s``."""
    size = re.sub(r"/\s*s(ec(ond)?)?\s*$", "", unicodedata.normalize("NFKC", text), flags=re.I)
    # Links are sold in bits. Text in one case throughout, such as 200mb/s, does not say so.
    if bits := re.fullmatch(r"(.*[KMGTP]i?)b|(?i:(.*[kmgtp]i?)bits?)", "".join(size.split())):
        in_bytes = f"{bits[1] or bits[2]}B"
        in_bits = format_size(parse_size(in_bytes) // 8)
        raise ValueError(
            f"ebbtide: the rate {text!r} seems to be in bits, and rates are in bytes. Write "
            f"{in_bits}/s for that many bits, or {in_bytes}/s if bytes were meant."
        )
    return parse_size(size)


def format_size(size: int) -> str:
    """Return text such as ``1.65 GiB``, which ``parse_size`` reads back."""
    if abs(size) < 1024:
        return f"{size} B"
    scaled = size / 1024
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        if round(abs(scaled), 2) < 1024:
            return f"{scaled:.2f} {unit}"
        scaled /= 1024
    return f"{scaled:.2f} PiB"


def _parse_text(text: str, total: int | None) -> int:
    # NFKC turns no-break spaces and full-width digits, which come with pasted text, into ASCII.
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    if len(plain) > _MAX_LENGTH:
        raise ValueError(
            f"ebbtide: the size {plain[:16]!r}... is too long ({len(text)} characters). {_EXAMPLES}"
        )
    match = _SIZE.fullmatch(plain)
    number = _parse_number(match["number"].strip()) if match else None
    if match is None or number is None:
        raise ValueError(f"ebbtide: {text!r} is not a size. {_EXAMPLES}")
    number *= Fraction(10) ** int(match["exponent"] or 0)
    if match["sign"] == "-" or number == 0:
        return 0

    unit = match["unit"].replace(" ", "")
    if unit == "%":
        return _share(number, total, text)
    if match["exponent"] is None:
        _check_unambiguous(match["number"].strip(), text)
    if not unit:
        if number < _MIN_BARE_BYTES:
            raise ValueError(
                f"ebbtide: the size {text!r} has no unit. Add one, as in {plain}GiB or {plain}MiB."
            )
        return int(number)
    if unit not in _UNITS:
        raise ValueError(
            f"ebbtide: the size {text!r} has an unknown unit, {unit!r}. Use B, KiB, MiB, GiB or "
            "TiB (also K, M, G, T), or the decimal KB, MB, GB or TB."
        )
    return int(number * _UNITS[unit])


def _check_unambiguous(digits: str, text: str) -> None:
    if match := re.fullmatch(r"([1-9][0-9]{0,2})([.,])([0-9]{3})", digits):
        whole, mark, rest = match.groups()
        # With three decimals, the advice would be ambiguous too.
        decimals = (rest.rstrip("0") or "0") if rest.endswith("0") else f"{rest}0"
        raise ValueError(
            f"ebbtide: the size {text!r} is ambiguous: its {'comma' if mark == ',' else 'point'} "
            f"may separate thousands or decimals. Write the number as {whole}{rest} or as "
            f"{whole}.{decimals}."
        )


def _parse_number(digits: str) -> Fraction | None:
    """Read a number with a decimal point or comma, and with or without groups of thousands."""
    if re.fullmatch(r"[0-9]+[.,]?[0-9]*|[.,][0-9]+", digits):
        return Fraction(digits.replace(",", "."))
    grouped = re.fullmatch(
        r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[.,_ ])[0-9]{3}(?:(?P=mark)[0-9]{3})*)"
        r"(?:(?!(?P=mark))[.,](?P<decimals>[0-9]+))?",
        digits,
    )
    if grouped is None:
        return None
    return Fraction(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['decimals'] or 0}")


def _share(percent: Fraction, total: int | None, text: str) -> int:
    if total is None:
        raise ValueError(f"ebbtide: the size {text!r} can't be a percentage here. {_EXAMPLES}")
    if percent > 100:
        raise ValueError(
            f"ebbtide: the size {text!r} is more than all there is ({format_size(total)}). "
            "Use at most 100%."
        )
    return int(total * percent / 100)
