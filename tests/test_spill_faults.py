"""The disk fails or the process is killed: no tensor is lost and no file is left."""

import errno
import os
import pickle
import resource
import subprocess
import sys

import pytest
from support import (
    MiB,
    assert_bit_identical,
    pattern,
    python_environment,
    swapped_out,
    tight_session,
)

import ebbtide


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
