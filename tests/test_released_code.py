"""When memory is short, the libraries' unused code gives its room to tensors."""

import json

import pytest
from support import MiB, run_python

from ebbtide import planning
from ebbtide._trace.forecast import Forecaster

PROGRAM = """
    import ctypes, json, torch, ebbtide
    from support import MiB, budget_with_room, pattern, reset_kernel_peak, status_bytes

    def total(count):
        tensors = [pattern(8, seed) for seed in range(count)]
        return [tensor.sum().item() for tensor in tensors], session.stats().resident_bytes

    def code():
        return status_bytes("RssFile")

    budget = budget_with_room(64 * MiB)
    session = ebbtide.Session(budget)
"""


def run(rest, disabled=""):
    return json.loads(run_python(PROGRAM + rest, EBBTIDE_DISABLE=disabled).stdout)


@pytest.mark.parametrize(("count", "released"), [(16, False), (96, True)])
def test_code_leaves_only_when_much_else_has(count, released):
    seen = run(f"""
    expected = [pattern(8, seed).sum().item() for seed in range({count})]
    before = code()
    with session:
        sums, resident = total({count})
        gained, peak = before - code(), status_bytes("VmHWM")
    print(json.dumps([sums == expected, budget - peak, gained, resident]))
    """)
    identical, spare, gained, resident = seen
    assert identical
    assert spare >= 0
    assert (gained > 40 * MiB) == released
    assert (resident > 96 * MiB) == released


@pytest.mark.parametrize("disabled", ["", "code_release"])
def test_code_leaves_before_an_operator_is_refused(disabled):
    rest = """
    largest = lambda: (pattern(72).view(-1, 1024) @ torch.ones(1024, 1)).max().item()
    expected = largest()
    reset_kernel_peak()
    with session:
        try:
            identical = largest() == expected
        except ebbtide.BudgetError:
            identical = None
        print(json.dumps([identical, budget - status_bytes("VmHWM")]))
    """
    identical, spare = run(rest, disabled)
    assert identical is (None if disabled else True)
    assert spare >= 0


@pytest.mark.long
def test_a_refusal_names_a_budget_that_needs_no_release():
    needed = run("""
    with session:
        total(96)
        try:
            torch.ones(600 * MiB, dtype=torch.uint8)
        except ebbtide.BudgetError as error:
            print(error.needed_bytes - budget)
    """)
    assert run(f"""
    with ebbtide.Session(budget + {needed}):
        print(torch.ones(600 * MiB, dtype=torch.uint8)[-1].item())
    """)


def test_a_patched_page_of_a_library_keeps_its_patch():
    assert (
        run("""
    libc = ctypes.CDLL(None)
    line = next(line for line in open("/proc/self/maps") if "libtorch_cpu" in line)
    page = int(line.split("-")[0], 16)
    # The file starts with its ELF header, in which this byte is padding.
    byte = ctypes.c_uint8.from_address(page + 15)
    for access in (7, 5):
        assert libc.mprotect(ctypes.c_void_p(page), 1, access) == 0
        if access == 7:
            byte.value = 42
    before = code()
    with session:
        total(96)
        assert code() < before
    print(byte.value)
    """)
        == 42
    )


def test_a_forecast_counts_the_code_where_a_session_would_not_release_it(tmp_path):
    stock_overhead, swapped = run(f"""
    with session:
        overhead = sum(session.stats().unmanaged_bytes.values())
        for _ in range(3):
            total(96)
            session.step()
        session.save_trace({str(tmp_path / "step.json")!r})
    print([overhead, session.stats().last_step.swapped_out_bytes])
    """)
    saved = planning.load_trace(tmp_path / "step.json")
    assert saved.run.released_code_bytes > 40 * MiB
    forecaster = Forecaster(saved)
    assert forecaster.overhead == pytest.approx(stock_overhead, abs=24 * MiB)
    [forecast] = forecaster.predict([saved.budget_bytes], saved.limits, 0)
    assert forecast.swapped_bytes == pytest.approx(swapped, rel=0.1)
