"""One run: a seed picks a program and its faults, a storm follows, and then a calm."""

import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from .faults import FAULTS
from .jobs import JobsSubject
from .keys import MapSubject, PresenceSubject, WatchdogSubject
from .locks import LockSubject
from .world import LEASE, Process, World

SUBJECTS = [MapSubject, PresenceSubject, WatchdogSubject, JobsSubject]
IDLE_TIMEOUT = 70  # long enough for a map to be idle between heartbeats


def simulate(seed):
    """Return the world as the run has left it, with its `trace` and any `violations`."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where a sync is free
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=in_memory))
        stack.enter_context(patch.object(logging.getLogger("timeoutmap"), "disabled", True))
        world = World(seed, Path(folder) / "store.db")
        if has_short_log := world.chance(0.25):  # so that a reader who is away misses events
            short = {"LOG_BYTES": 400, "LOG_GRACE_MS": 1000}
            stack.enter_context(patch.multiple("timeoutmap._stores.protocols", **short))
        if world.chance(0.3):  # so that a few keys take as many round trips as thousands do
            world.note("each write is a batch of its own")
            stack.enter_context(patch("timeoutmap.shared._outbox.BATCH", 1))
        stack.enter_context(world.installed())
        try:
            _play(world, has_short_log, has_locks=seed % 10 == 5)
        except Exception as error:
            error.add_note(f"This was seed {seed}, at {world.now:.3f} s.")
            raise
    return world


def _play(world, has_short_log, has_locks):
    # Each run has only a few kinds of subject and of fault. With all of them at once, every alarm
    # would have an excuse, and no fault would last long enough to show what it can do.
    choose = world.random
    timeout = IDLE_TIMEOUT if world.chance(0.01) else choose.choice([1, 1, 1, 2, 2, 15])
    kinds = choose.sample(SUBJECTS, choose.choice([1, 1, 1, 1, 1, 2]))
    kinds += [LockSubject] * has_locks
    faults = choose.sample(FAULTS, choose.choice([1, 2, 3, 5]))
    world.note(f"the timeout is {timeout} s, and the log is {'short' if has_short_log else 'long'}")
    world.subjects += [kind(world, timeout, has_short_log) for kind in kinds]
    for _ in range(choose.choice([1, 1, 2, 2, 3])):
        world.spawn(_supervise(world))
    world.spawn(_direct(world, faults, timeout))
    while not (world.violations or world.is_over):
        world.run_for(1)


def _supervise(world):
    """Keep one process running."""
    while True:
        if not world.conditions["kept from starting", None]:
            process = Process(world)
            while process.is_alive:
                yield 0.2
        yield world.random.uniform(0.05, 1)


def _direct(world, faults, timeout):
    going_on = []

    def inflict(fault):
        going_on.append(fault)
        for seconds in fault(world, timeout):
            _tell(world, fault)
            yield seconds
        _tell(world, fault)
        going_on.remove(fault)

    yield timeout * world.random.uniform(0.5, 1.5)
    for _ in range(world.random.randint(1, 4)):
        if (fault := world.random.choice(faults)) not in going_on:
            world.spawn(inflict(fault))
        yield world.random.choice([0.1, 0.5, 2, 4]) * world.random.random()
    while going_on:
        yield 0.1
    yield world.random.uniform(0, 2)

    world.note("all is calm, and every device falls silent")
    world.is_calm = True
    for process in world.living:
        process.traps.clear()
    yield timeout + LEASE + 4
    for subject in world.subjects:
        subject.check_at_end()
    world.is_over = True


def _tell(world, fault):
    for subject in world.subjects:
        subject.on_fault(fault)


def describe_failure(seed, world):
    return f"seed {seed}: {world.violations[0]}\nTo replay it: make simulate ARGS='--seed {seed}'"


def summarize(seed):
    """Return the seconds that a seed has simulated, and its failure if it has one."""
    world = simulate(seed)
    return world.now, world.violations and describe_failure(seed, world)
