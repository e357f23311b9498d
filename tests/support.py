"""Helpers that the tests share."""

import subprocess
import sys
import textwrap
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from timeoutmap.testing import ManualClock

ROOT = Path(__file__).parent.parent
START = datetime(2026, 3, 1, 12, tzinfo=UTC)
PATIENCE = 30


def at(seconds):
    return START + timedelta(seconds=seconds)


def wait_until(condition, patience=PATIENCE):
    """Return the condition's first true result."""
    ends = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < ends, "the condition never came true"
        time.sleep(0.002)
    return result


def python(code, *args):
    return [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, **options):
    """Run a program that must end well and quietly, and return its lines."""
    done = subprocess.run(
        python(code, *args), capture_output=True, text=True, timeout=2 * PATIENCE, **options
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("timeoutmap")}


def in_threads(*functions):
    """Run the functions at once, and raise what any of them raised."""
    errors = []

    def run(function):
        try:
            function()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[each], daemon=True) for each in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(2 * PATIENCE)
        assert not thread.is_alive(), "a thread hangs"
    if errors:
        raise errors[0]


class PolledClock(ManualClock):
    """Moved by hand, but leaves a driver its real poller and workers."""

    manual = False


class World:
    """Makes maps and the like under one driver, and moves their time."""

    def __init__(self, driver):
        self.driver = driver
        self.clock = PolledClock(START) if driver == "thread" else ManualClock(START)
        self.made = []

    def make(self, kind, *args, **options):
        made = kind(*args, driver=self.driver, clock=self.clock, pauses="count", **options)
        self.made.append(made)
        return made

    def settle(self):
        for made in self.made:
            made.flush(PATIENCE)
            while made.stats().backlog:  # callbacks may have issued more
                made.flush(PATIENCE)

    def advance(self, seconds):
        self.clock.advance(seconds)
        self.settle()

    def close(self):
        for made in self.made:
            made.close(PATIENCE)
