import os
import subprocess
import sys
from pathlib import Path

import pytest

from simulation.run import describe_failure, simulate


# The later seeds are the first that fail if one or another of the library's mends is taken out.
@pytest.mark.parametrize("seed", [*range(50), 103, 166, 229, 280, 627, 694, 853, 1421, 7075, 17277])
def test_every_promise_holds(seed):
    world = simulate(seed)
    assert not world.violations, describe_failure(seed, world)


def test_the_seeds_give_the_checks_something_to_check():
    happenings = "".join(line for seed in range(10) for line in simulate(seed).trace)
    for words in (
        "logs an alarm",
        "pages for",
        "a digest has",
        "runs often",
        "is gone",
        "holds the lock",
        "is refused the",
    ):
        assert words in happenings


def test_a_seed_replays_exactly_in_a_process_that_orders_its_sets_otherwise():
    seeds = range(4)
    code = f"from simulation.run import simulate\nfor s in {seeds}: print(simulate(s).trace)"
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "1"}
    replayed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert replayed.splitlines() == [str(simulate(seed).trace) for seed in seeds]
