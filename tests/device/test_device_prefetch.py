"""When a plan's loads start."""

import rig
import torch
from rig import DEVICE, check_against_stock, simulated
from support import MiB

import ebbtide
from ebbtide.planning import Plan, Swap

PLANNED, SMALL, BUSY = 8 * MiB, MiB // 8, 64 * MiB


@rig.hollow
@simulated
def test_an_unplanned_load_does_not_hold_up_a_planned_one():
    is_back = []

    def planner(trace, _limits):
        (planned,) = (at for at, each in enumerate(trace.storages) if each.size == PLANNED)
        start = len(trace.operators) - 53
        return Plan(swaps=[Swap(storage=planned, out_at=start + 1, in_at=start + 10)])

    def program():
        session = ebbtide.Session.get_active()
        planned, small = (torch.ones(size // 4, device=DEVICE) for size in (PLANNED, SMALL))
        busy = torch.ones(4096, 4096, device=DEVICE)
        for _ in range(4):
            planned.add_(1)
            for turn in range(50):
                busy @ busy
                if session and turn == 2 and session.mode == "replay":
                    ebbtide._engine.stress.push_out(drop=False)
                if session and turn == 20:
                    is_back.append(session.stats().resident_bytes >= BUSY + PLANNED)
            planned[:1].add_(small.add_(1)[:1])
            if session:
                session.step()
        return planned[:4].clone()

    stats = check_against_stock(program, 4 * BUSY, planner=planner)
    assert stats.last_step.swapped_in_bytes >= PLANNED + SMALL
    assert is_back[-1]
