"""Whatever the program, the budget and the plan: stock's bits within the budget, or a refusal."""

import contextlib
import os
import random

import pytest
from programs import bad_planner, blocks_perhaps_forced, run_program
from support import MiB, assert_bit_identical, tight_session

import ebbtide

SEEDS = range(int(os.environ.get("EBBTIDE_TEST_SEEDS", "14")))


@pytest.fixture(scope="module", autouse=True)
def _loaded_code():
    """So that it is no part of the room."""
    for seed in range(4):
        run_program(seed, steps=1)


def run_at_random(seed):
    """Returns the statistics, or None if the budget was refused."""
    chance = random.Random(seed)
    expected = run_program(seed)
    options = {
        "planner": bad_planner(chance),
        "disk_budget": chance.choice([0, 0, 12 * MiB, "auto", "auto"]),
    }
    with contextlib.suppress(ebbtide.BudgetError):
        with tight_session(chance.randint(6, 48) * MiB, must_evict=False, **options) as session:
            with blocks_perhaps_forced(chance):
                actual = run_program(seed)
            ebbtide._engine.stress.check_invariants()
        assert_bit_identical(actual, expected)
        return session.stats()
    return None


def test_random_programs_under_random_budgets_and_bad_plans(subtests):
    outcomes = []
    for seed in SEEDS:
        with subtests.test(seed=seed):
            outcomes.append(run_at_random(seed))
    finished = [stats for stats in outcomes if stats is not None]
    assert len(finished) > len(SEEDS) / 2
    assert sum(stats.recomputed_bytes > 0 for stats in finished) > len(SEEDS) / 3
    assert sum(stats.swapped_in_bytes > 0 for stats in finished) > len(SEEDS) / 6
    assert sum(stats.sliced_bytes > 0 for stats in finished) > len(SEEDS) / 6
