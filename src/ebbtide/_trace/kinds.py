"""What each storage of a trace is for. The engine sees no Python objects, so it goes by use."""

import bisect
import collections
import typing
from collections.abc import Sequence
from typing import NamedTuple

from ebbtide._trace.schema import Kind, Operator, Phase, Storage

KINDS: tuple[Kind, ...] = typing.get_args(Kind)
_BITS = {"other": 0, "forward": 1, "backward": 2, "optimizer": 4}
_FORWARD, _BACKWARD, _UPDATE = 1, 2, 4


class Roles(NamedTuple):
    kinds: list[Kind]
    owners: list[int | None]  # The operator that makes each storage, or else the first to use it.


def classify(
    operators: Sequence[Operator], storages: Sequence[Storage], phases: Sequence[Phase]
) -> Roles:
    uses = [0] * len(storages)
    owners = [each.born for each in storages]
    bits = [_BITS[phase] for phase in phases]
    for at, (operator, bit) in enumerate(zip(operators, bits, strict=True)):
        for index in operator.reads + operator.writes:
            if owners[index] is None or (bit == _FORWARD and not uses[index] & _FORWARD):
                born = storages[index].born
                owners[index] = at if born is None or not bits[born] else born
            uses[index] |= bit
    backward = [at for at, bit in enumerate(bits) if bit == _BACKWARD]
    # For each position, where the backward pass that it is in has ended.
    pass_ends = [at + 1 for at in backward if bits[at + 1 : at + 2] != [_BACKWARD]]

    def kind_of(storage: Storage, used: int) -> Kind:
        made = 0 if storage.born is None else bits[storage.born]
        if made == _FORWARD:
            return "activation"
        if made == _BACKWARD:
            pass_end = pass_ends[bisect.bisect_right(pass_ends, storage.born or 0)]
            lasts = storage.freed is None or storage.freed > pass_end or used & _UPDATE
            return "gradient" if lasts else "activation"
        if used & _FORWARD:
            return "weight" if storage.freed is None else "activation"
        if used & _BACKWARD:
            return "gradient"
        return "optimizer" if made == _UPDATE or used & _UPDATE else "other"

    roles = Roles(list(map(kind_of, storages, uses)), owners)
    _classify_leftovers(storages, uses, roles)
    return roles


def _classify_leftovers(storages: Sequence[Storage], uses: list[int], roles: Roles) -> None:
    """A storage from the last step that is freed unused gets the kind of one of its size that this
    step leaves behind."""
    left = collections.defaultdict(list)
    for index, storage in enumerate(storages):
        if storage.born is not None and storage.freed is None:
            left[storage.size].append(index)
    for index, storage in enumerate(storages):
        unused = storage.born is None and storage.freed is not None and not uses[index]
        if unused and left[storage.size]:
            successor = left[storage.size].pop()
            roles.kinds[index] = roles.kinds[successor]
            roles.owners[index] = roles.owners[successor]
