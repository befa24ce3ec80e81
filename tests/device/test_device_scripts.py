"""Unmodified scripts under `ebbtide run`, at half of stock's peak."""

from pathlib import Path

import pytest
import rig

SCRIPT = Path(__file__).with_name("scripts") / "plain_loops.py"


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "expandable"), [("eager_attention", True), ("compiled", False)], ids=str
)
def test_a_script_gives_stocks_losses_in_half_the_memory(name, expandable):
    def run(*before):
        variables = {"PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}"}
        result = rig.run_command(*before, SCRIPT, name, variables=variables, hollow=True)
        *losses, peak = result.stdout.split()
        return losses, int(peak)

    expected, need = run()
    losses, peak = run("-m", "ebbtide", "run", "--budget", f"{need // 2}B")
    assert len(set(expected)) == 4
    assert losses == expected
    assert peak <= need // 2
