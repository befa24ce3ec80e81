"""Train a small Llama on the simulated device with every layer swapped, and count the copies."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import torch

import ebbtide
from benchmarks.digest import digest_state
from benchmarks.job import ROOT
from benchmarks.protocol import Report, add_protocol_argument, serve

sys.path.insert(0, str(ROOT / "tests"))
import simulator
from simulator.workloads import Llama

# It saves tensors of 256 to 704 KiB.
_SHAPE = {"layers": 12, "width": 256, "heads": 4, "hidden": 704, "words": 512}
_TOKENS = (2, 128)
_STEPS = 3


def count() -> Iterator[Report]:
    device = simulator.install()
    yield {}
    _, _, expected = _train(device, None)
    single, single_bytes, single_digest = _train(device, False)
    grouped, grouped_bytes, grouped_digest = _train(device, True)
    yield {
        "single": single,
        "grouped": grouped,
        "single_bytes": single_bytes,
        "grouped_bytes": grouped_bytes,
        "identical": expected == single_digest == grouped_digest and not device.races(),
    }


def _train(device: Any, group_swap: bool | None) -> tuple[int, int, dict[str, str]]:
    """The last step's copies and their bytes, and the outcome. `None` swaps nothing."""
    device.configure()
    torch.manual_seed(0)
    model = Llama(**_SHAPE).to(device.device)
    if group_swap is not None:
        for index, layer in enumerate(model.layers):
            model.layers[index] = ebbtide.swap_wrapper(layer, group_swap=group_swap)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.randint(_SHAPE["words"], _TOKENS).to(device.device)
    for _ in range(_STEPS):
        copies, size = _traffic(device)
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    all_copies, all_size = _traffic(device)
    return all_copies - copies, all_size - size, digest_state(model)


def _traffic(device: Any) -> tuple[int, int]:
    counters = device.counters()
    return counters.d2h_copies + counters.h2d_copies, counters.d2h_bytes + counters.h2d_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.copies_worker", description=__doc__)
    add_protocol_argument(parser)
    serve(count(), parser.parse_args().report_fd)


if __name__ == "__main__":
    main()
