"""``ebbtide report``. The page is opened in a real browser."""

import dataclasses
import itertools
import json
import shutil

import pytest
from long_trace import repeated
from models import Scored, mlp, noise
from recorded import record, record_family
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from support import TESTS, MiB
from torch import nn

from ebbtide import planning
from ebbtide._report.step import KINDS, Step
from ebbtide._trace.file import write_trace
from ebbtide.cli import main

SAMPLES = TESTS / "traces"
HOSTILE = "</script><b>"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    # Chromium's own sandbox does not start for root.
    for flag in (
        "headless",
        "no-sandbox",
        "window-size=1300,1700",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    driver = shutil.which("chromedriver")
    assert driver, "these tests need Chromium: run scripts/require chromedriver"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture
def show(browser, tmp_path):
    def show(trace):
        page = tmp_path / "page.html"
        assert main(["report", str(trace), "-o", str(page)]) == 0
        browser.get(page.as_uri())
        WebDriverWait(browser, 60).until(lambda _: browser.find_elements(By.CLASS_NAME, "drawn"))
        return browser.find_element(By.TAG_NAME, "body").text

    yield show
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture(scope="module")
def perceptron(tmp_path_factory):
    path = tmp_path_factory.mktemp("perceptron") / "step.json"
    model = Scored(nn.Sequential())
    model.body.add_module(HOSTILE, mlp(256, 1024, 8))
    record(path, model, noise(1024, 256), recompute=False)
    return path


def plotted(browser, name, field):
    script = "return timeline.data.find((each) => each.name === arguments[0])[arguments[1]]"
    return browser.execute_script(script, name, field)


def lanes_area(browser):
    return browser.find_element(By.CSS_SELECTOR, "#timeline .nsewdrag[data-subplot=xy2]")


@pytest.mark.parametrize("family", ["llama", "convolutional"])
def test_the_page_shows_a_real_step(family, show, browser, tmp_path):
    saved, counters = record_family(tmp_path / "step.json", family)
    text = show(tmp_path / "step.json")
    for phrase in ("smallest workable budget", "activations", "Scored.body", "plotly.js"):
        assert phrase in text
    assert "swapped" in text or "recomputed" in text
    budget = saved.budget_bytes / MiB
    assert plotted(browser, "budget", "y") == [budget, budget]
    assert max(plotted(browser, "with no budget", "y")) > budget
    bands = [plotted(browser, name, "y") for name in ("unmanaged", *KINDS)]
    assert 0.9 * budget < max(map(sum, zip(*bands, strict=True))) <= budget
    assert bool(plotted(browser, "replay", "x")) == (counters.recomputed_bytes > 0)
    assert bool(plotted(browser, "write", "x")) == (counters.swapped_out_bytes > 0)
    assert len(browser.execute_script("return curve.data[0].x")) > 3
    assert "Permission is hereby granted" in browser.page_source


def test_a_module_named_like_markup_appears_as_text(perceptron, show, browser):
    assert f"Scored.body.{HOSTILE}.0" in show(perceptron)
    area = lanes_area(browser)
    for offset in range(-area.rect["width"] // 2 + 30, 0, 7):
        webdriver.ActionChains(browser).move_to_element_with_offset(
            area, offset, -0.4 * area.rect["height"]
        ).perform()
        if HOSTILE in browser.find_element(By.CSS_SELECTOR, "#timeline .hoverlayer").text:
            break
    else:
        pytest.fail("no operator's label names its module")
    assert browser.find_elements(By.TAG_NAME, "b") == []


@pytest.mark.long
def test_a_long_step_is_drawn_coarsely_and_zooming_brings_out_its_operators(
    show, browser, tmp_path
):
    saved = repeated(planning.load_trace(SAMPLES / "version-1-run.json"), 100_000)
    write_trace(tmp_path / "long.json", saved)
    assert f"{len(saved.trace.operators):,} operators" in show(tmp_path / "long.json")
    whole = browser.execute_script("return timeline.layout.xaxis.range")
    assert 100 < len(plotted(browser, "compute", "x")) < 1500
    for _ in range(3):
        before = plotted(browser, "compute", "base")
        drag = webdriver.ActionChains(browser).move_to_element(lanes_area(browser))
        drag.click_and_hold().move_by_offset(30, 0).move_by_offset(30, 0).release().perform()
        WebDriverWait(browser, 30).until(
            lambda _, old=before: plotted(browser, "compute", "base") != old
        )
    assert all(each.startswith("aten::") for each in plotted(browser, "compute", "hovertext")[:1])

    def a_double_click_resets(_):  # A starved browser takes it for two clicks.
        gesture = webdriver.ActionChains(browser).pause(0.5).double_click(lanes_area(browser))
        gesture.pause(1).perform()
        return browser.execute_script("return timeline.layout.xaxis.range") == whole

    WebDriverWait(browser, 60).until(a_double_click_resets)


def test_a_trace_with_no_run_or_no_operators_still_has_a_page(show, tmp_path):
    assert "does not say what happened" in show(SAMPLES / "version-1.json")
    saved = planning.load_trace(SAMPLES / "version-1.json")
    empty = dataclasses.replace(saved, trace=planning.Trace(operators=(), storages=()))
    write_trace(tmp_path / "empty.json", empty)
    assert "0 operators" in show(tmp_path / "empty.json")


def test_storages_are_sorted_into_their_kinds(perceptron):
    step = Step(planning.load_trace(perceptron))
    lasting = dict.fromkeys(KINDS, 0)
    # The trace also has what earlier tests have left alive.
    used = {at for each in step.operators for at in (*each.reads, *each.writes, *each.creates)}
    for at in used:
        storage = step.storages[at]
        lasting[KINDS[step.kinds[at]]] += storage.size if storage.freed is None else 0
    # A weight from before the session is managed but for its partial pages.
    assert [round(lasting[kind] / MiB) for kind in KINDS] == [16, 32, 16, 0, 0]


def test_the_kinds_add_up_to_what_the_engine_counted(perceptron):
    saved = planning.load_trace(perceptron)
    totals = map(sum, zip(*Step(saved).resident_by_kind(), strict=True))
    errors = [
        abs(total + operator.fixed_bytes + saved.run.overhead_bytes - run.allocated_bytes)
        for total, operator, run in zip(
            totals, saved.trace.operators, saved.run.operators, strict=True
        )
    ]
    # The engine notices that a write has ended only at the next operator.
    assert sorted(errors)[len(errors) // 2] < 3 * MiB


def test_the_timeline_has_every_operator_and_byte_and_no_overlap(perceptron):
    saved = planning.load_trace(perceptron)
    assert main(["report", str(perceptron), "--perfetto"]) == 0
    events = json.loads(perceptron.with_name("step.perfetto.json").read_text())["traceEvents"]
    tracks = {
        track["args"]["name"]: [e for e in events if e["ph"] == "X" and e["tid"] == track["tid"]]
        for track in events
        if track["name"] == "thread_name"
    }
    assert [each["name"] for each in tracks["compute"]] == [o.name for o in saved.trace.operators]
    for name in ("swap_out", "swap_in"):
        moved = sum(event.size for event in saved.run.events if event.activity == name)
        assert sum(each["args"]["bytes"] for each in tracks[name]) == moved > 0
    for slices in tracks.values():
        for first, second in itertools.pairwise(slices):
            assert 0 <= first["ts"] + first["dur"] <= second["ts"] + 0.01


@pytest.mark.parametrize("command", ["report", "plan"])
def test_a_bad_trace_gets_a_message_and_no_output(command, tmp_path, capsys):
    document = json.loads((SAMPLES / "version-1-run.json").read_text())
    document["trace"]["operators"][2]["reads"] = [10**6]
    (path := tmp_path / "step.json").write_text(json.dumps(document))
    for name, reason in [(path, "inconsistent: operator 2"), (tmp_path / "gone", "No such file")]:
        assert main([command, str(name)]) == 1
        assert reason in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def test_the_page_never_replaces_its_trace(tmp_path, capsys):
    shutil.copy(SAMPLES / "version-1.json", path := tmp_path / "step.html")
    with pytest.raises(SystemExit):
        main(["report", str(path)])
    assert "would replace the trace" in capsys.readouterr().err
