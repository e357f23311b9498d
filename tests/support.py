"""Helpers that the tests share."""

import asyncio
import contextlib
import importlib
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest

from timeoutmap import (
    Gap,
    InfoChanged,
    Joined,
    MemberJoined,
    MemberLeft,
    StatusChanged,
    TypingStarted,
    TypingStopped,
)
from timeoutmap._runtime.manual import ManualDriver
from timeoutmap.testing import ManualClock

ROOT = Path(__file__).parent.parent
START = datetime(2026, 3, 1, 12, tzinfo=UTC)
PATIENCE = 30


def at(seconds):
    return START + timedelta(seconds=seconds)


def wait_until(condition, patience=PATIENCE):
    """Return the condition's first true result."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < patience, "the condition never came true"
        # A condition often asks a store, so a long wait would use up much of a core.
        time.sleep(min(max(waited / 50, 0.002), 0.01))
    return result


def python(code, *args):
    return [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, **options):
    return run_quietly(python(code, *args), **options)


def run_quietly(command, **options):
    """Run a program that must end well and without complaint, and return its lines."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **options)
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


class HandDriver(ManualDriver):
    """Stands in for the thread driver, so that a test can play the poller."""

    polls = polls_on_thread = True

    def __init__(self, work):
        super().__init__()
        self.poll = partial(work.poll, False)


def polled_by_hand(monkeypatch):
    """Return a function that polls the next map to be made, and gives the seconds to wait."""
    drivers = []

    def make(work):
        drivers.append(HandDriver(work))
        return drivers[-1]

    monkeypatch.setattr("timeoutmap._runtime.runtime.ThreadDriver", make)
    return lambda: drivers[0].poll()


def check_invariants(service):
    """Check the table and the delivery queue of a map or a `Presence` in memory."""
    runtime = service._runtime
    runtime.lock.read(runtime.source.check_invariants)


def new_loop(kind):
    return importlib.import_module(kind).new_event_loop()


class World:
    """Makes maps and the like under one driver, and moves their time.

    Under asyncio the loop has a thread of its own, so one synchronous test serves every driver.
    """

    def __init__(self, driver):
        self.driver = driver
        self.clock = PolledClock(START) if driver == "thread" else ManualClock(START)
        self.made = []
        self.loop = None
        if driver in ("asyncio", "uvloop"):
            self.driver, self.loop = "asyncio", new_loop(driver)
            self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
            self.thread.start()

    def make(self, kind, *args, **options):
        def make():
            return kind(*args, driver=self.driver, clock=self.clock, pauses="count", **options)

        async def make_on_loop():
            return make()

        if self.loop:
            made = asyncio.run_coroutine_threadsafe(make_on_loop(), self.loop).result()
        else:
            made = make()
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
        if self.loop:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()
            self.loop.close()


class Mirror:
    """Rebuilds a `Presence`, a room or a contact list from events that must all be real changes."""

    def __init__(self, room=None, users=None):
        self.room, self.users, self.events = room, users, []

    def check(self, chat, rooms):
        statuses, infos, members, typists = self._rebuild()
        if self.users is not None:
            assert {*statuses, *infos} <= {*self.users}
            assert not members | typists
            users = self.users
        else:
            for room in [self.room] if self.room else rooms:
                assert chat.members(room) == {u: statuses[u] for r, u in members if r == room}
                assert chat.typists(room) == {u for r, u in typists if r == room}
            assert self.room or chat.users() == {
                user: status for user, status in statuses.items() if status != "offline"
            }
            users = chat.members(self.room) if self.room else {*statuses, *infos}
        for user, contact in chat.contacts(users).items():
            assert (contact.status, contact.info) == (
                statuses.get(user, "offline"),
                infos.get(user),
            )

    def _rebuild(self):
        statuses, infos, members, typists = {}, {}, set(), set()
        for event in self.events:
            match event:
                case Gap():
                    statuses, infos, members, typists = {}, {}, set(), set()
                case StatusChanged(user, status, previous):
                    assert status != previous
                    assert self.room or statuses.get(user, "offline") == previous
                    statuses[user] = status
                case InfoChanged(user, info):
                    assert repr(info) != repr(infos.get(user))
                    infos[user] = info
                case MemberJoined(room, user):
                    assert (room, user) not in members
                    members.add((room, user))
                    statuses[user] = event.status
                    if self.room:  # it has heard nothing since they left, and is told afresh
                        infos.pop(user, None)
                case MemberLeft(room, user):
                    members.remove((room, user))
                case TypingStarted(room, user):
                    assert (room, user) not in typists
                    typists.add((room, user))
                case TypingStopped(room, user):
                    typists.remove((room, user))
                case _:
                    raise AssertionError(f"a subscriber must not get {event}")
        return statuses, infos, members, typists


def listening(chat, settle, **options):
    """Subscribe, and return a function that gives the events since its last call."""
    heard = []
    chat.subscribe(heard.append, **options)

    def news():
        settle()
        return [heard.pop(0) for _ in range(len(heard))]

    return news


def program(name, *folders):
    """Return the path of a program that a test needs, or skip the test."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    return path or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command, **options):
    """Run a process for the length of a block."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def outlast(seconds, meanwhile=lambda: None):
    """Let real time pass, where its passing is the fault under test."""
    ends = time.monotonic() + seconds
    wait_until(lambda: (meanwhile(), time.monotonic() > ends)[1], seconds + PATIENCE)


def replay(events):
    """Check that each key's events alternate, and return the keys that they leave present."""
    present = set()
    for event in events:
        if event == Gap():
            present = set()
        else:
            assert isinstance(event, Joined) == (event.key not in present)
            present ^= {event.key}
    return present
