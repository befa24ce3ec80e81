"""Dividing RAM among ranks that are not known of when a session starts.

Lightning's launcher starts the other ranks from the first, and ``mp.spawn`` sets no variable.
"""

import os
from collections.abc import Callable

from ebbtide._base.rank import note_rank
from ebbtide._launch.ledger import Ledger
from ebbtide._session.session import Session
from ebbtide._system.limits import is_min, resolve_budget
from ebbtide._system.ranks import note_local_ranks
from ebbtide._torch import process_groups


def watch_ranks(ledger: Ledger, on_change: Callable[[], None]) -> None:
    def joined(rank: int) -> None:
        note_rank(rank)
        ranks = {entry.pid for entry in ledger.entries("rank")}
        note_local_ranks(sum(os.path.exists(f"/proc/{pid}") for pid in ranks))
        on_change()

    process_groups.watch(lambda: ledger.add("rank"), joined)


def take_share(session: Session, budget: int | str) -> None:
    """A budget that is a share of RAM becomes this rank's."""
    on_ram = "cpu" in session.stats().devices
    if on_ram and not is_min(budget) and (share := resolve_budget(budget)) < session.budget:
        session.budget = share
