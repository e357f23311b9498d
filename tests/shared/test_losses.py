"""A store loses data just before each step of some work in turn, and again while that is mended."""

import sqlite3
from contextlib import ExitStack, closing
from itertools import count, product

import pytest
from support import START, at

from timeoutmap import Presence
from timeoutmap._stores.sqlite import SQLiteStore
from timeoutmap.schedule import Scheduler, every, once
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Down, Watchdog


class Trial:
    """One run of a scenario, which opens its objects, and then works between `arm` and `disarm`."""

    def __init__(self, path, stack, loss, steps):
        self.clock = ManualClock(START)
        self._path, self._stack, self._loss, self._steps = path, stack, loss, steps
        self._db = stack.enter_context(closing(sqlite3.connect(path, isolation_level=None)))
        self._snapshot = stack.enter_context(closing(sqlite3.connect(":memory:")))
        self._is_armed, self.steps_taken = False, 0

    def open(self, kind, **options):
        made = kind(
            store=f"sqlite:///{self._path}", clock=self.clock, on_error=lambda *_: None, **options
        )
        self._stack.callback(made.close)
        self.clock.advance(1)
        self._db.backup(self._snapshot)
        return made

    def arm(self):
        self.clock.advance(1)
        if self._loss == "last writes":
            self._db.backup(self._snapshot)
        self._is_armed = True

    def disarm(self):
        self.clock.advance(1)
        self._is_armed = False
        self.clock.advance(1)

    def before_step(self):
        if not self._is_armed:
            return
        if self.steps_taken in self._steps:
            self.clock.jump(0.002)
            self._lose()
        if (steps_taken := self.steps_taken + 1) > 1000:
            self._is_armed = False
            pytest.fail("the work never ends")
        self.steps_taken = steps_taken

    def _lose(self):
        if self._loss != "all":
            self._snapshot.backup(self._db)
            return
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'timeoutmap%'"
        for (table,) in self._db.execute(tables).fetchall():
            self._db.execute(f"DELETE FROM {table}")


def a_map(trial):
    """It restores nothing, but goes on."""
    online = trial.open(SharedTimeoutMap, timeout=10, name="online", pauses="count")
    heard, paged = [], []
    online.on_timeout(lambda event: heard.append(event.key), group=None)
    online.on_timeout(lambda event: paged.append(event.key), group="pager")
    trial.arm()
    online["a"] = 1
    trial.clock.advance(11)
    trial.disarm()
    online["b"] = 2
    trial.clock.advance(11)
    assert (heard[-1], paged[-1]) == ("b", "b")


def a_watchdog(trial):
    dog, paged, digested = trial.open(Watchdog, timeout=100), set(), []
    dog.on_alarm(lambda event: paged.add(event.key), group="pager")
    dog.on_digest(lambda digest: digested.extend(digest.events), wait=1, group="chat")
    dog.expect("old", timeout=5)
    dog.fail("failed", "disk")
    trial.arm()
    dog.expect("new", timeout=6)
    dog.flush()
    trial.disarm()
    timeouts = {key: each.timeout for key, each in dog.watched().items()}
    assert timeouts == {"old": 5, "new": 6, "failed": 100}
    trial.clock.advance(10)
    assert paged == {each.key for each in digested if isinstance(each, Down)} == set(timeouts)


def a_presence(trial):
    chat = trial.open(Presence, timeout=100)
    chat.join("lobby", "old", device="tab")
    chat.set_info("offline", "asleep")
    trial.arm()
    chat.join("lobby", "new", device="tab")
    chat.set_info("new", "busy")
    chat.flush()
    trial.disarm()
    assert set(chat.members("lobby")) == {"old", "new"}
    assert [each.info for each in chat.contacts(["offline", "new"]).values()] == ["asleep", "busy"]


def a_scheduler(trial, starts_first=False):
    jobs = trial.open(Scheduler, tz="UTC")
    jobs.task("remind")(print)
    if starts_first:
        jobs.start()
    trial.arm()
    jobs.add("job", every(1000), print)
    jobs.add("reminder", once(at(1000)), "remind")
    jobs.start()
    trial.disarm()
    assert {job.id for job in jobs.jobs()} == {"job", "reminder"}


def a_started_scheduler(trial):
    a_scheduler(trial, starts_first=True)


# A job and the registry's note of it are two writes, so a scheduler can't see a loss of just the
# first. Hence it isn't tried with "last writes".
CASES = [
    *product([a_map, a_watchdog, a_presence], ["all", "rollback", "last writes"]),
    *product([a_scheduler, a_started_scheduler], ["all", "rollback"]),
]


@pytest.mark.parametrize("again_after", [0, 7, 11])
@pytest.mark.parametrize(("scenario", "loss"), CASES)
def test_a_loss_may_come_before_any_step(scenario, again_after, loss, tmp_path, monkeypatch):
    plain = SQLiteStore.run
    monkeypatch.setattr(SQLiteStore, "run", lambda *args: trial.before_step() or plain(*args))
    for first in count():
        with ExitStack() as stack:
            trial = Trial(tmp_path / f"{first}.db", stack, loss, {first, first + again_after})
            scenario(trial)
        if trial.steps_taken <= first:
            break
    assert first > 5
