"""Running the commands on scripts in the current folder."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

EBBTIDE = [sys.executable, "-m", "ebbtide"]
TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

# Its activations take about 400 MiB.
TRAINING = """
import torch
from torch import nn

layers = [layer for _ in range(24) for layer in (nn.Linear(128, 128), nn.Tanh())]
model = nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters())
for step in range({steps}):
    loss = model({batch}).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
{ending}
"""


def write(source, name="train.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


def write_training(*, steps=3, batch="torch.randn(32768, 128)", ending=""):
    write(TRAINING.format(steps=steps, batch=batch, ending=ending))


def child_environment(**variables):
    """For a process that runs one program. As for a user, no feature is disabled."""
    inherited = dict(os.environ)
    if inherited.get("EBBTIDE_DISABLE") == "code_release":
        del inherited["EBBTIDE_DISABLE"]
    return inherited | variables


def call(*command, **variables):
    environment = child_environment(**variables)
    return subprocess.run(
        command, capture_output=True, text=True, input="typed\n", env=environment, timeout=300
    )


def tight_budget():
    """For the training above: what its imports take, and about half of its activations."""
    source = "import torch._dynamo; print(open('/proc/self/statm').read().split()[1])"
    pages = int(call(sys.executable, "-c", source).stdout)
    return f"{(pages * os.sysconf('SC_PAGE_SIZE') >> 20) + 250}MiB"
