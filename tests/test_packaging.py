"""Installs ebbtide into fresh environments outside the checkout, and trains with it there.

Nothing is downloaded: each environment borrows torch and the build tools from the present one.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from commands import child_environment

pytestmark = pytest.mark.packaging

CHECKOUT = Path(__file__).resolve().parents[1]
PROJECT_FILES = ("pyproject.toml", "README.md", "CMakeLists.txt", ".gitignore", "csrc", "src")

TRAIN = """
import hashlib, re, sys
import torch

def status(field):
    with open("/proc/self/status") as file:
        return int(re.search(field + r":\\s*(\\d+)", file.read())[1]) << 10

torch.manual_seed(0)
layers = [m for _ in range(24) for m in (torch.nn.Linear(32, 32), torch.nn.Tanh())]
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters())
idle = status("VmRSS")
for _ in range(3):
    model(torch.randn(262144, 32)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
weights = repr([parameter.tolist() for parameter in model.parameters()])
print(hashlib.sha256(weights.encode()).hexdigest(), idle, status("VmHWM"))
"""


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in child_environment().items() if name != "PYTHONPATH"}
    # A borrowed package's programs, such as ninja, are not in the new environment's bin.
    inherited["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    (folder / "train.py").write_text(TRAIN)
    return folder


@pytest.fixture(scope="module")
def repository(work):
    """A git repository of the working tree as it is now, uncommitted changes included."""
    folder = work / "repository"
    folder.mkdir()
    for name in PROJECT_FILES:
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(work, repository):
    """Built by way of the source distribution, which proves that one complete too."""
    run(sys.executable, "-m", "build", "--no-isolation", "-o", "dist", repository, cwd=work)
    (path,) = work.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def stock(work):
    weights, idle, peak = run(sys.executable, "train.py", cwd=work).stdout.split()
    return weights, int(idle), int(peak)


def install(requirement, folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    # A borrowed folder's own .pth files aren't read, so the checkout stays out of sight.
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    python = folder / "bin/python"
    offline = ("--no-index", "--no-build-isolation", "--no-deps", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, requirement, cwd=folder)
    where = run(python, "-c", "import ebbtide; print(ebbtide.__file__)", cwd=folder).stdout
    assert where.startswith(str(packages))
    return folder / "bin/ebbtide"


def test_the_wheel_ships_the_sources_and_no_binary(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = {path.relative_to(CHECKOUT) for path in CHECKOUT.glob("csrc/**/*.*")}
    assert {f"ebbtide/_sources/{path}" for path in sources} <= names
    assert {"ebbtide/py.typed", "ebbtide/_engine.pyi", "ebbtide/_sources/CMakeLists.txt"} <= names
    assert wheel.name.endswith("-py3-none-any.whl")
    assert not any(name.endswith((".so", ".pyc")) for name in names)


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_a_fresh_install_trains_identically_in_less_memory(origin, wheel, repository, work, stock):
    requirement = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    command = install(requirement, work / origin)
    expected_weights, idle, stock_peak = stock
    budget = idle + (stock_peak - idle) // 2

    # The cache starts empty, so whichever install runs first compiles the shipped sources.
    cache = str(work / "cache")
    result = run(
        command, "run", f"--budget={budget}", "train.py", cwd=work, EBBTIDE_CACHE_DIR=cache
    )

    weights, _, peak = result.stdout.split()
    assert weights == expected_weights
    assert int(peak) <= budget < stock_peak
    assert len(list(work.glob("cache/adapter-*.so"))) == 1
