"""Two real processes on gloo, over loopback."""

import re

import pytest
import runs
from runs import EXAMPLES, TORCHRUN, check_example, launch
from support import assert_bit_identical

from ebbtide._base.sizes import parse_size
from ebbtide._system.limits import total_bytes

FURTHER_KINDS = [
    pytest.param(kind, marks=pytest.mark.examples)
    for kind in ("ddp", "tensor", "1f1b", "interleaved")
]


@pytest.mark.parametrize("kind", ["fsdp", *FURTHER_KINDS])
def test_each_kind_of_parallelism_fits(tmp_path, kind):
    check_example(tmp_path, "ranks.py", kind, before=TORCHRUN)


def with_budgets(folder, budgets, **options):
    (script := folder / "each.py").write_text(
        "import os, sys\n"
        f"budget = {budgets!r}[int(os.environ['RANK'])]\n"
        f"options = [f'--budget={{budget}}', '--spill-dir', {str(folder / 'spill')!r}]\n"
        "command = [sys.executable, '-m', 'ebbtide', 'run', *options, *sys.argv[1:]]\n"
        "os.execv(sys.executable, command)"
    )
    (folder / "spill").mkdir(exist_ok=True)
    return launch(*TORCHRUN, script, EXAMPLES / "ranks.py", folder / "ours", "fsdp", **options)


@pytest.mark.examples
def test_ranks_with_different_budgets_share_a_folder_and_one_error_ends_the_job(tmp_path):
    stock = launch(*TORCHRUN, EXAMPLES / "ranks.py", tmp_path / "stock", "fsdp")
    ours = with_budgets(tmp_path, [runs.budget_for(stock), "auto"])
    assert_bit_identical(runs.saved(tmp_path / "ours"), runs.saved(tmp_path / "stock"))
    assert sorted(size > 0 for size in runs.totals(ours, "swapped out")) == [False, True]
    budgets = re.findall(r"budget ([\d.]+ \w+) +total", ours.errors)
    assert len(budgets) == 2 and max(map(parse_size, budgets)) < total_bytes() * 0.55

    fixed = max(map(parse_size, re.findall(r"unmanaged: ([\d.]+ \w+) \(code", ours.errors)))
    # Released code would make room for the job in this budget.
    failed = with_budgets(tmp_path, ["auto", fixed], check=False, EBBTIDE_DISABLE="code_release")
    assert failed.code != 0
    assert re.search(r"ebbtide: a RAM budget of .* is too small", failed.errors)
    assert not any((tmp_path / "spill").iterdir())
