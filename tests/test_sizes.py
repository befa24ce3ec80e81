import numpy as np
import pytest

from ebbtide._base.sizes import format_size, parse_rate, parse_size

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("6GiB", 6 * GIB),
        ("6G", 6 * GIB),
        ("6Gi", 6 * GIB),
        ("  6 \t g i b\n", 6 * GIB),
        ("6\N{NO-BREAK SPACE}GiB", 6 * GIB),
        ("6 GB", 6 * 10**9),
        ("6 gigabytes", 6 * 10**9),
        ("1.5g", 3 * GIB // 2),
        (".5G", GIB // 2),
        ("1,5 GB", 1_500_000_000),
        ("0,500 GB", 500_000_000),
        ("4.35GB", 4_350_000_000),
        ("1,500,000 kB", 1_500_000_000),
        ("1,500.5MB", 1_500_500_000),
        ("1.500,5MB", 1_500_500_000),
        ("1 500 MB", 1_500_000_000),
        ("1_500MB", 1_500_000_000),
        ("8gb", 8 * 10**9),
        ("8Gb", 8 * 10**9),
        ("0.125GB", 125_000_000),
        ("1.1250GB", 1_125_000_000),
        ("1500.125MB", 1_500_125_000),
        ("8.000.000 kB", 8 * 10**9),
        ("1.125e9", 1_125_000_000),
        ("2t", 2 << 40),
        ("512B", 512),
        ("2147483648", 2 * GIB),
        ("2e9", 2 * 10**9),
    ],
)
def test_text_is_read_as_people_type_it(text, expected):
    assert parse_size(text) == expected


def test_integers_are_bytes():
    assert parse_size(6) == 6
    assert parse_size(np.int64(GIB)) == GIB


def test_a_percentage_is_a_share_of_the_total():
    assert parse_size("80%", total=1000) == 800
    assert parse_size("12,5 %", total=1000) == 125
    assert parse_size("12.500%", total=1000) == 125


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("1,500MB", r"ambiguous.*comma.*1500 or as 1\.5"),
        ("8.000MB", r"ambiguous.*point.*8000 or as 8\.0\."),
        ("1.125 GiB", r"ambiguous.*point.*1125 or as 1\.1250\."),
        ("6", "no unit.*6GiB"),
        ("1.5", "no unit"),
        ("6 GG", "unknown unit, 'gg'"),
        ("", "not a size"),
        ("GiB", "not a size"),
        ("nan", "not a size"),
        ("1.2.3G", "not a size"),
        ("1 5G", "not a size"),
        ("1,500,00MB", "not a size"),
        ("1G512M", "not a size"),
        ("0GiB", "at least one byte"),
        ("-1GiB", "at least one byte"),
        ("0.1B", "at least one byte"),
        (0, "at least one byte"),
        (-5, "at least one byte"),
        ("101%", "at most 100%"),
        ("1e30GB", "too large"),
        pytest.param(10**5000, "too large", id="huge-int"),
        pytest.param("9" * 100_000, "too long", id="huge-text"),
    ],
)
def test_a_bad_size_is_refused_with_its_cause(value, message):
    with pytest.raises(ValueError, match=message) as caught:
        parse_size(value, total=GIB)
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize("text", ["1GB/s", "1gb/s", "1 GB / SEC", "1000MB", "1e9", "1 gigabyte/s"])
def test_a_rate_is_a_size_with_or_without_its_time(text):
    assert parse_rate(text) == 10**9


@pytest.mark.parametrize("text", ["1Gb/s", "1 G b / s", "1Gb", "1000Mb/S", "1Gbit/s", "1 GBITS"])
def test_a_rate_in_bits_is_not_taken_for_bytes(text):
    with pytest.raises(ValueError, match=r"in bits.*119\.21 MiB/s.*(1G|1000M)B/s if bytes"):
        parse_rate(text)


@pytest.mark.parametrize("text", ["1Gbps", "1 gigabit/s", "1Gib/s", "1GB/min", "8.000MB/s"])
def test_other_doubtful_rates_are_refused(text):
    with pytest.raises(ValueError, match=text.removesuffix("/s")):
        parse_rate(text)


def test_a_percentage_needs_a_total():
    with pytest.raises(ValueError, match="percentage"):
        parse_size("80%")


@pytest.mark.parametrize("value", [True, 1.5, None, b"6G", [6]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        parse_size(value)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1.00 KiB"), (GIB - 1, "1.00 GiB"), (-GIB, "-1.00 GiB")],
)
def test_sizes_print_in_the_largest_unit_that_fits(size, text):
    assert format_size(size) == text


def test_printed_sizes_parse_back():
    for size in (3**power for power in range(37)):
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)
