"""Any text or file gives a result or one of our errors. tests/core has the plan checker's turn."""

import json
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, seeded_share

from ebbtide import cli
from ebbtide._base.sizes import format_size, parse_size

SAMPLE = TESTS / "traces" / "version-1-run.json"
PIECES = [*"0123456789.,_ +-e%", "000", "GiB", "kb", "T", "bytes", "\u00a0", "\uff15", "\u0663"]
ODD_VALUES = [
    *(None, True, "", "</script>", "\ud800", [], {}, [0], [[]]),
    *(-1, 0, 1, 2, 7, 0.5, 1e-320, 1e9, 1e300, float("inf"), float("nan")),
    *(2**31 - 1, 2**31, 2**40, 2**62, 2**63, -(2**63), 10**400),
]
fuzzing = settings(max_examples=3000, derandomize=True, database=None, deadline=None)


@fuzzing
@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_a_size_or_is_refused(text):
    try:
        size = parse_size(text, total=1 << 34)
    except ValueError as error:
        assert str(error).startswith("ebbtide: ")
    else:
        assert 0 < size < 1 << 60


@fuzzing
@given(st.integers(1, 1 << 59))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


def places(node, kind=""):
    """Each value's kind, such as `run.events.start`, its container and its key."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        name = f"{kind}.{key}" if isinstance(node, dict) else f"{kind}[]"
        yield name, node, key
        if isinstance(child, dict | list):
            yield from places(child, name)


def damaged(seed):
    draw, text = random.Random(seed), SAMPLE.read_text()
    if seed % 10 == 0:
        at = draw.randrange(len(text))
        return (
            text[:at] + draw.choice(["", '"', "[", "-", "9" * 30]) + text[at + draw.randrange(9) :]
        )
    kinds = {}
    for kind, parent, key in places(document := json.loads(text)):
        kinds.setdefault(kind, []).append((parent, key))
    parent, key = draw.choice(draw.choice(list(kinds.values())))
    if seed % 10 == 1:
        del parent[key]
    else:
        parent[key] = draw.choice(ODD_VALUES)
    return json.dumps(document)


@pytest.mark.parametrize("command", [["plan"], ["report"], ["report", "--perfetto"]], ids=" ".join)
def test_a_damaged_trace_is_used_or_refused(command, tmp_path, capsys):
    statuses = set()
    for seed in seeded_share(range(3000), 0.05):
        (path := tmp_path / "step.json").write_text(damaged(seed))
        try:
            statuses.add(status := cli.main([*command, os.fspath(path)]))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        printed = capsys.readouterr()
        assert status == 0 or printed.err.startswith("ebbtide: ")
    assert statuses == {0, 1}
