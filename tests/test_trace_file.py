"""The trace file. The samples in traces/ are never edited: each release must open them all."""

import dataclasses
import errno
import json
import os
import re
import subprocess
import tracemalloc

import pytest
import torch
from commands import EBBTIDE, call
from support import TESTS

import ebbtide
from ebbtide import PlanError, planning
from ebbtide._trace.file import (
    _BLOCK_BYTES,
    MAX_CONTAINERS,
    MAX_FILE_BYTES,
    VERSION,
    SavedTrace,
    load_trace,
    write_trace,
)

SAMPLE = TESTS / "traces" / "version-1.json"
WITH_RUN = TESTS / "traces" / "version-1-run.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.json"


def edited(path, place, value, sample=SAMPLE):
    """The sample with one value replaced, or with `...`, removed."""
    parent = document = json.loads(sample.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in re.findall(r"\w+", place))
    for key in parents:
        parent = parent[key]
    parent[last] = value
    if value is ...:
        del parent[last]
    path.write_text(json.dumps(document))
    return path


def assert_holds(loaded, written):
    if isinstance(written, dict):
        for name, value in written.items():
            assert_holds(loaded[name] if isinstance(loaded, dict) else getattr(loaded, name), value)
    elif isinstance(written, list):
        assert isinstance(loaded, tuple)
        for one, other in zip(loaded, written, strict=True):
            assert_holds(one, other)
    else:
        assert (type(loaded), loaded) == (type(written), written)


@pytest.mark.parametrize("form", ["", "-run"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_the_samples_of_each_version_open_whole_and_can_be_planned(version, form):
    sample = TESTS / "traces" / f"version-{version}{form}.json"
    saved, document = load_trace(sample), json.loads(sample.read_text())
    assert document["version"] == version
    for name in document.keys() - {"format", "version", "ebbtide_version", "torch_version"}:
        assert_holds(getattr(saved, name), document[name])
    plan = planning.make_plan(saved.trace, saved.limits)
    assert plan.swaps or plan.drops


def test_a_trace_comes_back_exactly(path):
    operator = planning.Operator(name='é "\n\udc80', seconds=0.1 + 0.2, creates=(0,))
    saved = SavedTrace(
        device="cuda:1",
        budget_bytes=2**60 + 1,
        limits=planning.Limits(memory_bytes=5, disk_bytes=0, bandwidth=5e-324, recompute=False),
        trace=planning.Trace(operators=(operator,), storages=(planning.Storage(size=1, born=0),)),
    )
    write_trace(str(path), saved)
    assert load_trace(str(path)) == saved
    document = json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert (document["format"], document["version"]) == ("ebbtide-trace", 1)
    assert document["ebbtide_version"] == ebbtide.__version__
    assert document["torch_version"] == torch.__version__
    assert list(document["limits"]) == [field.name for field in dataclasses.fields(saved.limits)]


def test_a_field_that_an_older_file_lacks_takes_its_default(path):
    limits = load_trace(edited(path, "limits.write_speed", ...)).limits
    assert limits.write_speed == planning.Limits(memory_bytes=0).write_speed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_again_by_another_tool_is_the_same(path, encoding):
    document = json.loads(WITH_RUN.read_text(), parse_int=float)
    text = json.dumps(document, indent="\t", sort_keys=True)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert load_trace(path) == load_trace(WITH_RUN)
    assert repr(load_trace(path).trace) == repr(load_trace(WITH_RUN).trace)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_large_file_may_name_its_format_last_and_across_two_blocks(path, encoding):
    document = json.loads(SAMPLE.read_text())
    document["format"] = document.pop("format")
    start, name, end = json.dumps(document).rpartition('"ebbtide-trace"')
    width = len("  ".encode(encoding)) - len(" ".encode(encoding))
    path.write_text(start.ljust(2 * _BLOCK_BYTES // width - 8) + name + end, encoding=encoding)
    assert load_trace(path) == load_trace(SAMPLE)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as writer:
        assert load_trace(f"/dev/fd/{writer.stdout.fileno()}") == load_trace(SAMPLE)


@pytest.mark.parametrize(
    ("written", "name"),
    [("CPU", "cpu"), (" cpu\t", "cpu"), ("Cpu:0", "cpu"), ("CUDA : 1\u00a0", "cuda:1")],
)
def test_a_device_reads_the_same_in_any_case_and_spacing(path, written, name):
    assert load_trace(edited(path, "device", written)).device == name


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("version", "1"),
        ("version", True),
        ("device", None),
        ("device", " "),
        ("device", "cuda:first"),
        ("budget_bytes", "6GiB"),
        ("budget_bytes", 2**63),
        ("limits", []),
        ("limits.recompute", 1),
        ("limits.latency", float("nan")),
        ("limits.latency", float("inf")),
        ("limits.latency", 10**400),
        ("trace.operators", {}),
        ("trace.operators[2].reads[0]", 0.5),
        ("trace.storages[1].size", None),
        ("trace.storages[1].born", "x" * 10_000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistyped_value_is_named(path, place, value):
    with pytest.raises(PlanError, match=rf"step\.json.*: {re.escape(place)} must be") as error:
        load_trace(edited(path, place, value))
    assert len(str(error.value)) < len(str(path)) + 200


@pytest.mark.parametrize(
    ("place", "value", "reason"),
    [
        ("format", "chrome", "has no .format"),
        ("version", VERSION + 1, f"version {VERSION + 1}.*Upgrade"),
        ("version", 0, "the first is 1"),
        ("trace", ..., "it has no field 'trace'"),
        ("trace.storages[1].size", ..., r"storages\[1\] has no field 'size'"),
        ("limits.disk_byte", 0, "limits has a field 'disk_byte'.*upgrade"),
    ],
)
def test_a_foreign_newer_or_incomplete_file_is_refused(path, place, value, reason):
    with pytest.raises(PlanError, match=reason):
        load_trace(edited(path, place, value))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04\x80\xff", "not JSON"),
        (b"[1, 2]", "has no .format"),
        (b'{"version": 1, "version": 2}', "'version' twice"),
        (b"9" * 100_000, "damaged"),
        (b"[" * 1_000_000, "nested too deeply"),
    ],
    ids=["empty", "binary", "list", "repeat", "digits", "deep"],
)
def test_other_content_is_refused(path, data, reason):
    path.write_bytes(data)
    with pytest.raises(PlanError, match=reason):
        load_trace(path)


@pytest.mark.parametrize(
    ("place", "value", "reason"),
    [
        ("run.operators[3]", ..., r"inconsistent: it runs \d+ operators of \d+"),
        ("run.operators[3].site", 10**6, r"run\.operators\[3\]\.site is 1000000.*inconsistent"),
        ("trace.storages[3].freed", 2**31 - 1, r"storages\[3\]\.freed is 2147483647"),
        ("trace.storages[3].born", -1, r"storages\[3\]\.born is -1"),
        ("run.operators[3].phase", "sideways", r"\[3\]\.phase must be one of other, forward"),
        ("run.operators[3].end", 1e300, r"\[3\]\.end is 1e\+300"),
        ("run.events[2].storage", -1, r"run\.events\[2\]\.storage is -1"),
        ("run.away", [10**6], "run.away names a storage"),
        ("run.unmanaged_bytes", {"x": "1"}, "unmanaged_bytes.* must be a whole number"),
        ("plan.swaps[0].storage", 10**6, r"plan\.swaps\[0\]\.storage"),
    ],
)
def test_a_run_that_does_not_match_its_trace_is_refused(path, place, value, reason):
    with pytest.raises(PlanError, match=reason):
        load_trace(edited(path, place, value, WITH_RUN))


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b'{"traceEvents": [', b'{"ph": "X", "name": "aten::mm", "args": {}},'),
        (b"", b'{"format": "parquet", "loss": 0.5}\n'),
        (b"", b'{"trace":'),
        (b"", b"["),
        (b"PK\x03\x04", bytes(range(256))),
        (b"", b"\0"),
    ],
    ids=["profile", "log", "deep objects", "deep lists", "binary", "zeros"],
)
def test_a_large_foreign_file_is_refused_without_holding_it(path, start, repeated):
    path.write_bytes(start + repeated * ((16 << 20) // len(repeated)))
    tracemalloc.start()
    try:
        with pytest.raises(PlanError, match=r"has no .format"):
            load_trace(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", ["plan", "report"])
@pytest.mark.parametrize(
    ("lists", "reason"), [(0, "is empty"), (3_000_000, "does not fit in memory")]
)
def test_a_command_refuses_in_one_line_under_a_memory_limit(path, command, lists, reason):
    path.write_bytes(b'{"format": "ebbtide-trace", "trace": [' * bool(lists) + b"[]," * lists)
    result = call("prlimit", f"--as={128 << 20}", *EBBTIDE, command, path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert reason in line


def test_an_endless_file_is_refused():
    with pytest.raises(PlanError, match="not a JSON object"):
        load_trace("/dev/zero")


def test_a_file_of_too_many_lists_is_refused_before_it_is_parsed(path):
    path.write_bytes(b'{"format": "ebbtide-trace", "trace": [' + b"[]," * MAX_CONTAINERS)
    with pytest.raises(PlanError, match="20,000,000 lists and objects"):
        load_trace(path)


def test_a_file_cut_anywhere_is_refused(path):
    data = SAMPLE.read_bytes().rstrip()
    for length in [*range(1, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(PlanError, match="cut short"):
            load_trace(path)


def test_a_file_over_the_limit_is_refused_without_reading_it_all(path):
    with path.open("wb") as file:
        file.truncate(1000 * MAX_FILE_BYTES)
    with pytest.raises(PlanError, match=r"limit of 1\.00 GiB"):
        load_trace(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    saved = load_trace(SAMPLE)
    path.write_text("old")
    endless = dataclasses.replace(saved.limits, read_speed=float("inf"))
    with pytest.raises(PlanError, match=r"limits\.read_speed must be a finite number"):
        write_trace(path, dataclasses.replace(saved, limits=endless))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*step\.json"):
        write_trace(path, saved)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_missing_file_or_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"step\.json"):
        load_trace(path)
    with pytest.raises(FileNotFoundError, match=r"step\.json/inner"):
        write_trace(path / "inner", load_trace(SAMPLE))


def test_a_link_and_a_pipe_are_written_through(path, tmp_path):
    (link := tmp_path / "link").symlink_to(path)
    write_trace(link, load_trace(SAMPLE))
    assert link.is_symlink()
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_trace(pipe, load_trace(SAMPLE))
        assert reader.read() == path.read_bytes()


@pytest.mark.parametrize(
    ("place", "value", "reason"),
    [
        ("run.operators[3].phase", "\ud800", "damaged name"),
        ("run.sites[0]", {"\ud800": 1}, "damaged name|does not know"),
        ("run.sites[0]", {"a` - at `$.b[9]": 1}, r"run\.sites\[0\] has a field 'a` - at"),
        ("run.sites[0]", {"x" * 10_000: 1}, r"has a field 'x+\.\.\.x+' that"),
        ("run.prediction", 7, r"run\.prediction must be an object, not 7"),
    ],
    ids=["choice", "key", "quotes", "long", "optional"],
)
def test_an_odd_name_is_refused_in_plain_words(path, place, value, reason):
    with pytest.raises(PlanError, match=reason):
        load_trace(edited(path, place, value, WITH_RUN))
