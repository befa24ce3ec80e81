"""The disk fails or the process is killed: no tensor is lost and no file is left."""

import errno
import os
import pickle
import resource
import subprocess
import sys

import pytest
import torch
from support import (
    TESTS,
    MiB,
    assert_bit_identical,
    pattern,
    python_environment,
    run_python,
    swapped_out,
    tight_session,
)

import ebbtide
from ebbtide import _adapter


def test_a_full_disk_raises_and_the_session_goes_on(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with tight_session(spill_dir=tmp_path) as session:
        tensors = []
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (session.stats().spilled_bytes + 64 * MiB, limits[1])
        )
        try:
            with pytest.raises(ebbtide.SpillError) as caught:
                for seed in range(100):
                    tensors.append(pattern(8, seed))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        for seed, tensor in enumerate(tensors):
            assert_bit_identical(tensor, pattern(8, seed))
    assert len(tensors) > 3
    for error in [caught.value, pickle.loads(pickle.dumps(caught.value))]:
        assert isinstance(error, OSError) and error.errno == errno.EFBIG
        assert str(tmp_path) in str(error) and "Free some space" in str(error)


@pytest.mark.parametrize(("call", "code"), [("allocate", errno.ENOSPC), ("write", errno.EIO)])
def test_a_disk_that_fails_is_no_worse_than_none(call, code):
    def program():
        x = leaf = pattern(1).view(512, 512).requires_grad_()
        for _ in range(40):
            x = (x @ x).tanh() / 512
        return torch.autograd.grad(x.sum(), leaf)

    expected, stress = program(), _adapter.load().stress
    with pytest.warns(RuntimeWarning, match="spill file"), tight_session(32 * MiB) as session:
        stress.fail_calls(getattr(stress.Call, call), code, skip=2, count=1 << 30)
        try:
            assert_bit_identical(program(), expected)
        finally:
            stress.stop_failing()
    assert session.stats().recomputed_bytes > 16 * MiB


@pytest.mark.long
@pytest.mark.parametrize("system", ["btrfs", "xfs"])
def test_a_store_to_a_swapped_tensor_survives_a_full_disk(system):
    """On XFS, a clone of the spill file makes each store need new space, as snapshots do."""
    script = f"""
        import glob, os, subprocess, support, torch
        with support.tight_session(128 << 20):
            views = [support.pattern(4, seed).numpy() for seed in range(16)]
            support.squeeze(128 << 20)
            (spill,) = [
                path for path in glob.glob(f"/proc/{{os.getpid()}}/fd/*")
                if os.path.realpath(path).startswith(os.getcwd())
            ]
            if {system == "xfs"}:
                subprocess.run(["cp", "--reflink=always", spill, "clone"], check=True)
            subprocess.run("cat /dev/zero > log; sync -f .; cat /dev/zero >> log", shell=True)
            for lap in range(2):
                for view in views:
                    view[:] = lap
            assert all(view.min() == view.max() == 1 for view in views)
    """
    on_system = [TESTS.parent / "scripts/on-system", "--size", "500M", "--cd", system]
    result = run_python(script, before=on_system, check=False)
    if result.returncode == 77:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr


def test_a_session_refuses_a_folder_that_is_missing_or_in_ram(tmp_path):
    with pytest.raises(ebbtide.SpillError, match="missing"):
        ebbtide.Session(spill_dir=tmp_path / "missing")
    with pytest.raises(ebbtide.SpillError, match="RAM"):
        ebbtide.Session(spill_dir="/dev/shm")


SWAP_AND_WAIT = """
import sys, support
with support.tight_session(spill_dir=sys.argv[1]):
    tensor = support.pattern(seed=1)
    support.swapped_out(tensor)
    print("swapped", flush=True)
    while True:
        support.squeeze()
"""


@pytest.mark.parametrize("disabled", ["", "tmpfile"])
def test_two_processes_share_a_folder_and_one_is_killed(disabled, tmp_path):
    environment = python_environment(EBBTIDE_DISABLE=disabled)
    command = [sys.executable, "-c", SWAP_AND_WAIT, tmp_path]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as other:
        try:
            assert other.stdout.readline() == "swapped\n"
            with tight_session(spill_dir=tmp_path):
                tensor = pattern(seed=2)
                swapped_out(tensor)
                other.kill()
                other.wait()
                assert_bit_identical(tensor, pattern(seed=2))
        finally:
            other.kill()
    assert not os.listdir(tmp_path)
