"""What an adapter is built from and for: our sources, one torch build and one Python ABI."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ebbtide._base.errors import AdapterError

LIBSTDCXX = "libstdc++.so.6"

_OLDEST_TORCH = (2, 11)
_TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so")
_SAMPLE_BYTES = 64 << 10
_SOURCE_SUFFIXES = (".h", ".cpp", ".cmake", "CMakeLists.txt")


class Target(NamedTuple):
    source_dir: Path  # Holds CMakeLists.txt and csrc/.
    editable: bool  # Whether the sources are a checkout, and so likely to change.
    torch_dir: Path
    torch_version: str
    libstdcxx: Path | None = None  # One that it must load beside, besides the compiler's own.

    def fingerprint(self) -> str:
        """Changes whenever the adapter must be rebuilt.

        It depends on contents alone, not on paths or times, so that an adapter stays valid in a
        copied environment or a container image.
        """
        library = [_sample(self.libstdcxx)] if self.libstdcxx else []
        return digest(self.platform_fingerprint(), *library, *self._source_contents())

    def platform_fingerprint(self) -> str:
        """The part of the fingerprint whose change makes every compiled object useless."""
        return digest(
            importlib.machinery.EXTENSION_SUFFIXES[0],
            _libc_version(),
            (self.torch_dir / "version.py").read_bytes(),
            *(_sample(self.torch_dir / "lib" / name) for name in _TORCH_LIBRARIES),
        )

    def _source_contents(self) -> list[str | bytes]:
        paths = [str(self.source_dir / "CMakeLists.txt")]
        for folder, _, names in os.walk(self.source_dir / "csrc"):
            paths += [
                os.path.join(folder, name)
                for name in names
                if name.endswith(_SOURCE_SUFFIXES) and not name.startswith(".")
            ]
        contents: list[str | bytes] = []
        for path in sorted(paths):
            with open(path, "rb") as file:
                contents += [path.removeprefix(str(self.source_dir)), file.read()]
        return contents


def find_target() -> Target:
    """Describe the torch that is imported, or that would be, without importing it."""
    if sys.platform != "linux":
        raise AdapterError(
            f"only Linux is supported, and this is {sys.platform}. "
            "Use a Linux machine, a container or WSL 2."
        )
    torch_dir = _find_torch()
    return Target(*_find_sources(), torch_dir, _supported_version(torch_dir), _own_libstdcxx())


def digest(*parts: str | bytes) -> str:
    state = hashlib.sha256()
    for part in map(os.fsencode, parts):
        state.update(b"%d:" % len(part))
        state.update(part)
    return state.hexdigest()[:24]


def _find_sources() -> tuple[Path, bool]:
    package = Path(__file__).resolve().parents[1]
    for folder, editable in ((package / "_sources", False), (package.parents[1], True)):
        if (folder / "CMakeLists.txt").is_file() and (folder / "csrc").is_dir():
            return folder, editable
    raise AdapterError(f"the C++ sources are missing from {package}. Reinstall ebbtide.")


def _find_torch() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise AdapterError("torch is not installed. Install it with `pip install torch`.")
    folder = Path(spec.origin).parent
    for name in ("version.py", *(f"lib/{library}" for library in _TORCH_LIBRARIES)):
        if not (folder / name).is_file():
            raise AdapterError(
                f"the torch in {folder} has no {name}. Install a complete one with "
                "`pip install --force-reinstall torch`."
            )
    return folder


def _own_libstdcxx() -> Path | None:
    """A conda environment has one, which its Python finds before the system's."""
    path = Path(sys.base_prefix, "lib", LIBSTDCXX)
    return path if path.is_file() else None


def _supported_version(torch_dir: Path) -> str:
    text = (torch_dir / "version.py").read_text()
    match = re.search(r"""^__version__\b.*?["']((\d+)\.(\d+)[^"']*)""", text, re.MULTILINE)
    if match is None or (int(match[2]), int(match[3])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise AdapterError(
            f"torch {oldest} or newer is needed, and {torch_dir} is "
            f"{match[1] if match else 'of an unknown version'}. "
            f"Upgrade it with `pip install 'torch>={oldest}'`."
        )
    return match[1]


def _sample(library: Path) -> bytes:
    """Tell builds of a huge library apart by its two ends: the build id and the section table."""
    with library.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLE_BYTES, 0))
        return b"%d:%b%b" % (size, head, file.read())


def _libc_version() -> str:
    # Machines of different ages may share one home folder, and with it one cache.
    with contextlib.suppress(ValueError, OSError):
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    return ""
