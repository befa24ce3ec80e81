import errno
import os
import tempfile
from pathlib import Path

import pytest

from ebbtide import SpillError
from ebbtide._system.spill_dir import resolve_spill_dir


@pytest.fixture(autouse=True)
def _no_configured_folder(monkeypatch):
    monkeypatch.delenv("EBBTIDE_SPILL_DIR", raising=False)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "spill here"
    path.mkdir()
    return path


@pytest.fixture
def resolve(tmp_path):
    """Resolves with a disk at / and the given (point, kind, source, options) mounts."""

    def run(spill_dir, *mounts):
        table = tmp_path / "root/proc/self/mountinfo"
        table.parent.mkdir(parents=True, exist_ok=True)
        with table.open("w") as file:
            for point, *rest in [("/", "ext4", "/dev/sda", "rw"), *mounts]:
                print("2 1 0:1 /", str(point).replace(" ", r"\040"), "rw -", *rest, file=file)
        return resolve_spill_dir(spill_dir, root=tmp_path / "root")

    return run


def in_ram(point):
    return (point, "tmpfs", "tmpfs", "rw")


def fake_statvfs(monkeypatch, free=lambda path: 1 << 40, flags=0):
    def statvfs(path):
        return os.statvfs_result((1, 1, 1 << 40, free(path), free(path), 9, 9, 9, flags, 255))

    monkeypatch.setattr(os, "statvfs", statvfs)


def assert_refused(resolve, folder, cause, code, *mounts):
    with pytest.raises(SpillError, match=cause) as caught:
        resolve(folder, *mounts)
    assert str(folder) in str(caught.value)
    assert "--spill-dir" in str(caught.value)
    assert caught.value.errno == code


def test_a_good_folder_is_made_absolute_and_left_empty(resolve, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert resolve(folder.name) == folder
    assert list(folder.iterdir()) == []


def test_an_argument_outranks_the_variable(resolve, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SPILL_DIR", str(folder))
    assert resolve(None) == folder
    assert resolve(tmp_path) == tmp_path


@pytest.mark.parametrize("form", ['"{}"', "'{}'", "{}\r"])
def test_the_variable_may_come_from_an_env_file(resolve, folder, monkeypatch, form):
    monkeypatch.setenv("EBBTIDE_SPILL_DIR", form.format(folder))
    assert resolve(None) == folder


def test_a_bad_variable_is_named_and_not_passed_over(resolve, folder, monkeypatch):
    monkeypatch.setenv("EBBTIDE_SPILL_DIR", str(folder / "gone"))
    with pytest.raises(SpillError, match=r"\(from EBBTIDE_SPILL_DIR\) does not exist"):
        resolve(None)


def test_a_missing_folder_is_refused(resolve, folder):
    assert_refused(resolve, folder / "gone", "does not exist. Create it", errno.ENOENT)


def test_an_empty_name_is_not_the_current_folder(resolve):
    assert_refused(resolve, "", "name is empty", errno.ENOENT)


def test_a_file_is_refused(resolve, folder):
    (folder / "file").touch()
    assert_refused(resolve, folder / "file", "not a folder", errno.ENOTDIR)


def test_a_read_only_folder_is_refused_even_for_root(resolve, folder):
    folder.chmod(0o555)
    assert_refused(resolve, folder, "read-only", errno.EACCES)


def test_a_read_only_mount_is_refused(resolve, folder, monkeypatch):
    fake_statvfs(monkeypatch, flags=os.ST_RDONLY)
    assert_refused(resolve, folder, "read-only file system", errno.EROFS)


def test_a_full_disk_is_refused(resolve, folder, monkeypatch):
    fake_statvfs(monkeypatch, free=lambda path: 4096)
    assert_refused(resolve, folder, r"is full \(4.00 KiB free\)", errno.ENOSPC)


def test_an_exhausted_quota_is_refused(resolve, folder, monkeypatch):
    def over_quota(**options):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(tempfile, "TemporaryFile", over_quota)
    assert_refused(resolve, folder, "is full", errno.EDQUOT)


@pytest.mark.parametrize(
    ("kind", "source", "name"),
    [("tmpfs", "shm", "tmpfs"), ("ramfs", "none", "ramfs"), ("ext4", "/dev/zram0", "zram")],
)
def test_a_folder_in_ram_is_refused(resolve, folder, kind, source, name):
    mount = (folder, kind, source, "rw")
    assert_refused(resolve, folder, rf"in RAM \({name}\)", errno.EINVAL, mount)


def test_a_link_into_ram_is_refused(resolve, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    assert_refused(resolve, tmp_path / "link", "in RAM", errno.EINVAL, in_ram(folder))


def test_an_overlay_that_writes_to_ram_is_refused(resolve, folder, tmp_path):
    upper = tmp_path / "upper"
    upper.mkdir()
    overlay = (folder, "overlay", "overlay", f"rw,upperdir={upper}")
    assert resolve(folder, overlay) == folder
    assert_refused(resolve, folder, "in RAM", errno.EINVAL, overlay, in_ram(upper))


def test_a_disk_mounted_over_ram_is_accepted(resolve, folder):
    assert resolve(folder, in_ram(folder), (folder, "xfs", "/dev/sdb", "rw")) == folder


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_real_shared_memory_is_refused():
    with pytest.raises(SpillError, match="in RAM"):
        resolve_spill_dir("/dev/shm")


def test_the_default_passes_over_folders_in_ram(resolve, folder, monkeypatch):
    fake_statvfs(monkeypatch)
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    disk = (folder, "xfs", "/dev/sdb", "rw")
    assert resolve(None, in_ram("/tmp"), in_ram("/var/tmp"), disk) == folder


def test_the_default_passes_over_a_nearly_full_disk(resolve, folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder))
    fake_statvfs(monkeypatch)
    assert resolve(None) == folder
    fake_statvfs(monkeypatch, free=lambda path: 1 << 24 if path == folder else 1 << 30)
    assert resolve(None) == Path("/tmp").resolve()


def test_with_no_disk_at_all_each_candidate_is_explained(resolve):
    with pytest.raises(SpillError, match=r"no folder to spill to: .*/var/tmp is in RAM"):
        resolve(None, in_ram("/"))
