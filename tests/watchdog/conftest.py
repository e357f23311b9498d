"""Places for a watchdog to run, each with a time that the test moves."""

import hashlib
import threading
from functools import wraps

import pytest
from support import START, World, listening

from timeoutmap._stores import sqlite
from timeoutmap._stores.postgres import queries as postgres
from timeoutmap._stores.redis import server as redis
from timeoutmap._stores.sql.keys import SqlKeys
from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Watchdog

STORES = ["sqlite", "redis", "postgres"]


class Memory:
    def __init__(self, world):
        self.world, self.advance, self.settle = world, world.advance, world.settle

    def make(self, *args, **options):
        return self.world.make(Watchdog, *args, **options)

    def listen(self, dog, **options):
        return listening(dog, self.settle, group=None, **options)


class StoppedStore:
    """A real store whose scripts and queries are given the time of a manual clock.

    A store fires a timer a millisecond after its deadline, so tests that run here step past theirs.
    """

    def __init__(self, url, monkeypatch, stack):
        self.url, self.clock, self.made, self._stack = url, ManualClock(START), [], stack
        self._between_steps = threading.RLock()
        for module in sqlite, postgres:
            monkeypatch.setattr(module, "_in_dialect", self._with_time(module._in_dialect))
        monkeypatch.setattr(redis, "_script", self._script_with_time(redis._script))
        monkeypatch.setattr(SqlKeys, "_step", self._locked(SqlKeys._step))
        monkeypatch.setattr(redis.Server, "run", self._locked(redis.Server.run))
        for module in "_stores.clock", "watchdog._stored":
            monkeypatch.setattr(f"timeoutmap.{module}.SystemClock", lambda: self.clock)
        self._stack.callback(self.close)

    def make(self, *args, **options):
        self.made.append(Watchdog(*args, store=self.url, **{"pauses": "count", **options}))
        return self.made[-1]

    listen = Memory.listen

    def settle(self):
        for dog in self.made * 2:
            dog.flush()

    def jump(self, seconds):
        with self._between_steps:
            self.clock.jump(seconds)

    def advance(self, seconds):
        self.settle()
        self.jump(seconds)
        self.settle()

    def close(self):
        while self.made:
            self.made.pop().close()

    def _wall_us(self):
        return (self.clock.origin() + self.clock.read()) // 1000

    def _locked(self, function):
        @wraps(function)
        def locked(*args, **options):
            with self._between_steps:
                return function(*args, **options)

        return locked

    def _with_time(self, in_dialect):
        return lambda sql, *args: in_dialect(sql.replace("{clock}", str(self._wall_us())), *args)

    def _script_with_time(self, script):
        def with_time(*args):
            time = "{{{}, {}}}".format(*divmod(self._wall_us(), 10**6))
            source = script(*args)[0].replace("= call('TIME')", f"= {time}")
            return source, hashlib.sha1(source.encode()).hexdigest()

        return with_time


def stopped_store(request, kind):
    url, monkeypatch = (request.getfixturevalue(each) for each in (f"{kind}_url", "monkeypatch"))
    return StoppedStore(url, monkeypatch, request.getfixturevalue("stack"))


@pytest.fixture(params=STORES)
def stopped(request, monkeypatch):
    return stopped_store(request, request.param)


@pytest.fixture(params=["manual", "thread", "asyncio", *STORES])
def place(request, monkeypatch):
    if request.param in STORES:
        return stopped_store(request, request.param)
    world = World(request.param)
    request.addfinalizer(world.close)  # noqa: PT021
    return Memory(world)


@pytest.fixture
def clock():
    return ManualClock(START)
