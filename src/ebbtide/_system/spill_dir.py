"""Choosing and checking the folder that holds the spill file."""

import errno
import os
import re
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple, NoReturn

from ebbtide._base import environment
from ebbtide._base.errors import SpillError
from ebbtide._base.sizes import format_size
from ebbtide._system.procfs import ROOT, Mount, read_mounts

_MIN_FREE_BYTES = 1 << 20
# A default folder with less than this is passed over if another has more.
_AMPLE_FREE_BYTES = 4 << 30
_RAM_FILE_SYSTEMS = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs"})
_NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "afs", "lustre", "gpfs", "beegfs", "panfs", "wekafs", "pvfs2"}
    | {"ceph", "ceph-fuse", "glusterfs", "juicefs", "mfs", "sshfs", "s3fs", "gcsfuse", "rclone"}
)
_HOW_TO_CHOOSE = "with --spill-dir, spill_dir= or EBBTIDE_SPILL_DIR"


class _Fault(NamedTuple):
    cause: str
    remedy: str
    errno: int | None


class NoFolder(NamedTuple):
    """None of the default folders will do."""

    reason: str  # With the next step.

    def fail(self) -> NoReturn:
        _fail(self.reason, None)


def resolve_spill_dir(spill_dir: str | os.PathLike[str] | None, *, root: Path = ROOT) -> Path:
    """Return a writable folder on a real disk, as an absolute path, or raise ``SpillError``."""
    folder = find_spill_dir(spill_dir, root=root)
    return folder.fail() if isinstance(folder, NoFolder) else folder


def find_spill_dir(
    spill_dir: str | os.PathLike[str] | None, *, root: Path = ROOT
) -> Path | NoFolder:
    """As ``resolve_spill_dir``, but if no folder is named and none is found, say why."""
    origin = ""
    if spill_dir is None:
        spill_dir, origin = environment.variable("EBBTIDE_SPILL_DIR"), " (from EBBTIDE_SPILL_DIR)"
        if not spill_dir:
            return _default_folder(root)
    name = os.fsdecode(spill_dir)
    if not name:
        _fail(f"the spill folder's name is empty. Name a folder {_HOW_TO_CHOOSE}.", errno.ENOENT)
    folder = _absolute(name)
    if fault := _find_fault(folder, root):
        _fail(
            f"the spill folder {name}{origin} {fault.cause}. {fault.remedy} {_HOW_TO_CHOOSE}.",
            fault.errno,
        )
    return folder


def free_bytes(folder: Path) -> int | None:
    """The space left in ``folder``, or None if its file system doesn't say."""
    info = os.statvfs(folder)
    return info.f_bavail * info.f_frsize if info.f_blocks else None


def network_backing(folder: Path, *, root: Path = ROOT) -> str | None:
    """The kind of network file system that ``folder`` is on, if any."""
    if (mount := _mount_written_to(folder, read_mounts(root))) is None:
        return None
    kind = mount.kind.removeprefix("fuse.")
    names_a_server = re.match(r"[^/]+:/|//[^/]+/", mount.source)
    return kind if kind in _NETWORK_FILE_SYSTEMS or names_a_server else None


def network_warning(folder: Path, kind: str) -> str:
    return (
        f"the spill folder {folder} is on a network file system ({kind}), which is slow, and "
        f"shared with others. Name a folder on a local disk {_HOW_TO_CHOOSE}."
    )


def _default_folder(root: Path) -> Path | NoFolder:
    ample_but_remote = []
    scant: dict[Path, int] = {}
    rejected = []
    for folder in _default_candidates():
        if fault := _find_fault(folder, root):
            rejected.append(f"{folder} {fault.cause}")
        elif (free := free_bytes(folder)) is not None and free < _AMPLE_FREE_BYTES:
            scant[folder] = free
        elif network_backing(folder, root=root):
            ample_but_remote.append(folder)
        else:
            return folder
    if ample_but_remote:
        return ample_but_remote[0]
    if scant:
        return max(scant, key=scant.__getitem__)
    return NoFolder(
        f"found no folder to spill to: {'; '.join(rejected)}. "
        f"Name a writable folder on a disk {_HOW_TO_CHOOSE}."
    )


def _default_candidates() -> list[Path]:
    names = (
        os.environ.get("TMPDIR"),
        "/tmp",
        "/var/tmp",
        os.environ.get("XDG_CACHE_HOME"),
        "~/.cache",
    )
    return list(dict.fromkeys(_absolute(name) for name in names if name))


def _absolute(name: str) -> Path:
    # Unlike Path's methods, these don't raise on a link loop or an unknown home.
    return Path(os.path.realpath(os.path.expanduser(name)))


def _find_fault(folder: Path, root: Path) -> _Fault | None:
    try:
        mode = folder.stat().st_mode
        if not stat.S_ISDIR(mode):
            return _explain(errno.ENOTDIR)
        if os.statvfs(folder).f_flag & os.ST_RDONLY:
            return _explain(errno.EROFS)
        # Root could write here regardless, but the folder's owner has said not to.
        if not mode & 0o222:
            return _explain(errno.EACCES)
        free = free_bytes(folder)
        if free is not None and free < _MIN_FREE_BYTES:
            full = _explain(errno.ENOSPC)
            return full._replace(cause=f"{full.cause} ({format_size(free)} free)")
        if kind := _ram_backing(folder, read_mounts(root)):
            return _Fault(
                f"is in RAM ({kind}), so spilling there would free no memory",
                "Choose a folder on a disk",
                errno.EINVAL,
            )
        # Quotas, access lists and a shortage of inodes only show in a real write.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        return _explain(error.errno)
    return None


def _explain(code: int | None) -> _Fault:
    match code:
        case errno.ENOENT:
            return _Fault("does not exist", "Create it, or choose another", code)
        case errno.ENOTDIR:
            return _Fault("is not a folder", "Choose a folder", code)
        case errno.EROFS:
            return _Fault("is on a read-only file system", "Choose a writable folder", code)
        case errno.EACCES | errno.EPERM:
            return _Fault("is read-only for this user", "Make it writable, or choose another", code)
        case errno.ENOSPC | errno.EDQUOT:
            return _Fault("is full", "Free some space, or choose another", code)
        case _:
            return _Fault(f"can't be used ({os.strerror(code or 0)})", "Choose another", code)


def _ram_backing(folder: Path, mounts: list[Mount]) -> str | None:
    """The kind of RAM disk that ``folder`` is on, if any."""
    if (mount := _mount_written_to(folder, mounts)) is None:
        return None
    if mount.kind in _RAM_FILE_SYSTEMS:
        return mount.kind
    device = re.fullmatch(r"/dev/(z?ram)\d+", mount.source)
    return device[1] if device else None


def _mount_written_to(folder: Path, mounts: list[Mount]) -> Mount | None:
    mount = _mount_of(folder, mounts)
    if mount is not None and mount.kind == "overlay":
        # Writes go to the upper layer. In a container that is a host's path, and unknown to us.
        uppers = [o.removeprefix("upperdir=") for o in mount.options if o.startswith("upperdir=")]
        if uppers and os.path.isdir(uppers[0]):
            return _mount_of(Path(uppers[0]), mounts)
    return mount


def _mount_of(folder: Path, mounts: list[Mount]) -> Mount | None:
    above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount.point)]
    # Of several mounts at one point, max() takes the first here, which is the newest.
    return max(above, key=lambda mount: len(mount.point.parts), default=None)


def _fail(message: str, code: int | None) -> NoReturn:
    raise SpillError(f"ebbtide: {message}", code)
