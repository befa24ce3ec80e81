"""Who holds the memory where a step needs most, and what became of it."""

import collections
import re
from typing import Any

from ebbtide._report.step import KINDS, Eviction, Step
from ebbtide._trace.schema import Site

_MOST_ROWS = 200
_UNPLANNED = {
    "ahead": "the step had no plan, and room was running out",
    "rescue": "an operator needed the room at once",
    "order": "ordered by hand",
    "demand": "an operator needed the room at once",
}


def source_of(site: Site) -> str:
    return "" if site.file is None else f"{site.file}:{site.line}"


def holders_at(step: Step, peak: int) -> list[dict[str, Any]]:
    """Largest first. Layers that differ only in their number share a row."""
    operator = step.operators[peak]
    in_use = {*operator.reads, *operator.writes, *operator.creates}
    next_uses: dict[int, int] = {}
    for at in range(len(step.operators) - 1, peak, -1):
        for index in step.operators[at].reads + step.operators[at].writes:
            next_uses[index] = at
    fates = {
        index: next((each for each in evictions if each.start <= peak < each.end), None)
        for index, evictions in step.evictions.items()
    }
    evicted_uses = [next_uses.get(index, len(step.runs)) for index, fate in fates.items() if fate]
    median_next_use = sorted(evicted_uses)[len(evicted_uses) // 2] if evicted_uses else None

    def why_kept(index: int) -> str:
        storage = step.storages[index]
        if index in in_use:
            return "the operator at the peak uses it"
        if storage.policy in ("MUST_SAVE", "PREFER_SAVE"):
            return "ordered by hand"
        if not storage.movable:
            return "it is also used on another thread, or under skip_offload"
        if median_next_use is None:
            return "the budget has room"
        if not storage.droppable and step.saved.limits.disk_bytes == 0:
            return "it cannot be recomputed, and there is no disk"
        if next_uses.get(index, len(step.runs)) < median_next_use:
            return "it is needed sooner than others"
        return "others made enough room"

    groups: dict[tuple[int | None, int], collections.Counter[tuple[str, str]]]
    groups = collections.defaultdict(collections.Counter)
    for index, (born, freed) in enumerate(step.lifetimes):
        if born <= peak < freed:
            fate, owner = fates.get(index), step.owners[index]
            outcome = ("kept", why_kept(index)) if fate is None else _why_evicted(step, index, fate)
            site = None if owner is None else step.runs[owner].site
            groups[site, step.kinds[index]][outcome] += step.storages[index].size
    return _rows(step, groups)


def _why_evicted(step: Step, index: int, eviction: Eviction) -> tuple[str, str]:
    fate, limits = "recomputed" if eviction.dropped else "swapped", step.saved.limits
    if eviction.cause is None:
        return fate, "it left in the step before"
    if eviction.cause.reason != "plan":
        return fate, _UNPLANNED[eviction.cause.reason]
    if eviction.dropped:
        return fate, "there is no disk" if limits.disk_bytes == 0 else "cheaper than moving it"
    if not limits.recompute:
        return fate, "recomputing is off"
    if not step.storages[index].droppable:
        return fate, "it is idle, and cannot be recomputed"
    return fate, "cheaper than recomputing it"


def _rows(
    step: Step, groups: dict[tuple[int | None, int], collections.Counter[tuple[str, str]]]
) -> list[dict[str, Any]]:
    merged: dict[tuple[str, str, str], collections.Counter[tuple[str, str]]]
    merged = collections.defaultdict(collections.Counter)
    for (index, kind), outcomes in groups.items():
        site = Site() if index is None else step.sites[index]
        module = re.sub(r"\.\d+(?=\.)", ".*", site.module or "")
        merged[module, source_of(site), KINDS[kind]].update(outcomes)
    ranked = sorted(merged.items(), key=lambda item: -item[1].total())
    if rest := ranked[_MOST_ROWS:]:
        others = sum((outcomes for _, outcomes in rest), collections.Counter())
        ranked[_MOST_ROWS:] = [((f"{len(rest):,} more", "", ""), others)]
    return [
        {
            "module": module,
            "source": source,
            "kind": kind,
            "size": outcomes.total(),
            "outcomes": [[fate, size, why] for (fate, why), size in outcomes.most_common()],
        }
        for (module, source, kind), outcomes in ranked
    ]
