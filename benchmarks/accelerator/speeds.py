"""Time what the emulator assumes about a card: its link, its host's calls, and sample kernels."""

import argparse
import contextlib
import json
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks.accelerator import card

MiB = 1 << 20
_PIECE = 64 * MiB  # The most that the engine copies at once.
_PIECES = 16
_CALLS = 200

Measurement = Callable[[], float]


def measurements(shrink: int = 1) -> dict[str, Measurement]:
    """`shrink` divides the kernels' sizes, for a device on which a CPU does the arithmetic."""

    def product(m: int, n: int, k: int, **options: object) -> Measurement:
        return partial(_product, *(max(size // shrink, 1) for size in (m, n, k)), **options)

    def attention(batch: int, length: int, head_size: int, **options: object) -> Measurement:
        return partial(_attention, batch, max(length // shrink, 1), head_size, **options)

    beside = partial(_products_beside_copies, 8192 // shrink)
    return {
        "pin 1 GiB": _pin,
        "unpin 1 GiB": _unpin,
        "reserve 1 GiB on the device": _reserve,
        "a failed allocation": _failed_allocation,
        "launch a tiny operator": _launch,
        "record and query an event": _event,
        "download 1 GiB": partial(_link, download=True),
        "upload 1 GiB": partial(_link, upload=True),
        "1 GiB each way at once": partial(_link, download=True, upload=True),
        "16 products alone": partial(beside, copies=False),
        "16 products, with 1 GiB each way at once": partial(beside, copies=True),
        "download 4 bytes": partial(_small_copy, download=True, queued=False),
        "download 4 bytes, with 1 GiB queued": partial(_small_copy, download=True, queued=True),
        "upload 4 bytes": partial(_small_copy, download=False, queued=False),
        "upload 4 bytes, with 1 GiB queued": partial(_small_copy, download=False, queued=True),
        "add two tensors of 256 MiB": partial(_addition, 256 * MiB // shrink),
        "product 8192 x 8192 x 8192": product(8192, 8192, 8192),
        "product 2048 x 3072 x 1024": product(2048, 3072, 1024),
        "product 8192 x 151936 x 1024, logits": product(8192, 151936, 1024),
        "product 8192 x 16 x 4096, LoRA": product(8192, 16, 4096),
        "product 3072 x 1024 x 8192, transposed": product(3072, 1024, 8192, transposed=True),
        "product 1024 x 1024 x 128, 64 at once": product(1024, 1024, 128, batch=64),
        "product 4096 x 4096 x 4096, TF32": product(4096, 4096, 4096, float32="high"),
        "product 4096 x 4096 x 4096, float32": product(4096, 4096, 4096, float32="highest"),
        "attention 4 x 2048, 16 heads of 128": attention(4, 2048, 128),
        "attention 4 x 2048, 16 heads of 64": attention(4, 2048, 64),
        "attention 1 x 16384, 16 heads of 128": attention(1, 16384, 128),
        "attention 64 x 256, 16 heads of 64": attention(64, 256, 64),
        "attention 4 x 2048, 16 heads of 128, no mask": attention(4, 2048, 128, causal=False),
        "attention 4 x 2048, 16 heads of 128, backward": attention(4, 2048, 128, backward=True),
        "attention 4 x 2048, 16 heads of 128, float32": attention(
            4, 2048, 128, dtype=torch.float32
        ),
    }


def measure(chosen: dict[str, Measurement]) -> Iterator[tuple[str, float | str]]:
    """Each one's seconds, or the name of its error. One that fails does not stop the others."""
    for name, measurement in chosen.items():
        try:
            card.release_memory()
            yield name, measurement()
        except Exception as error:
            traceback.print_exc()
            yield name, type(error).__name__


def _device() -> torch.device:
    return torch.accelerator.current_accelerator()


def _settled(action: Callable[[], object]) -> float:
    """The median, after a first run that may load code or fill a cache."""
    return statistics.median([card.seconds_of(action) for _ in range(4)][1:])


def _each_of(count: int, action: Callable[[], object]) -> float:
    def repeat() -> None:
        for _ in range(count):
            action()

    return _settled(repeat) / count


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def _on_device(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=_device())


def _empty_host_cache() -> None:
    # The public name is newer than torch 2.11.
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def _pin() -> float:
    _empty_host_cache()
    return card.seconds_of(partial(_pinned, 1024 * MiB))


def _unpin() -> float:
    _empty_host_cache()
    _pinned(1024 * MiB)
    return card.seconds_of(_empty_host_cache)


def _reserve() -> float:
    return card.seconds_of(partial(_on_device, 1024 * MiB))


def _failed_allocation() -> float:
    too_much = 2 * torch.accelerator.get_memory_info()[1]

    def fail() -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            _on_device(too_much)

    return _settled(fail)


def _launch() -> float:
    tiny = torch.zeros(1, device=_device())
    return _each_of(_CALLS, tiny.neg_)


def _event() -> float:
    return _each_of(_CALLS, lambda: torch.accelerator.current_stream().record_event().query())


class _Copies:
    """1 GiB in one direction, in pieces, on a stream of its own as the engine's are."""

    def __init__(self, *, download: bool) -> None:
        host, there = _pinned(_PIECE), _on_device(_PIECE).zero_()
        host.copy_(there)
        self._target, self._source = (host, there) if download else (there, host)
        self._stream = torch.Stream(_device())

    def start(self) -> None:
        with self._stream:
            for _ in range(_PIECES):
                self._target.copy_(self._source, non_blocking=True)

    def join(self) -> None:
        torch.accelerator.current_stream().wait_stream(self._stream)


def _during(directions: list[_Copies], action: Callable[[], object] = lambda: None) -> None:
    for copies in directions:
        copies.start()
    action()
    for copies in directions:
        copies.join()


def _link(*, download: bool = False, upload: bool = False) -> float:
    wanted = [(download, True), (upload, False)]
    return _settled(partial(_during, [_Copies(download=way) for used, way in wanted if used]))


def _products_beside_copies(size: int, *, copies: bool) -> float:
    """With full overlap, the longer of the products alone and the copies alone."""
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=_device())
    result = torch.empty_like(matrix)

    def products() -> None:
        for _ in range(16):
            torch.mm(matrix, matrix, out=result)

    directions = [_Copies(download=True), _Copies(download=False)] if copies else []
    return _settled(partial(_during, directions, products))


def _small_copy(*, download: bool, queued: bool) -> float:
    """A pageable copy, as `loss.item()` or a batch's `to()` makes, during swaps."""
    host, there = torch.zeros(1), torch.zeros(1, device=_device())
    target, source = (host, there) if download else (there, host)
    large = _Copies(download=download)

    def copy() -> None:
        if queued:
            large.start()
        target.copy_(source)

    seconds = _settled(copy)
    large.join()
    return seconds


def _addition(size: int) -> float:
    one, other = torch.ones(2, size // 4, device=_device())
    return _each_of(4, lambda: one + other)


def _product(
    m: int, n: int, k: int, *, batch: int = 1, transposed: bool = False, float32: str | None = None
) -> float:
    """Random operands, since a card that multiplies zeros draws less power and runs faster."""
    dtype = torch.float32 if float32 else torch.bfloat16
    random = partial(torch.randn, dtype=dtype, device=_device())
    left = (random(batch, k, m).mT if transposed else random(batch, m, k)).squeeze(0)
    right = (random(batch, k, n) if transposed else random(batch, n, k).mT).squeeze(0)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(float32 or before)
    try:
        return _each_of(8, lambda: left @ right)
    finally:
        torch.set_float32_matmul_precision(before)


def _attention(
    batch: int,
    length: int,
    head_size: int,
    *,
    causal: bool = True,
    backward: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> float:
    random = partial(torch.randn, batch, length, 16, head_size, dtype=dtype, device=_device())
    inputs = [random().transpose(1, 2).requires_grad_() for _ in range(3)]
    forward = partial(F.scaled_dot_product_attention, *inputs, is_causal=causal)
    if not backward:
        return _each_of(4, forward)
    result, gradient = forward(), random().transpose(1, 2)
    return _each_of(4, lambda: torch.autograd.grad(result, inputs, gradient, retain_graph=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="gets the times as JSON")
    parser.add_argument("--shrink", type=int, default=1, help="divide the kernels' sizes by this")
    arguments = parser.parse_args()
    card.open_card()
    times = {}
    for name, seconds in measure(measurements(arguments.shrink)):
        times[name] = seconds
        # After each, since the process may run out of time.
        arguments.results.write_text(json.dumps(times, indent=2))
    return int(any(isinstance(seconds, str) for seconds in times.values()))


if __name__ == "__main__":
    sys.exit(main())
