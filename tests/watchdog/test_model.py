"""Random calls, pauses and lost feeds, beside a model that looks at every key at every tick.

Times are milliseconds.
"""

import random
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter

import pytest
from support import START, PolledClock, at, check_invariants, listening, polled_by_hand

from timeoutmap.schedule import cron
from timeoutmap.watchdog import Watchdog

TICK, MINUTE = 2000, 60_000
TIMEOUT, LATE_AFTER, FEED_TIMEOUT, REMIND_EVERY = 25_000, 15_000, 12_500, 8010
KEYS = ["a", 2, ("c",)]
CALLS = {"heartbeat": 10, "dated": 4, "expect": 4, "start": 4}
CALLS |= {"fail": 2, "snooze": 2, "forget": 2, "snooze_all": 1}

shown = attrgetter(
    "health", "last_seen", "timeout", "deadline", "reason", "started", "snoozed_until"
)


@dataclass
class Key:
    began: int
    heard: int
    seen: int | None = None
    health: str = "new"
    timeout: int = TIMEOUT
    late_after: int = LATE_AFTER
    is_minutely: bool = False
    reason: str | None = None
    failed: float = -inf
    snoozed: float = -inf
    reminder: int = 0
    remind_at: float = inf
    snoozed_until: float = -inf
    rescheduled: int = 0
    may_be_early: bool = True
    max_duration: int | None = None
    starts: list = field(default_factory=list)  # wall times: the first and last since a report

    @property
    def is_down(self):
        """A failure counts at once, even if a snooze holds its alarm back."""
        return self.health == "down" or self.reason is not None

    @property
    def shown(self):
        if self.health == "late" and self.starts:
            return "new" if self.seen is None else "up"
        return "down" if self.is_down else self.health

    @property
    def allowed(self):
        return (self.starts and self.max_duration) or self.timeout


class Model:
    """`now` leaves out the pauses, and `wall` doesn't. The feed is the key `None`."""

    def __init__(self, has_feed):
        self.now = self.wall = 0
        self.now_at, self.keys, self.outages, self.events = {0: 0}, {}, [], []
        self.feed = Key(0, 0, timeout=FEED_TIMEOUT if has_feed else inf)

    def tick(self, pause):
        self.now += TICK
        for _ in range(1 + pause // TICK):
            self.wall += TICK
            self.now_at[self.wall] = self.now
        for key in self.feed, *self.keys.values():  # a snooze ends at a wall time
            if key.snoozed > self.now - TICK:
                left = key.snoozed_until - self.wall
                key.snoozed = self.now + max(left, min(left + pause, 0))

    def heartbeat(self, name, age):
        key, seen = self._watch(name), self.wall - age
        heard = self.now_at[seen]
        waiting = range(self._slot(key, key.seen, key.may_be_early), seen + 1, MINUTE)
        starts = [start for start in key.starts if start > seen]
        answers = any(seen - slot < key.timeout or starts != key.starts for slot in waiting)
        may_be_early = not (key.is_minutely and answers)
        may_be_early = key.may_be_early if seen == key.seen else may_be_early
        silence = self.now - self._silent_from(key, heard, seen, may_be_early)
        is_stale = silence >= key.timeout and (key.is_down or key.seen is None)
        if key.health == "down" and starts:  # it can't end a run that began after it
            is_stale |= self.now >= self.now_at[starts[0]] + key.allowed
        if heard >= key.failed and (key.seen is None or seen >= key.seen) and not is_stale:
            key.heard, key.seen, key.reason, key.may_be_early = heard, seen, None, may_be_early
            key.starts = starts
            if starts or not (key.health == "late" and silence >= key.late_after):
                self._come_up(name, key)
        self.look()  # the key is judged before the feed's return
        if self.feed.heard + self.feed.timeout <= self.now:  # even if a snooze has hidden that
            self.outages.append((self.feed.heard + FEED_TIMEOUT, self.now))
        self.feed.heard, self.feed.seen = self.now, self.wall
        self._come_up(None, self.feed)

    def start(self, name):
        if (key := self.keys.get(name)) and not key.is_down:
            key.starts = [*key.starts[:1], self.wall]

    def expect(self, name, timeout, late_after, is_minutely, max_duration):
        key = self._watch(name)
        key.max_duration, key.may_be_early = max_duration, key.may_be_early or not is_minutely
        if is_minutely != key.is_minutely:
            key.rescheduled = self.wall
        key.timeout, key.is_minutely = timeout or TIMEOUT, is_minutely
        key.late_after = late_after or key.timeout * LATE_AFTER // TIMEOUT

    def fail(self, name, reason):
        key = self._watch(name)
        key.reason, key.failed, key.starts = reason, self.now, []

    def snooze(self, name, span):
        key = self.feed if name is None else self.keys.get(name)
        if key and (span or key.snoozed > self.now):
            key.snoozed, key.snoozed_until = self.now + span, self.wall + span

    def forget(self, name):
        self.keys.pop(name, None)

    def look(self):
        lost = self.feed.heard + self.feed.timeout
        if self.feed.snoozed > self.now:
            return
        if self.feed.health == "down":
            self._remind(None, self.feed)
        elif lost <= self.now:
            self._go_down(None, self.feed, max(lost, self.feed.snoozed))
        for name, key in self.keys.items():
            if (snoozed := self._snoozed(key)) > self.now:
                continue
            if key.health == "down":
                self._remind(name, key)
            elif key.reason is not None:
                self._go_down(name, key, max(key.failed, snoozed))
            else:
                late = inf if key.starts else max(self.origin(key) + key.late_after, snoozed)
                down = max(self.origin(key) + key.allowed, snoozed)
                if key.health != "late" and late < down and late <= min(self.now, lost):
                    key.health = "late"
                    self._tell("Late", name, key)
                if down <= min(self.now, lost):
                    self._go_down(name, key, down)

    def origin(self, key):
        """Return the moment from which the key's silence, or its run, counts."""
        origin = self._silent_from(key, key.heard, key.seen, key.may_be_early)
        origin = self.now_at[key.starts[0]] if key.starts else origin
        for lost, restored in self.outages:
            if origin < restored and lost <= max(origin + key.allowed, self._snoozed(key)):
                origin = restored
                if key.starts or key.seen is None or key.heard < lost:
                    break  # once for each silence
        return origin

    def watched(self):
        paused = self.wall - self.now
        return {
            name: (
                key.shown,
                date(key.seen),
                key.timeout / 1000,
                None if key.is_down else date(self.origin(key) + key.allowed + paused),
                key.reason,
                date(key.starts[0]) if key.starts else None,
                date(self._snoozed(key) + paused) if self._snoozed(key) > self.now else None,
            )
            for name, key in self.keys.items()
        }

    def standing(self):
        """Return what `initial=True` begins with."""
        standing = {None: ("FeedLost", None)} if self.feed.health == "down" else {}
        for name, key in self.keys.items():
            if key.health == "down":
                standing[name] = "Down", key.reason
            elif key.health == "late" and not key.starts:
                standing[name] = "Late", None
        return standing

    def _snoozed(self, key):
        return max(key.snoozed, self.feed.snoozed)

    def _watch(self, name):
        return self.keys.setdefault(name, Key(self.wall, self.now))

    def _slot(self, key, seen, may_be_early):
        answered = 0 if seen is None else seen + may_be_early * MINUTE // 10
        return (max(answered, key.rescheduled) // MINUTE + 1) * MINUTE

    def _silent_from(self, key, heard, seen, may_be_early):
        if not key.is_minutely:
            return heard
        slot = self._slot(key, seen, may_be_early)
        return self.now_at.get(slot, self.now + slot - self.wall)

    def _come_up(self, name, key):
        if key.health in ("late", "down"):
            self._tell("FeedRestored" if name is None else "Recovered", name, key)
        key.health = "up"

    def _go_down(self, name, key, since):
        key.health, key.reminder = "down", 0
        self._alarm(name, key, since)

    def _remind(self, name, key):
        if key.remind_at <= self.now:
            key.reminder += 1
            self._alarm(name, key, max(key.remind_at, self._snoozed(key)))

    def _alarm(self, name, key, due):
        key.remind_at = due
        while key.remind_at <= self.now:
            key.remind_at += REMIND_EVERY
        self._tell("FeedLost" if name is None else "Down", name, key, key.reason, key.reminder)

    def _tell(self, kind, name, key, reason=None, reminder=0):
        self.events.append((name, kind, date(key.seen), reason, reminder))


def date(ms):
    return None if ms is None else at(ms / 1000)


def seconds(ms):
    return ms and ms / 1000


def options(has_feed):
    return {
        "late_after": LATE_AFTER / 1000,
        "remind_every": REMIND_EVERY / 1000,
        "feed_timeout": FEED_TIMEOUT / 1000 if has_feed else None,
        "pauses": "forgive",
    }


def random_call(dice, model, dog):
    key = dice.choice(KEYS)
    match dice.choices(list(CALLS), list(CALLS.values()))[0]:
        case "heartbeat":
            model.heartbeat(key, 0)
            dog.heartbeat(key)
        case "dated":
            age = min(dice.randint(1, 20) * TICK, model.wall)
            model.heartbeat(key, age)
            dog.heartbeat(key, date(model.wall - age))
        case "expect":
            timeout, late_after = dice.choice([None, 35_000, 45_000]), dice.choice([None, 11_000])
            schedule = cron("* * * * *").in_zone("UTC") if dice.random() < 0.3 else None
            max_duration = dice.choice([None, 13_000, 55_000])
            model.expect(key, timeout, late_after, bool(schedule), max_duration)
            dog.expect(
                key,
                timeout=seconds(timeout),
                late_after=seconds(late_after),
                schedule=schedule,
                max_duration=seconds(max_duration),
            )
        case "start":
            model.start(key)
            dog.start(key)
        case "snooze_all":
            model.snooze(None, span := dice.choice([0, 5000, 41_000]))
            dog.snooze_all(span / 1000)
        case "fail":
            model.fail(key, reason := dice.choice(["", "disk"]))
            dog.fail(key, reason)
        case "snooze":
            model.snooze(key, span := dice.choice([0, 5000, 41_000]))
            dog.snooze(key, span / 1000)
        case "forget":
            model.forget(key)
            dog.forget(key)


def compare(seed, steps, dogs, model, pass_time, settle):
    dice, news, kinds = random.Random(seed), listening(dogs[0], settle, group=None), set()

    resumed = 0

    def check():
        model.look()
        heard = [
            (
                e.key,
                type(e).__name__,
                e.last_seen,
                getattr(e, "reason", None),
                getattr(e, "reminder", 0),
            )
            for e in news()
        ]
        for key in None, *KEYS:
            assert [e for e in heard if e[0] == key] == [e for e in model.events if e[0] == key]
        kinds.update(event[1] for event in heard)
        model.events.clear()

    for _ in range(steps):
        if dice.random() < 0.6:
            random_call(dice, model, dice.choice(dogs))
            check()
        else:
            for _ in range(dice.choice([1, 1, 1, 2, 3, 9])):
                # One that is no longer than the run before it is within the limit on forgiveness.
                pause = dice.choice([0] * 7 + [10 * TICK * (model.now >= resumed + 10 * TICK)])
                model.tick(pause)
                resumed = model.now if pause else resumed
                pass_time((TICK + pause) / 1000)
                check()
        dog = dice.choice(dogs)
        assert model.watched() == {key: shown(each) for key, each in dog.watched().items()}
        snapshot = []
        with dog.subscribe(snapshot.append, initial=True, group=None):
            settle()
        standing = {e.key: (type(e).__name__, getattr(e, "reason", None)) for e in snapshot}
        assert (standing, len(snapshot)) == (model.standing(), len(standing))
    return kinds


@pytest.mark.parametrize("seed", range(24))
def test_in_memory(monkeypatch, seed):
    def pass_time(seconds):
        clock.jump(seconds)
        poll()

    def settle():
        check_invariants(dog)
        dog.flush()

    # With a poll each second and a second of slack, time runs on for one tick.
    poll, clock, has_feed = polled_by_hand(monkeypatch), PolledClock(START), seed % 4 > 0
    index = "sorted" if seed % 3 else "scan"
    with Watchdog(
        TIMEOUT / 1000, clock=clock, frequency=1, index=index, **options(has_feed)
    ) as dog:
        kinds = compare(seed, 400, [dog], Model(has_feed), pass_time, settle)
    assert len(kinds) == 3 + 2 * has_feed


@pytest.mark.parametrize("seed", [0, 7])
def test_on_a_store(stopped, seed):
    def pass_time(seconds):
        stopped.jump(TICK / 1000)
        stopped.clock._reading += int(seconds * 1000 - TICK) * 10**6  # while all are frozen

    dogs = [stopped.make(TIMEOUT / 1000, **options(has_feed=True)) for _ in range(2)]
    assert len(compare(seed, 100, dogs, Model(has_feed=True), pass_time, stopped.settle)) == 5
