"""The ways to train a workload, and what each is timed against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any


class Technique(StrEnum):
    """A change to the training code that saves memory without a session."""

    CHECKPOINTING = auto()
    CHUNKED_LOSS = auto()  # With checkpointing.
    # These two keep each layer's input in pinned memory.
    CHECKPOINTING_OFFLOADED = auto()
    CHUNKED_LOSS_OFFLOADED = auto()
    COMPILE = auto()  # With an activation memory budget of a quarter.
    SAVE_ON_CPU = auto()
    CHECKPOINT_WRAPPER = auto()
    SWAP_WRAPPER = auto()


WRAPPERS = (Technique.CHECKPOINT_WRAPPER, Technique.SWAP_WRAPPER)


@dataclass(frozen=True)
class Share:
    """A budget: the memory after imports, plus a fraction of what another case's peak adds."""

    fraction: float
    of: str = "stock"


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    technique: Technique | None = None
    # With a budget it trains in an `ebbtide.Session`, which also gets `options`.
    budget: Share | str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    # Tuned malloc is faster and plain malloc is smaller, so on the CPU a rival is shown at its
    # best: its time is from a tuned run, and its peak from a plain one.
    tuned_malloc: bool = False
    versus: tuple[str, ...] = ("tuned-stock",)
    must_move_nothing: bool = False

    @property
    def is_ours(self) -> bool:
        """If so, it must keep its budget and stock's bits. Rivals are only there for scale."""
        return self.budget is not None or self.technique in WRAPPERS


NO_DISK = {"disk_budget": 0}
_LARGE_HOST = {"host_budget": "96GiB"}
_SCARCE = Share(0.35)
_DISK_CAPS = (0.05, 0.2, 1, 4)  # GB/s


def _rival(name: str, technique: Technique | None) -> Case:
    return Case(name=name, technique=technique, tuned_malloc=True)


def _at_peak_of(rival: str) -> Case:
    return Case(name=f"{rival}-peak", budget=Share(1, of=rival), options=NO_DISK, versus=(rival,))


def _with_disk_cap(cap: float) -> tuple[Case, Case]:
    options = {"disk_bandwidth": round(cap * 1e9)}
    swap_only = Case(
        name=f"swap-only-{cap}", budget=_SCARCE, options={**options, "recompute": False}
    )
    versus = ("tuned-stock", swap_only.name, "no-disk")
    return Case(name=f"disk-{cap}", budget=_SCARCE, options=options, versus=versus), swap_only


_ALL = (
    Case(name="stock"),
    _rival("tuned-stock", None),
    _rival("checkpoint", Technique.CHECKPOINTING),
    _rival("chunked-loss", Technique.CHUNKED_LOSS),
    _rival("compile", Technique.COMPILE),
    _rival("save-on-cpu", Technique.SAVE_ON_CPU),
    Case(name="share-0.12", budget=Share(0.12)),
    Case(name="eighth", budget=Share(0.125)),
    Case(name="fifth", budget=Share(0.2)),
    Case(name="quarter", budget=Share(0.25)),
    Case(name="half", budget=Share(0.5)),
    Case(name="roomy", budget=Share(1.5), must_move_nothing=True),
    Case(name="auto", budget="auto"),
    Case(name="no-disk", budget=_SCARCE, options=NO_DISK),
    Case(name="no-disk-0.45", budget=Share(0.45), options=NO_DISK),
    Case(name="no-disk-0.6", budget=Share(0.6), options=NO_DISK),
    _at_peak_of("checkpoint"),
    _at_peak_of("chunked-loss"),
    *(case for cap in _DISK_CAPS for case in _with_disk_cap(cap)),
    Case(
        name="checkpoint-wrapper",
        technique=Technique.CHECKPOINT_WRAPPER,
        tuned_malloc=True,
        versus=("checkpoint",),
    ),
    Case(name="swap-wrapper", technique=Technique.SWAP_WRAPPER),
    Case(name="3GiB", budget="3GiB", versus=()),
    Case(name="8GiB", budget="8GiB", options=_LARGE_HOST, versus=("chunked-loss",)),
    Case(name="11GiB", budget="11GiB", versus=("checkpoint",)),
    Case(name="22.5GiB", budget="22.5GiB", options=_LARGE_HOST, versus=("chunked-loss",)),
    Case(name="hook", budget="auto", versus=("stock",)),
)

CASES = {case.name: case for case in _ALL}

# Names for several cases at once.
GROUPS = {
    "plot": (
        *("stock", "checkpoint", "compile"),
        *("eighth", "quarter", "half", "roomy"),
        *("no-disk", "no-disk-0.45", "no-disk-0.6"),
    ),
    "sweep": tuple(f"disk-{cap}" for cap in _DISK_CAPS),
    "manual": ("checkpoint-wrapper", "swap-wrapper"),
}
