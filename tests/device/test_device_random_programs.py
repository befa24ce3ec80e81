"""Whatever the program, the tiers, the schedule and the plan: stock's bits, or a refusal."""

import contextlib
import os
import random

import rig
from programs import bad_planner, blocks_perhaps_forced, run_program
from support import MiB, assert_bit_identical

import ebbtide

SEEDS = range(int(os.environ.get("EBBTIDE_TEST_PROGRAMS", "12")))


def run_at_random(seed):
    """Returns the statistics, or None if the budget was refused."""

    def program():
        with rig.DEVICE:
            return run_program(seed)

    chance = random.Random(seed)
    rig.configure()
    expected = rig.run(program)
    rig.configure(schedule=chance.choice(["latest", "random", "timed"]), seed=seed)
    options = {
        "planner": bad_planner(chance),
        "host_budget": chance.choice([MiB, 8 * MiB, "auto"]),
        "disk_budget": chance.choice([0, 12 * MiB, "auto", "auto"]),
    }
    room = chance.randint(22, 42) * MiB  # A sort's temporaries take a segment of 20.
    with contextlib.suppress(ebbtide.BudgetError):
        with rig.tight_session(room, must_evict=False, **options) as session:
            with blocks_perhaps_forced(chance):
                actual = rig.run(program)
            ebbtide._engine.stress.check_invariants()
        assert_bit_identical(actual, expected)
        return session.stats()
    return None


@rig.simulated
def test_random_programs_under_random_budgets_schedules_and_bad_plans():
    finished = []
    for seed in SEEDS:
        print("seed", seed)
        finished += filter(None, [run_at_random(seed)])
        assert rig.sim.races() == []
    assert len(finished) > len(SEEDS) / 2
    assert sum(stats.swapped_in_bytes > 0 for stats in finished) > len(SEEDS) / 3
    assert sum(stats.sliced_bytes > 0 for stats in finished) >= len(SEEDS) / 6
