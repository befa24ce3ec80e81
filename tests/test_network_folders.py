"""A spill folder on a network file system is avoided if it can be, and else announced."""

import os
from pathlib import Path, PurePosixPath

import pytest

import ebbtide
from ebbtide._system import spill_dir
from ebbtide._system.procfs import Mount
from ebbtide.cli import doctor


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes `tmp_path`, which is also $TMPDIR, the one mount on a roomy local disk."""
    monkeypatch.delenv("EBBTIDE_SPILL_DIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(spill_dir, "free_bytes", lambda _: 1 << 40)

    def run(kind, source):
        root = PurePosixPath("/")
        table = [Mount(root, root, "ext4", "/dev/sda", ()), Mount(root, tmp_path, kind, source, ())]
        monkeypatch.setattr(spill_dir, "read_mounts", lambda _: table)

    return run


@pytest.mark.parametrize(
    ("kind", "source", "name"),
    [
        ("nfs4", "files:/home", "nfs4"),
        ("lustre", "10.0.0.1@o2ib:/scratch", "lustre"),
        ("gpfs", "fs1", "gpfs"),
        ("cifs", "//files/share", "cifs"),
        ("fuse.gcsfuse", "bucket", "gcsfuse"),
        ("vendorfs", "files:/data", "vendorfs"),
    ],
)
def test_a_session_warns_of_a_network_folder(mount, tmp_path, kind, source, name):
    mount(kind, source)
    with pytest.warns(RuntimeWarning, match=rf"network file system \({name}\).*--spill-dir"):
        ebbtide.Session(device="cpu", spill_dir=tmp_path).close()


@pytest.mark.parametrize(("kind", "source"), [("xfs", "/dev/nvme0n1"), ("zfs", "tank/scratch")])
def test_a_local_folder_is_not_taken_for_one(mount, tmp_path, kind, source):
    mount(kind, source)
    assert spill_dir.network_backing(tmp_path) is None
    assert spill_dir.resolve_spill_dir(None) == tmp_path


def test_the_default_is_on_the_network_only_if_no_local_disk_has_room(mount, tmp_path, monkeypatch):
    mount("nfs", "files:/home")
    assert spill_dir.resolve_spill_dir(None) == Path(os.path.realpath("/tmp"))
    monkeypatch.setattr(spill_dir, "free_bytes", lambda at: 1 << (40 if at == tmp_path else 28))
    assert spill_dir.resolve_spill_dir(None) == tmp_path


def test_doctor_points_it_out(mount, tmp_path, monkeypatch, capsys):
    mount("nfs", "files:/home")
    monkeypatch.setattr(doctor, "_PROBE_BYTES", 4 << 20)
    assert doctor.main(["--spill-dir", str(tmp_path)]) == 0
    assert "network file system (nfs)" in capsys.readouterr().out
