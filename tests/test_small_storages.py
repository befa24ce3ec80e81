"""An unrolled LSTM, whose memory is thousands of small tensors, at a quarter of that memory."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
from support import MiB, run_python, status_bytes

import ebbtide

BATCH, WIDTH, LENGTH = 1024, 32, 500
# A position keeps five storages: its gates, of 512 KiB, and four of 128 KiB.
MEAN_STORAGE = MiB // 5


def system_calls(thread, field):
    """Of one of the engine's threads, because the others read /proc all the time."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().strip() == thread:
                words = (task / "io").read_text().split()
                return int(words[words.index(f"{field}:") + 1])
    return 0


def train(room=None):
    """Prints what happened. It needs a process of its own, for the kernel's peak."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cell = torch.nn.LSTMCell(WIDTH, WIDTH)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    base = status_bytes("VmRSS")
    session = room and ebbtide.Session(base + room, recompute=False)
    report = {"losses": []}
    with session or contextlib.nullcontext():
        for _ in range(4):
            reads_before = system_calls("ebbtide-in", "syscr")
            writes_before = system_calls("ebbtide-out", "syscw")
            optimizer.zero_grad()
            state, loss = None, 0
            for _ in range(LENGTH):
                state = cell(torch.rand(BATCH, WIDTH), state)
                # At every position, or the gradients would fade into slow subnormal numbers.
                loss = loss + state[0].mean() / LENGTH
            loss.backward()
            optimizer.step()
            report["losses"].append(loss.item())
        report["growth"] = status_bytes("VmHWM") - base
        if session:
            last = session.stats().last_step
            report["reads"] = system_calls("ebbtide-in", "syscr") - reads_before
            report["writes"] = system_calls("ebbtide-out", "syscw") - writes_before
            report["written"], report["loaded"] = last.written_bytes, last.swapped_in_bytes
    tensors = [*cell.parameters(), *(p.grad for p in cell.parameters()), torch.get_rng_state()]
    content = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    print(json.dumps({**report, "digest": hashlib.sha256(content).hexdigest()}))


def train_apart(room=None):
    # Released code would leave the tensors far more than a quarter.
    script = f"import test_small_storages as t; t.train({room})"
    return json.loads(run_python(script, EBBTIDE_DISABLE="code_release").stdout)


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel counts no I/O")
@pytest.mark.long
def test_an_unrolled_lstm_trains_identically_at_a_quarter_and_its_storages_share_copies():
    stock = train_apart()
    room = stock["growth"] // 4
    tight = train_apart(room)
    assert (tight["losses"], tight["digest"]) == (stock["losses"], stock["digest"])
    assert tight["growth"] <= room
    assert min(tight["written"], tight["loaded"]) > 256 * MiB
    assert 0 < tight["writes"] < tight["written"] / MEAN_STORAGE / 3
    # Loads start one by one, as they come due, so on a slow machine fewer of them meet.
    assert 0 < tight["reads"] < tight["loaded"] / MEAN_STORAGE / 1.5
