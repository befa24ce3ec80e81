"""An accelerator needs a spill folder only for what the host has no room for."""

import pytest
import rig
import torch
from rig import DEVICE, UNIT

import ebbtide
from ebbtide._system import disk, spill_dir
from ebbtide._system.options import Options
from ebbtide.cli import doctor
from ebbtide.cli._arguments import check_spill_dir

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def no_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("EBBTIDE_SPILL_DIR", raising=False)
    monkeypatch.setattr(spill_dir, "_default_candidates", lambda: [tmp_path / "absent"])


def more_than_fits():
    tensors = [rig.pattern(seed=seed).to(DEVICE) for seed in range(16)]
    return [each[:64].cpu() for each in tensors]


def test_with_no_folder_the_host_serves(no_folder):
    stats = rig.check_against_stock(more_than_fits)
    assert stats.host_written_bytes > 0


def test_a_full_host_then_says_how_to_get_a_disk(no_folder):
    advice = "(?s)host or disk budget.*absent does not exist.*--spill-dir"
    with pytest.raises(ebbtide.BudgetError, match=advice), rig.tight_session(host_budget=UNIT):
        more_than_fits()


@pytest.mark.parametrize(
    "options", [{"device": "cpu"}, {"disk_budget": "1GiB"}, {"spill_dir": "absent"}], ids=str
)
def test_a_disk_that_is_needed_or_asked_for_must_be_there(no_folder, options):
    with pytest.raises(ebbtide.SpillError, match="does not exist"):
        ebbtide.Session(**options)


def test_the_commands_need_no_folder_either(no_folder, capsys):
    assert check_spill_dir(Options({}, "")) is None
    assert doctor.main([]) == 0
    assert "only the host" in capsys.readouterr().out


def test_a_network_folder_is_a_warning_once_it_is_written_to(monkeypatch):
    monkeypatch.setattr(disk, "network_backing", lambda _: "nfs")
    with rig.tight_session():
        more_than_fits()
    with pytest.warns(RuntimeWarning, match="nfs"), rig.tight_session(host_budget=UNIT) as session:
        more_than_fits()
        torch.accelerator.synchronize()
    assert session.stats().written_bytes > 0
