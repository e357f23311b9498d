"""What goes wrong. Each fault is an actor, and several may be going on at once."""

import sqlite3
from contextlib import closing

from .world import Process


def _victim(world):
    """Return a process, or `None` for all of them."""
    return world.random.choice([*world.living, None])


def _a_while(world, timeout):
    return world.random.choice([0.1, 0.5, 1, 2]) * world.random.uniform(0.5, 1.5) * min(timeout, 20)


def _pauses(world, timeout):
    """Return enough of them to outlast the limit on forgiveness."""
    pause = world.random.uniform(1, 6)
    return [pause] * (int(6 * timeout / pause) + 10)


def crash(world, timeout):
    victim = _victim(world)
    for process in [victim] if victim else world.living:
        process.traps.append(process.crash)
        world.after(world.random.choice([0, 0.3]), process.crash)
    yield 0


def deploy(world, timeout):
    with world.condition("kept from starting"):
        for process in world.living:
            process.close()
        yield _a_while(world, timeout)


def take_the_pager_away(world, timeout):
    with world.condition("without a pager"):
        yield from deploy(world, timeout)
        yield _a_while(world, timeout) + 2 * timeout
    yield from deploy(world, timeout)


def freeze(world, timeout):
    with world.condition("frozen", _victim(world)):
        yield _a_while(world, timeout)


def freeze_in_a_step(world, timeout):
    def trap():
        with world.condition("frozen", victim):
            world.stall(seconds)

    victim, seconds = _victim(world), _a_while(world, timeout)
    if victim:
        victim.traps.append(trap)
        yield seconds + 0.5
        victim.traps.clear()


def cut_off(world, timeout):
    with world.condition("cut off", _victim(world)):
        yield _a_while(world, timeout)


def lose_replies(world, timeout):
    with world.condition("losing replies", _victim(world)):
        yield _a_while(world, timeout)


def slow_down(world, timeout):
    world.latency = world.random.choice([0.02, 0.1, 0.3, 0.6, 1])
    with world.condition("slow", _victim(world)):
        world.note(f"a round trip takes {world.latency} s")
        yield world.random.uniform(2, 10) + 20 * world.latency


def keep_pausing(world, timeout):
    """As when an event loop makes a blocking call in each round."""
    for pause in _pauses(world, timeout):
        with world.condition("frozen"):
            yield pause
        yield 0.12


def run_from_cron(world, timeout):
    """Nothing runs but a checker, which opens, polls and closes."""
    with world.condition("kept from starting"):
        for pause in _pauses(world, timeout):
            for process in world.living:
                process.close()
            yield pause
            Process(world)
            yield 0.05


def step_clock(world, timeout):
    seconds = world.random.choice([-1800, -20, -1, -0.1, 0.1, 1, 20])
    world.note(f"the store's clock steps by {seconds} s")
    world.clock_error += seconds
    for subject in world.subjects:
        subject.on_clock_step(seconds)
    yield 0


def reboot_without_a_clock(world, timeout):
    """As on a host that has no battery for its clock."""
    for process in world.living:
        process.crash()
    yield from step_clock(world, timeout)


def roll_back(world, timeout):
    with closing(sqlite3.connect(":memory:")) as snapshot:
        world.note("the store takes a snapshot")
        world.db.backup(snapshot)
        yield _a_while(world, timeout)
        world.note("the store returns to a snapshot")
        snapshot.backup(world.db)
    for subject in world.subjects:
        subject.on_data_lost()


def empty(world, timeout):
    world.note("the store loses all its data")
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'timeoutmap%'"
    for (table,) in world.db.execute(tables).fetchall():
        world.db.execute(f"DELETE FROM {table}")
    for subject in world.subjects:
        subject.on_data_lost()
    yield 0


def empty_behind_a_back(world, timeout):
    """A process wakes with a copy that the others have long since outdated."""
    with world.condition("frozen", _victim(world)):
        yield from empty(world, timeout)
        yield _a_while(world, timeout) + timeout


FAULTS = [
    crash,
    deploy,
    take_the_pager_away,
    freeze,
    freeze_in_a_step,
    cut_off,
    lose_replies,
    slow_down,
    keep_pausing,
    run_from_cron,
    step_clock,
    reboot_without_a_clock,
    roll_back,
    empty,
    empty_behind_a_back,
]
