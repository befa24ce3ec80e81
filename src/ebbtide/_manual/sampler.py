"""Taking the samples of what one pass saves, with few kernels."""

import torch

from ebbtide._manual import samples
from ebbtide._torch import dispatch

# A cap on the saved tensors that wait to be sampled by one kernel. They stay in memory meanwhile.
_MAX_WAITING_BYTES = 1 << 30


class Sampler:
    def __init__(self, *, may_wait: bool) -> None:
        """With ``may_wait``, a device's tensors stay in memory until ``flush``."""
        self.samples: dict[int, torch.Tensor] = {}  # By index, in the order of saving.
        self.strides: dict[int, tuple[int, ...]] = {}  # On a device, they decide what is sampled.
        self.streams: set[torch.Stream] = set()
        self._may_wait = may_wait
        self._slabs = samples.Slabs()
        self._stream: torch.Stream | None = None  # Of the tensors that wait.
        self._waiting: dict[torch.dtype, dict[int, torch.Tensor]] = {}
        self._waiting_bytes = 0

    def add(self, index: int, tensor: torch.Tensor) -> None:
        """Call it within ``dispatch.no_torch_function``."""
        with dispatch.unobserved():
            if (values := samples.values_of(tensor)) is None:
                return
            if values.is_cpu:
                self.samples[index] = self._slabs.take(values)
                return
            view, self.strides[index] = samples.view(values)
            self.streams.add(stream := torch.accelerator.current_stream(values.device))
            if not self._may_wait or (self._stream is not None and stream != self._stream):
                self.samples[index] = view.clone(memory_format=torch.contiguous_format)
                return
        self._stream = stream
        self._waiting.setdefault(view.dtype, {})[index] = view
        self._waiting_bytes += values.nbytes
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.flush()

    def differs(self, index: int, tensor: torch.Tensor) -> bool:
        """Whether a tensor on the CPU no longer matches the sample that ``add`` took of it."""
        with dispatch.unobserved():
            if (values := samples.values_of(tensor)) is None or not samples.has_memory(values):
                return False
            return samples.distance(self.samples[index], self._slabs.take(values)) > 0

    def flush(self) -> None:
        if self._stream is None or not self._waiting:
            return
        waiting = self._waiting
        self.discard()
        with dispatch.unobserved(), self._stream:
            for views in waiting.values():
                kept = {at: view for at, view in views.items() if samples.has_memory(view)}
                if not kept:
                    continue
                joined, sizes = torch.cat(list(kept.values())), [*map(len, kept.values())]
                self.samples.update(zip(kept, joined.split_with_sizes(sizes), strict=True))
                for view in kept.values():
                    if view.is_cuda:  # The program's own waits do not cover this later read.
                        view.record_stream(self._stream)

    def discard(self) -> None:
        self._waiting, self._waiting_bytes = {}, 0
