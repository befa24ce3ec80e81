"""Train a small Llama on the emulated CUDA with every layer swapped, and count the copies."""

import argparse
import sys
from collections.abc import Iterator

from benchmarks.job import ROOT
from benchmarks.protocol import Report, add_protocol_argument, serve

sys.path.insert(0, str(ROOT / "tests"))
import simulator

_EMULATOR = simulator.start_cuda()

import torch  # noqa: E402
import transformers  # noqa: E402

import ebbtide  # noqa: E402
from benchmarks.digest import digest_state  # noqa: E402

# It saves tensors of 256 to 704 KiB.
_SHAPE = {
    "num_hidden_layers": 12,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "intermediate_size": 704,
    "vocab_size": 512,
}
_TOKENS = (2, 128)
_STEPS = 3


def count() -> Iterator[Report]:
    yield {}
    _, _, expected = _train(None)
    single, single_bytes, single_digest = _train(False)
    grouped, grouped_bytes, grouped_digest = _train(True)
    yield {
        "single": single,
        "grouped": grouped,
        "single_bytes": single_bytes,
        "grouped_bytes": grouped_bytes,
        "identical": expected == single_digest == grouped_digest and not _EMULATOR.races(),
    }


def _train(group_swap: bool | None) -> tuple[int, int, dict[str, str]]:
    """The last step's copies and their bytes, and the outcome. `None` swaps nothing."""
    _EMULATOR.configure()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHAPE, use_cache=False))
    layers = model.cuda().model.layers
    if group_swap is not None:
        for index, layer in enumerate(layers):
            layers[index] = ebbtide.swap_wrapper(layer, group_swap=group_swap)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    tokens = torch.randint(_SHAPE["vocab_size"], _TOKENS).cuda()
    for _ in range(_STEPS):
        copies, size = _traffic()
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    all_copies, all_size = _traffic()
    return all_copies - copies, all_size - size, digest_state(model.cpu())


def _traffic() -> tuple[int, int]:
    counters = _EMULATOR.counters()
    return counters.d2h_copies + counters.h2d_copies, counters.d2h_bytes + counters.h2d_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.copies_worker", description=__doc__)
    add_protocol_argument(parser)
    serve(count(), parser.parse_args().report_fd)


if __name__ == "__main__":
    main()
