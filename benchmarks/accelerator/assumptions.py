"""Try what docs/device-assumptions.md lists as not confirmed. Exits with 1 if one does not hold."""

import contextlib
import errno
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ebbtide
from benchmarks.accelerator import card
from benchmarks.text import mebibytes, section
from ebbtide._system.spill_dir import resolve_spill_dir

MiB = 1 << 20
_SMALLEST_MANAGED = 64 << 10
Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Finding:
    holds: bool | None  # None if this machine has no such case.
    detail: str = ""


Check = Callable[[torch.device], Finding]


def same_bits(ones: Tensors, others: Tensors) -> bool:
    def bits(tensors: Tensors) -> list[bytes]:
        flat = (tensor.detach().cpu().contiguous().view(-1) for tensor in tensors)
        return [tensor.view(torch.uint8).numpy().tobytes() for tensor in flat]

    return bits(ones) == bits(others)


def repeats_on_another_thread(kernel: Callable[..., torch.Tensor], inputs: Tensors) -> bool:
    """As in a replay: on another thread, at new addresses, with the random state put back."""
    generator = torch.get_device_module()
    state = generator.get_rng_state()
    first = kernel(*inputs)
    generator.set_rng_state(state)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(kernel, *[tensor.clone() for tensor in inputs]).result()
    return same_bits([first], [second])


def keeps_bits_in_parts(update: Callable[..., object], lists: Sequence[Tensors]) -> bool:
    """`update` changes lists of tensors in place."""
    whole, parts = ([[tensor.clone() for tensor in each] for each in lists] for _ in range(2))
    update(*whole)
    for part in (slice(0, 1), slice(1, 4), slice(4, None)):
        update(*[each[part] for each in parts])
    return all(same_bits(*pair) for pair in zip(whole, parts, strict=True))


def unwritten_bytes(action: Callable[[], torch.Tensor], device: torch.device) -> int:
    """In the storages of the result and of what autograd saves, which a replay is checked by.

    The allocator's cache is first filled with words of all ones, which no kernel here produces.
    """
    card.release_memory()
    sizes = [256 * MiB, *[MiB] * 16]
    marked = [torch.full([size], 0xFF, dtype=torch.uint8, device=device) for size in sizes]
    del marked
    tensors: list[torch.Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
        tensors.append(action())
    count = 0
    for storage in {tensor.untyped_storage() for tensor in tensors if tensor.device == device}:
        if storage.nbytes() < _SMALLEST_MANAGED:
            continue
        data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).cpu()
        count += 4 * int((data[: len(data) // 4 * 4].view(torch.int32) == -1).sum())
    tensors.clear()  # Their graph holds the list, in a cycle that Python cannot see.
    return count


def _totals_agree(device: torch.device) -> Finding:
    reported = torch.accelerator.get_memory_info(device)[1]
    listed = torch.get_device_module().get_device_properties(device).total_memory
    return Finding(reported == listed, f"{reported} and {listed} bytes")


def _convolution(channels: int, side: int, dtype: torch.dtype, device: torch.device) -> Finding:
    images = torch.randn(8, channels, side, side, dtype=dtype, device=device)
    weight = torch.randn(channels, channels, 3, 3, dtype=dtype, device=device)
    convolve = partial(F.conv2d, padding=1)
    card.release_memory()
    result = convolve(images, weight)
    workspace = torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated()
    detail = f"workspace of {mebibytes(workspace)} for a result of {mebibytes(result.nbytes)}"
    return Finding(repeats_on_another_thread(convolve, [images, weight]), detail)


def _replayable(kernel: Callable[..., torch.Tensor], inputs: Tensors) -> Finding:
    if not repeats_on_another_thread(kernel, inputs):
        return Finding(False, "other bits on another thread")
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    unwritten = unwritten_bytes(partial(kernel, *leaves), leaves[0].device)
    return Finding(unwritten == 0, f"{unwritten} bytes left unwritten")


def _layer(kernel: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Check:
    def check(device: torch.device) -> Finding:
        images = torch.randn(14, 40, 33, 40, device=device)
        inputs = [images.contiguous(memory_format=torch.channels_last), images[0, 0, 0].clone()]
        return _replayable(kernel, inputs)

    return check


def _attention(backend: SDPBackend, device: torch.device) -> Finding:
    # At this length, the statistics of each row may be padded.
    inputs = torch.randn(3, 11, 16, 100, 64, dtype=torch.bfloat16, device=device).unbind()
    # cuDNN takes only multiples of 1/16.
    attend = partial(F.scaled_dot_product_attention, dropout_p=0.125, is_causal=True)
    # Replays do not ask for deterministic kernels, and asking would rule cuDNN's out.
    with _any_algorithm(), sdpa_kernel(backend):
        try:
            attend(*inputs)
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
            return Finding(None, "torch has no such kernel here")
        return _replayable(attend, inputs)


@contextlib.contextmanager
def _any_algorithm() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _optimizer_in_parts(kind: str, device: torch.device) -> Finding:
    def step(weights: Tensors, gradients: Tensors) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer = torch.optim.AdamW(weights, lr=0.01, **{kind: True})
        optimizer.step()
        optimizer.step()

    return _in_parts(step, device)


def _norms_in_parts(device: torch.device) -> Finding:
    def scale(tensors: Tensors, gradients: Tensors) -> None:
        torch._foreach_mul_(tensors, torch._foreach_norm(gradients))

    return _in_parts(scale, device)


def _in_parts(update: Callable[[Tensors, Tensors], None], device: torch.device) -> Finding:
    # Sizes on both sides of the kernels' chunk of 65,536, and some that cannot be vectorised.
    sizes = [1 << 20, 7, 65536, 65537, 300_001, 1024, 3 << 18]

    def holds(dtype: torch.dtype) -> bool:
        lists = [[torch.randn(n, dtype=dtype, device=device) for n in sizes] for _ in range(2)]
        return keeps_bits_in_parts(update, lists)

    differing = [str(dtype) for dtype in (torch.float32, torch.bfloat16) if not holds(dtype)]
    return Finding(not differing, f"differs in {' and '.join(differing)}" if differing else "")


def keeps_bits_in_blocks(
    kernel: Callable[[torch.Tensor], torch.Tensor], whole: torch.Tensor, rows: int
) -> bool:
    """The last block is longer, so that none has fewer rows."""
    starts = range(0, len(whole) - rows + 1, rows)
    blocks = whole.tensor_split(list(starts[1:]))
    # As integers, and on the device, since the host has no room for the whole.
    expected = kernel(whole).view(torch.int32).tensor_split(list(starts[1:]))
    return all(
        torch.equal(kernel(block).view(torch.int32), its)
        for block, its in zip(blocks, expected, strict=True)
    )


def _rows_in_blocks(kernel: Callable[[torch.Tensor], torch.Tensor], rows: int) -> Check:
    """`rows` is the fewest that the engine gives that kernel, at a large vocabulary's width."""

    def check(device: torch.device) -> Finding:
        # Over 2 GiB, where a kernel splits its work. The emulator's processor gets fewer words.
        words = 1187 if card.is_emulated() else 151_936
        logits = torch.randn(4160, words, device=device)
        return Finding(keeps_bits_in_blocks(kernel, logits, rows), f"{words} columns, {rows} rows")

    return check


def _log_softmax_and_back(logits: torch.Tensor) -> torch.Tensor:
    result = logits.log_softmax(-1)
    return torch.ops.aten._log_softmax_backward_data(logits, result, -1, logits.dtype)


def _pinned_memory_in_place(device: torch.device) -> Finding:
    values = torch.arange(64 * MiB, dtype=torch.int32)
    card.release_memory()
    budget = torch.accelerator.memory_reserved() + 128 * MiB
    with contextlib.closing(ebbtide.Session(budget, device=device)) as session, session:
        table = ebbtide.empty_with_swapped_memory(values.shape, values.dtype).copy_(values)
        return Finding(torch.equal(table.add_(1).cpu(), values + 1))


def _direct_io(_: torch.device) -> Finding:
    """The engine copes with a refusal, so only wrong bytes count against it."""
    written = torch.randint(256, [MiB], dtype=torch.uint8).pin_memory()
    read = torch.zeros(MiB, dtype=torch.uint8, pin_memory=True)
    with tempfile.NamedTemporaryFile(dir=resolve_spill_dir(None)) as file:
        try:
            with open(os.open(file.name, os.O_RDWR | os.O_DIRECT), "r+b", buffering=0) as direct:
                direct.write(written.numpy())
                direct.seek(0)
                direct.readinto(read.numpy())
        except OSError as error:
            if error.errno not in (errno.EFAULT, errno.EINVAL):
                raise
            return Finding(None, f"refused: {error.strerror}")
    return Finding(torch.equal(read, written))


CHECKS: dict[str, Check] = {
    "the driver and the device's properties give one total": _totals_agree,
    "a float32 convolution repeats": partial(_convolution, 64, 56, torch.float32),
    "a bfloat16 convolution repeats": partial(_convolution, 256, 14, torch.bfloat16),
    "flash attention can be replayed": partial(_attention, SDPBackend.FLASH_ATTENTION),
    "memory-efficient attention can be replayed": partial(
        _attention, SDPBackend.EFFICIENT_ATTENTION
    ),
    "cuDNN's attention can be replayed": partial(_attention, SDPBackend.CUDNN_ATTENTION),
    "batch norm can be replayed": _layer(lambda x, w: F.batch_norm(x, None, None, w, w, True)),
    "layer norm can be replayed": _layer(lambda x, w: F.layer_norm(x, w.shape, w)),
    "RMS norm can be replayed": _layer(lambda x, w: F.rms_norm(x, w.shape, w)),
    "dropout can be replayed": _layer(lambda x, _: F.dropout(x)),
    "foreach AdamW keeps its bits in parts": partial(_optimizer_in_parts, "foreach"),
    "fused AdamW keeps its bits in parts": partial(_optimizer_in_parts, "fused"),
    "foreach norms keep their bits in parts": _norms_in_parts,
    "log_softmax and its gradient keep their bits in blocks": _rows_in_blocks(
        _log_softmax_and_back, 64
    ),
    "soft-capping keeps its bits in blocks": _rows_in_blocks(
        lambda x: (x.bfloat16() / 3).tanh().float(), 64
    ),
    "a row's sum keeps its bits in blocks": _rows_in_blocks(lambda x: x.sum(-1), 1024),
    "logsumexp keeps its bits in blocks": _rows_in_blocks(lambda x: x.logsumexp(-1), 1024),
    "kernels and copies use pinned memory in place": _pinned_memory_in_place,
    "direct I/O works on pinned memory": _direct_io,
}


def try_check(check: Check, device: torch.device) -> Finding:
    try:
        return check(device)
    except Exception as error:
        traceback.print_exc()
        return Finding(False, f"raised {type(error).__name__}")


def main() -> int:
    device = card.open_card()
    findings = {name: try_check(check, device) for name, check in CHECKS.items()}
    words = {True: "yes", False: "NO", None: "not tried"}
    rows = [[name, words[finding.holds], finding.detail] for name, finding in findings.items()]
    print(section(f"{card.label()}: assumptions", ["assumption", "holds", "found"], rows))
    return int(any(finding.holds is False for finding in findings.values()))


if __name__ == "__main__":
    sys.exit(main())
