"""The benchmark that `make gpu-check` runs, on a small model whose bits are computed."""

import rig
from rig import sim

import ebbtide
from benchmarks import accelerator


@rig.simulated
def test_it_compares_every_case_and_saves_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerator, "WARMUP_STEPS", 1)
    rig.configure(schedule="timed", link_bandwidth=2e9)
    shape = {"layers": 8, "width": 128, "heads": 2, "hidden": 256, "words": 128}
    bench = accelerator.Bench(
        shape=shape,
        batch=8,
        length=128,
        probe_bytes=1 << 20,
        steps=1,
        clock=sim.now,
        simulated=False,
    )
    report, kept = accelerator.measure(bench, tmp_path / "trace.json")
    assert kept
    # save_on_cpu makes what it saves contiguous, which changes a product's bits on some processors.
    rows = [row for row in report.splitlines() if "save_on_cpu" not in row]
    assert sum("| yes " in row for row in rows) == 6
    assert "save_on_cpu" in report
    assert ebbtide.planning.load_trace(tmp_path / "trace.json").device == str(rig.DEVICE)
