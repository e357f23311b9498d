"""The time, the processes and the store. Times are seconds since the start of the run."""

import heapq
import itertools
import random
import sqlite3
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from unittest.mock import patch

from timeoutmap import StoreUnavailable
from timeoutmap._stores.sql import Access
from timeoutmap._stores.sqlite import SQLiteStore
from timeoutmap.shared._steps import Steps
from timeoutmap.testing import ManualClock

START = 1_800_000_000  # on the store's clock
LEASE = 2
RETRY = 0.05  # how soon a link tries again after a failure


class Violation(AssertionError):
    """The library has broken a promise."""


class World:
    """An *actor* is a generator that yields the seconds for which it sleeps."""

    def __init__(self, seed, path):
        self.seed, self.random = seed, random.Random(seed)
        self.path, self.url = path, f"sqlite:///{path}"
        self.now = 0.0
        self.clock_error = 0.0  # the sum of the steps of the store's clock
        self.subjects, self.processes = [], []
        self.conditions = Counter()  # the faults that are going on, by kind and victim
        self.latency = 0.0  # of each call by a process that is slow
        self.is_calm = False  # from then on, nothing goes wrong
        self.is_stalled = False
        self.is_over = False
        self.trace, self.violations = [], []
        self.opening = None  # the member whose object is being made
        self._agenda, self._serials = [], itertools.count()
        with closing(SQLiteStore(path, create=True)) as store:
            store.names()  # this makes the tables
        self.db = sqlite3.connect(path, isolation_level=None)  # for the checks, and for losing data

    @property
    def wall(self):
        return START + self.now + self.clock_error

    @property
    def living(self):
        return [process for process in self.processes if process.is_alive]

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, text):
        self.trace.append(f"{self.now:9.3f}  {text}")

    def require(self, holds, problem):
        """This doesn't raise, since the library would catch that in a callback."""
        if not holds:
            self.note(f"VIOLATION: {problem}")
            self.violations.append(f"at {self.now:.3f} s, {problem}")

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._serials), action))

    def spawn(self, actor):
        def resume():
            if (seconds := next(actor, None)) is not None:
                self.after(seconds, resume)

        self.after(0, resume)

    def run_for(self, seconds):
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end and not self.violations:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        self.now = max(self.now, end)

    def stall(self, seconds):
        """Hold the caller up in the middle of its work, while all else goes on.

        There is one stack, so only one caller can be held up at a time. Others pass at once.
        """
        if not self.is_stalled:
            self.is_stalled = True
            self.run_for(seconds)
            self.is_stalled = False

    @contextmanager
    def condition(self, kind, victim=None):
        """Without a victim, it holds for every process."""
        self.note(f"{victim or 'all'}: {kind}")
        self.conditions[kind, victim] += 1
        yield
        self.conditions[kind, victim] -= 1
        self.note(f"{victim or 'all'}: no longer {kind}")

    @contextmanager
    def installed(self):
        """Take from the library all that would differ between two runs."""
        tokens = random.Random(self.random.random())
        replacements = {
            "secrets.token_hex": lambda size: tokens.randbytes(size).hex(),
            "os.urandom": tokens.randbytes,
            "timeoutmap._stores.races.random": tokens,
            "timeoutmap._stores.races.sleep": self._sleep,
            "timeoutmap._stores.sqlite.SQLiteStore": lambda *args: FaultyStore(self.opening, *args),
            "timeoutmap.shared._stored.Steps": PacedSteps,
        }
        for name, module in list(sys.modules.items()):
            if name.startswith("timeoutmap.") and vars(module).get("monotonic") is time.monotonic:
                replacements[f"{name}.monotonic"] = lambda: self.now
        with ExitStack() as stack:
            for target, replacement in replacements.items():
                stack.enter_context(patch(target, replacement))
            stack.callback(self._end)
            yield

    def _sleep(self, seconds):
        self.require(not self.is_stalled, "a process lost a race, though no other ran meanwhile")
        if self.violations:
            raise Violation(self.violations[0])
        self.stall(seconds)

    def _end(self):
        for process in self.living:
            process.crash()
        for process in self.processes:
            for member in process.members.values():
                if member.object is not None:
                    member.object.close()
        self.db.close()


class PacedSteps(Steps):
    """A manual clock moves a map's time by itself, and so skips the rule that is to be tested."""

    def __init__(self, *args):
        super().__init__(*args)
        self._by_clock = False


class ProcessClock(ManualClock):
    """Its readings are a process's monotonic clock, and its wall time is the store's."""

    def __init__(self, world):
        super().__init__()
        self._world, self._uptime_ns = world, world.random.randrange(10**6) * 10**6

    def read(self):
        return self._uptime_ns + round(self._world.now * 1e9)

    def origin(self):
        return START * 10**9 + round(self._world.clock_error * 1e9) - self._uptime_ns


class FaultyStore(SQLiteStore):
    """Each transaction is a request and a reply, and anything may happen before either arrives."""

    def __init__(self, member, *args):
        super().__init__(*args)
        self._member = member
        member.stores.append(self)

    def run(self, step, access):
        member, process = self._member, self._member.process
        began = process.world.now
        self._travel()
        result = super().run(step, access)
        member.transactions += 1
        member.subject.on_transaction(member, wrote=access is not Access.READ)
        self._travel()
        member.longest_trip = max(member.longest_trip, process.world.now - began)
        if process.suffers("losing replies") and process.world.chance(0.3):
            member.mishaps += 1
            raise StoreUnavailable("the reply was lost")
        return result

    def _travel(self):
        member, process = self._member, self._member.process
        world, began = process.world, process.world.now
        if process.is_alive:
            if process.traps and not world.is_stalled and world.chance(0.3):
                process.traps.pop()()
            elif process.suffers("slow"):
                world.stall(world.latency / 2)
            elif member.is_open and world.chance(0.02):  # so that processes race
                world.stall(world.random.uniform(0, 0.004))
        member.mishaps += world.now > began
        if not process.is_alive or process.suffers("cut off"):
            member.mishaps += 1
            raise StoreUnavailable("the store is out of reach")


class Process:
    """One life of a program. It has a member for each subject."""

    def __init__(self, world):
        self.world, self.name = world, f"p{len(world.processes)}"
        self.clock = ProcessClock(world)
        self.is_alive = True
        self.traps = []  # what is to happen in the middle of one of its next steps
        self.members = {subject: Member(self, subject) for subject in world.subjects}
        world.processes.append(self)  # for good, so that no finalizer runs during the simulation
        world.note(f"{self} starts")

    def __str__(self):
        return self.name

    def suffers(self, kind):
        conditions = self.world.conditions
        return bool(conditions.get((kind, self)) or conditions.get((kind, None)))

    def crash(self):
        """Its code may run on to the end of a step, but can no longer reach anything."""
        if self.is_alive:
            self.is_alive = False
            self.world.note(f"{self} is gone")
            for member in self.members.values():
                for store in member.stores:
                    store.close()

    def close(self):
        self.world.note(f"{self} closes")
        for member in self.members.values():
            if member.is_ready:
                member.call(member.object.close)
                member.is_open = False
        self.crash()


class Member:
    """One object of the library in one process. This plays the part of its threads."""

    def __init__(self, process, subject):
        self.process, self.subject, self.world = process, subject, process.world
        self.object, self.stores = None, []
        self.is_open = self.is_busy = False
        self.transactions = self.mishaps = 0
        self.longest_trip = 0.0
        self._is_set_up = False
        self._due = float("inf")
        self.wake(self.world.random.uniform(0, 0.01))

    def __str__(self):
        return f"{self.process}.{self.subject.name}"

    @property
    def is_running(self):
        return self.is_open and self.process.is_alive and not self.process.suffers("frozen")

    @property
    def is_ready(self):
        """Whether it can make a call that needs the store."""
        return self.is_running and not self.is_busy

    def call(self, function, *args):
        """Make a call that needs the store. Return whether it succeeded."""
        self.is_busy = True
        try:
            function(*args)
        except StoreUnavailable:
            return False
        finally:
            self.is_busy = False
        return True

    def wake(self, after=0.0):
        if self.world.now + after < self._due:
            self._due = self.world.now + after
            self.world.after(after, partial(self._take_turn, self._due))

    def _take_turn(self, due):
        if due == self._due and self.process.is_alive:
            self._due = float("inf")
            if self.is_busy or self.process.suffers("frozen"):
                self.wake(RETRY)
            elif not self.call(self._round):
                self._due = float("inf")  # after a failure, no write wakes a link early
                self.wake(RETRY)

    def _round(self):
        subject, world = self.subject, self.world
        if self.object is None:
            world.opening = self
            self.object = subject.open(store=world.url, name=subject.name, clock=self.process.clock)
        if not self._is_set_up:
            subject.set_up(self)
            self.is_open = self._is_set_up = True
        transactions, mishaps = self.transactions, self.mishaps
        self.wake(max(subject.poll(self), 0.001))
        if self.mishaps == mishaps and self.transactions > transactions:
            subject.on_clean_poll(self)
        world.after(world.random.uniform(0, 0.02), self._run_callbacks)

    def _run_callbacks(self):
        if self.is_running:
            self.object._runtime.lend_thread()
