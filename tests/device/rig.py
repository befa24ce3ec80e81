"""The device under test: the machine's accelerator if EBBTIDE_TEST_HARDWARE is set, else the
emulated CUDA. Sizes suit torch's CUDA allocator, whose segments take up to 20 MiB."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap

import pytest
import simulator

HARDWARE = bool(os.environ.get("EBBTIDE_TEST_HARDWARE"))
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
os.environ["USE_HUB_KERNELS"] = "0"  # transformers would download them.
sim = None if HARDWARE else simulator.start_cuda(devices=3)

import torch  # noqa: E402
from support import MiB, assert_bit_identical, evicted_bytes, python_environment  # noqa: E402

import ebbtide  # noqa: E402

UNIT = 16 * MiB
ROOM = 6 * UNIT
DEVICE = torch.device(torch.accelerator.current_accelerator(check_available=True).type, 0)
DEVICES = [torch.device(DEVICE.type, index) for index in range(torch.accelerator.device_count())]

torch.use_deterministic_algorithms(True)
# Filling would add an operator to every allocation.
torch.utils.deterministic.fill_uninitialized_memory = False
if not HARDWARE:
    torch.set_num_threads(1)

simulated = pytest.mark.skipif(HARDWARE, reason="only the emulator can show this")
# On the emulator, tensors over 1 MiB then hold a hash of how they were made in place of values,
# which is far faster. They compare with each other but not with the CPU's, and can't use the disk.
hollow = pytest.mark.hollow


def configure(**options):
    """Starts the emulator afresh, in the mode that the test is marked with."""
    if sim is not None:
        sim.configure(**{"hollow": sim.hollow, **options})


def run_command(*arguments, cwd=None, check=True, variables=None, **settings):
    """Runs Python in a fresh process on the device. The settings are `simulator.environment`'s."""
    device = {} if HARDWARE else simulator.environment(**settings)
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=python_environment(**{**device, **(variables or {})}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0 or not check, result.stderr
    return result


def run_python(source, **options):
    return run_command("-c", textwrap.dedent(source), **options)


def warm_up(device=DEVICE):
    """Makes the libraries take their workspaces, which no budget can move."""
    weight = torch.ones(64, 64, device=device, requires_grad=True)
    torch.nn.functional.linear(weight, weight, weight[0]).sum().backward()


def reserved_at_rest(device=DEVICE):
    gc.collect()
    torch.accelerator.synchronize(device)
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats(device)
    return torch.accelerator.memory_reserved(device)


@contextlib.contextmanager
def tight_session(room=ROOM, *, must_evict=True, **options):
    """Also checks that the allocator saw the budget hold, and that memory was given up."""
    budget = reserved_at_rest() + room
    with contextlib.closing(ebbtide.Session(budget, **options)) as session:
        with session:
            yield session
            assert torch.accelerator.max_memory_reserved() <= budget
        assert session.stats().over_budget_bytes == 0
        assert evicted_bytes(session.stats()) > 0 or not must_evict


def on_cpu(value):
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return [on_cpu(item) for item in value] if isinstance(value, list | tuple) else value


def run(program):
    """Returns what the program gives and the random state that it leaves, on the CPU."""
    torch.manual_seed(0)
    return on_cpu(program()), torch.get_device_module(DEVICE).get_rng_state()


def check_against_stock(program, room=ROOM, **options):
    """Runs `program` with no session and then in a tight one. Returns the statistics."""
    expected = run(program)
    # Autograd's thread may still hold the graph, whose memory would become room in the session.
    warm_up()
    with tight_session(room, **options) as session:
        actual = run(program)
    assert_bit_identical(actual, expected)
    return session.stats()


def pattern(units=0.5, seed=0):
    """Values on the CPU."""
    return torch.rand(int(units * UNIT) // 4, generator=torch.Generator().manual_seed(seed))


def squeeze(room=ROOM):
    """Pushes every idle tensor out, by using newer ones that more than fill the room."""
    newer = [torch.zeros(UNIT // 8, device=DEVICE) for _ in range(3 * room // UNIT)]
    del newer
