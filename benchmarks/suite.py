"""What is measured, with its targets, and on which workloads by default."""

from collections.abc import Sequence

from benchmarks.cases import Case, Entry, Forecast, Race, cases_of
from benchmarks.workloads import Workload

WITHOUT_DISK = {"disk_budget": 0}

STOCK = Case(name="stock")
QUARTER = Case(
    name="quarter",
    share=0.25,
    max_ratio=1.10,
    max_ratio_if_steps_vary=1.15,
    max_ratio_for={"llama-310m": 1.25, "llama-ddp": 1.15},
    max_first_step=1.5,
)
EIGHTH = Case(name="eighth", share=0.125, max_ratio=1.05)
# ResNet-50's largest operator alone needs an eighth.
FIFTH = Case(name="fifth", share=0.2, max_ratio=1.05)
ROOMY = Case(name="roomy", share=1.5, max_ratio=1.01, must_move_nothing=True)
CHECKPOINT = Case(name="checkpoint", checkpointing=True, is_peer=True)
COMPILE = Case(name="compile", activation_memory_budget=0.25, is_peer=True)

_SCARCE_SHARE = 0.35
_SCARCE_MAX_RATIO = 1.35
_NO_DISK = Case(
    name="no-disk", share=_SCARCE_SHARE, session_options=WITHOUT_DISK, max_ratio=_SCARCE_MAX_RATIO
)

_VERSUS_CHECKPOINT = Race(
    name="versus-checkpoint",
    subject=Case(name="checkpoint-peak", peak_of=CHECKPOINT, session_options=WITHOUT_DISK),
    rivals=(CHECKPOINT,),
    max_ratio=0.90,
)


def _sweep_at(gigabytes_a_second: float, *, max_ratio: float | None = None) -> Race:
    cap = {"disk_bandwidth": round(gigabytes_a_second * 1e9)}
    label = f"{gigabytes_a_second:g}"
    joint = Case(
        name=f"disk-{label}", share=_SCARCE_SHARE, session_options=cap, max_ratio=max_ratio
    )
    swap_only = Case(
        name=f"swap-only-{label}",
        share=_SCARCE_SHARE,
        session_options={**cap, "recompute": False},
        may_be_left_out=True,
    )
    return Race(name=f"sweep-{label}", subject=joint, rivals=(swap_only, _NO_DISK), max_ratio=1.03)


SWEEP = (_sweep_at(0.05, max_ratio=_SCARCE_MAX_RATIO), _sweep_at(0.2), _sweep_at(1), _sweep_at(4))
# At some cap the joint planner is to be clearly faster than both, by more than a median's noise.
SWEEP_MAX_BEST_RATIO = 0.95

_PREDICTION = (
    Forecast(name="predict-quarter", subject=QUARTER, roomy=ROOMY),
    Forecast(name="predict-no-disk", subject=_NO_DISK, roomy=ROOMY),
)

_MANUAL = (
    Race(
        name="wrapper-versus-checkpoint",
        subject=Case(name="checkpoint-wrapper", wrapper="checkpoint_wrapper", is_peer=True),
        rivals=(CHECKPOINT,),
        max_ratio=1.02,
    ),
    Case(name="swap-wrapper", wrapper="swap_wrapper", max_ratio=1.10),
)

_CURVES = (
    EIGHTH,
    QUARTER,
    Case(name="share-0.5", share=0.5),
    _NO_DISK,
    Case(name="no-disk-0.45", share=0.45, session_options=WITHOUT_DISK),
    Case(name="no-disk-0.6", share=0.6, session_options=WITHOUT_DISK),
)

_BASICS = (STOCK, QUARTER, ROOMY, CHECKPOINT, COMPILE)
_ALL = (*_BASICS, _VERSUS_CHECKPOINT, *SWEEP, *_PREDICTION, *_MANUAL, *_CURVES)

_BY_NAME_ONLY = (FIFTH, Case(name="share-0.15", share=0.15))

CASES = {case.name: case for entry in (*_ALL, *_BY_NAME_ONLY) for case in cases_of(entry)}
ENTRIES: dict[str, Entry] = {**CASES, **{entry.name: entry for entry in _ALL}}
GROUPS: dict[str, Sequence[Entry]] = {
    "sweep": SWEEP,
    "prediction": _PREDICTION,
    "manual": _MANUAL,
    "plot": (*_CURVES, ROOMY, STOCK, CHECKPOINT, COMPILE),
}

_DEFAULTS: dict[str, Sequence[Entry]] = {
    "llama": _ALL,
    "gpt2": (*_BASICS, _VERSUS_CHECKPOINT),
    "resnet50": (*_BASICS, FIFTH),
    **dict.fromkeys(
        ("vit", "bert", "mixtral", "llama-310m", "gpt2-lora", "llama-ddp"), (QUARTER, ROOMY)
    ),
}


def defaults_for(workload: Workload) -> list[Entry]:
    return _distinct(_DEFAULTS.get(workload.name, _BASICS))


def is_default(entry: Entry, workload: Workload) -> bool:
    defaults = defaults_for(workload)
    return entry in defaults or any(entry in cases_of(other) for other in defaults)


def entries_named(names: Sequence[str]) -> list[Entry]:
    return _distinct([entry for name in names for entry in GROUPS.get(name) or [ENTRIES[name]]])


def _distinct(entries: Sequence[Entry]) -> list[Entry]:
    return list({entry.name: entry for entry in entries}.values())
