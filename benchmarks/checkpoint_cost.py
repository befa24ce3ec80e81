"""The step time of ``checkpoint_wrapper`` over that of torch's checkpoint, side by side.

On the CPU it counts the process's own processor time, so other programs disturb it little. On the
emulator it reads the emulated clock.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.utils.checkpoint
import transformers

import ebbtide
from benchmarks.accelerator import card


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    config = transformers.LlamaConfig(
        num_hidden_layers=arguments.layers,
        hidden_size=arguments.width,
        intermediate_size=arguments.width * 8 // 3 // 64 * 64,
        num_attention_heads=arguments.width // 64,
        vocab_size=256,
        use_cache=False,
    )
    with device:
        model = transformers.LlamaModel(config)
    if device.type != "cpu":
        model.bfloat16()
    length = min(arguments.tokens, 512)
    tokens = torch.randint(256, (arguments.tokens // length, length)).to(device)
    torchs = functools.partial(
        functools.partial, torch.utils.checkpoint.checkpoint, use_reentrant=False
    )
    wrappers = {"ebbtide": ebbtide.checkpoint_wrapper, "torch": torchs}
    forwards = {
        name: [wrap(layer.forward) for layer in model.layers] for name, wrap in wrappers.items()
    }
    seconds_of = _processor_seconds_of if device.type == "cpu" else card.seconds_of

    def step(name: str) -> float:
        for layer, forward in zip(model.layers, forwards[name], strict=True):
            layer.forward = forward
        model.zero_grad()
        return seconds_of(lambda: model(tokens).last_hidden_state.sum().backward())

    ratios, seconds = [], []
    for number in range(-2, arguments.rounds):
        times = {name: step(name) for name in sorted(wrappers, reverse=number % 2 == 1)}
        if number >= 0:
            ratios.append(times["ebbtide"] / times["torch"])
            seconds.append(times["torch"])
    low, middle, high = statistics.quantiles(ratios)
    print(
        f"{middle:.3f} (quartiles {low:.3f} and {high:.3f}) of torch's "
        f"{statistics.median(seconds) * 1e3:.1f} ms a step, on {device.type}"
    )


def _processor_seconds_of(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


if __name__ == "__main__":
    main()
