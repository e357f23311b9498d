"""The rule of `TimeoutMap`: every way in which a key joins, stays or leaves."""

from collections.abc import Hashable
from itertools import filterfalse, repeat
from typing import Any, Generic, TypeAlias

from .._core.deadlines import Deadlines
from .._core.durations import MICROSECOND_NS
from .._core.events import Event, Joined, K, Removed, Stats, TimeOut, V
from .._runtime.listeners import Batch
from .._runtime.runtime import Runtime
from .mapping import KEEP, Unset
from .pacer import Pacer
from .sweeper import CHUNK, check_backlog, check_room, left_to_parent

Lookup: TypeAlias = tuple[int, Any] | tuple[()]
"""The nanoseconds that a key has left, and its value; or nothing, if it is absent."""


class KeyTable(Generic[K, V]):
    """The keys, with their last heartbeats as stamps. Each method is a step, or part of one.

    The deadline decides, not the poll. So whatever finds a key overdue times it out there and
    then, and only afterwards does its own work.

    Given `held`, a method takes a key for absent unless its value is that very object.
    """

    def __init__(
        self, runtime: Runtime[Event[K, V]], deadlines: Deadlines[K, V], pacer: Pacer, max_keys: int
    ) -> None:
        self.deadlines, self.pacer = deadlines, pacer
        self.promised: set[K] = set()  # the keys that a deferred removal has claimed already
        self._runtime, self._bus, self._timeline = runtime, runtime.bus, pacer.timeline
        self._max_keys = max_keys
        self._timeouts = self._removals = 0

    # Looking.

    def peek(self, key: K, held: object = KEEP) -> Lookup:
        """Look a key up without changing anything, which is safe in the middle of a step."""
        deadlines = self.deadlines
        if (stamp := deadlines.stamps.get(key)) is None or key in self.promised:
            return ()
        left_ns = stamp + deadlines.timeout_of(key) - self._timeline.now()
        return (left_ns, deadlines.values.get(key)) if left_ns > 0 and self._has(key, held) else ()

    def find(self, key: K) -> Lookup:
        if left_ns := self._left_ns(key, self._timeline.now()):
            return left_ns, self.deadlines.values.get(key) if self.deadlines.values else None
        return ()

    def last_seen(self, key: K) -> int | None:
        return self._timeline.wall(self.deadlines.stamps[key]) if self.peek(key) else None

    def copy(self) -> tuple[dict[K, int], dict[K, V]]:
        """Return the stamps and the values, to be walked outside the lock."""
        return self.deadlines.stamps.copy(), self.deadlines.values.copy()

    def stats(self) -> Stats:
        keys, delivery = self.population(), self._runtime.delivery
        counts = keys + self.deadlines.departures, self._timeouts, self._removals
        return Stats(
            keys, *counts, delivery.backlog, self._runtime.caller.errors, self._timeline.stalls
        )

    def _has(self, key: K, held: object) -> bool:
        return held is KEEP or self.deadlines.values.get(key) is held

    def _left_ns(self, key: K, now: int) -> int:
        """Return the time until a key's deadline, or zero if it is absent or times out now."""
        deadlines = self.deadlines
        if (stamp := deadlines.stamps.get(key)) is None:
            return 0
        if (left_ns := stamp + deadlines.timeout_of(key) - now) > 0:
            return left_ns
        self.expire([key], now)
        return 0

    # Heartbeats.

    def beat(self, key: K, value: V | Unset, timeout_ns: int | None, seen_at: int | None) -> bool:
        """Record a heartbeat, and return whether the key joined."""
        deadlines, pacer = self.deadlines, self.pacer
        seen = now = self._timeline.now()
        if deadlines.index.earliest <= now:
            self._left_ns(key, now)  # which times it out if it is overdue
        is_new = key not in deadlines.stamps
        usual_ns = deadlines.timeout_of(key)
        span_ns = timeout_ns or usual_ns
        if seen_at is not None:
            seen = self._timeline.moment(seen_at, now)
            if not is_new and seen < (latest := deadlines.stamps[key]):
                # A datetime has lost the nanoseconds, and is no older for that.
                if seen + MICROSECOND_NS <= latest:
                    return False
                seen = latest
            if seen + span_ns <= now:
                return False
        if is_new:
            self._admit(now)
        elif deadlines.inherited:
            deadlines.inherited.discard(key)
        if value is not KEEP:
            self._set_value(key, value)
        if is_new or span_ns != usual_ns:
            bucket = deadlines.set(key, seen, now, span_ns)
        else:  # the deadline is only put off, which the index needn't know
            bucket, deadlines.stamps[key] = None, seen
        if span_ns < usual_ns or (is_new and seen_at is not None):
            pacer.hasten(seen + span_ns, now)
        elif is_new:
            pacer.note_deadline(seen + span_ns)
        if pacer.calm_until <= now < deadlines.index.earliest:
            pacer.update()
        if not is_new:
            return False
        if Joined in self._bus.audiences:
            self.announce_join(key, seen)
        if bucket is not None and span_ns == deadlines.timeout_ns:
            # The next new keys need none of the above, and can go straight into the same bucket.
            deadlines.arrivals, deadlines.vacancies = bucket, min(self._room(), CHUNK)
        return True

    def announce_join(self, key: K, seen: int) -> None:
        event: Joined[K, V] = Joined(key, self.deadlines.values.get(key), self._timeline.wall(seen))
        self._bus.publish(self._bus.audiences[Joined], iter([event]), 1)

    def beat_many(self, keys: list[K]) -> tuple[int, list[K]]:
        """Take the plain heartbeats. Return how many joined, and the keys that need `beat`."""
        deadlines, now = self.deadlines, self._timeline.now()
        if deadlines.inherited:
            return 0, keys
        others, all_fit = [], len(keys) <= self._room()
        if deadlines.index.earliest <= now or not all_fit:
            # Leave out each key that may be overdue, and each new one that may be refused.
            recent = now - deadlines.timeout_range()[0]
            stamp_of, if_new = deadlines.stamps.get, now if all_fit else recent
            try:
                others = [key for key in keys if stamp_of(key, if_new) <= recent]
            except (TypeError, ValueError):  # a key can't be hashed
                return 0, keys
            keys = list(filterfalse(set(others).__contains__, keys)) if others else keys
        new, refused = deadlines.stamp_many(keys, now)
        if new:
            self._runtime.keep_alive(owes=True)
            self.pacer.note_deadline(now + deadlines.timeout_ns)
            if audience := self._bus.audiences.get(Joined):
                seen = repeat(self._timeline.wall(now))
                self._bus.publish(audience, map(Joined, new, repeat(None), seen), len(new))
        return len(new), others + refused

    def touch(self, key: K, value: V | Unset, held: object) -> tuple[Any] | tuple[()]:
        """Refresh a key if it is present, and return its value."""
        deadlines, now = self.deadlines, self._timeline.now()
        if not (self._left_ns(key, now) and self._has(key, held)):
            return ()
        deadlines.stamps[key] = now
        deadlines.inherited.discard(key)
        if value is not KEEP:
            self._set_value(key, value)
        return (deadlines.values.get(key),)

    def touch_if_calm(self, key: K, value: V | Unset) -> tuple[Any] | tuple[()] | None:
        """Do what `touch` does, with no need to start the map. Return `None` unless all is calm."""
        deadlines, read = self.deadlines, self.pacer.read
        if (reading := read()) >= self.pacer.calm_until:
            return None
        if key not in deadlines.stamps:
            return ()
        deadlines.stamps[key] = reading - self._timeline.lost_ns
        if value is not KEEP:
            self._set_value(key, value)
        return (deadlines.values.get(key),)

    def find_or_join(self, key: K, value: V) -> tuple[Any]:
        if not self._left_ns(key, self._timeline.now()):
            self.beat(key, value, None, None)
        return (self.deadlines.values.get(key),)

    def _set_value(self, key: K, value: V) -> None:
        self._runtime.lock.release_later(self.deadlines.values.get(key))
        self.deadlines.values[key] = value

    def _admit(self, now: int) -> None:
        """Get ready for a new key, or raise `MapFull`."""
        self.deadlines.vacancies = 0
        if self._room() <= 0:
            check_room(self, now, self._max_keys)
            check_backlog(self._runtime, self._max_keys)
        if not self.deadlines.stamps:
            self._runtime.keep_alive(owes=True)

    def _room(self) -> int:
        """Return how many keys may join, even if each gives an event."""
        return self._max_keys - max(len(self.deadlines.stamps), self._runtime.delivery.backlog)

    # Leaving.

    def take(self, key: K, held: object = KEEP) -> tuple[K, V] | tuple[()]:
        if not (self._left_ns(key, self._timeline.now()) and self._has(key, held)):
            return ()
        value: Any = self.deadlines.values.get(key)
        self._removals += self._leave_many(Removed, [key])
        # A finalizer may have cut in above, and been told that the key was its own to take.
        return () if self.promised and key in self.promised else (key, value)

    def take_last(self) -> tuple[K, V] | tuple[()]:
        self.pacer.calm_until = 0  # so that no read sees the last key go and come back
        while stamps := self.deadlines.stamps:
            # `reversed` walks over the slots of all removed keys, and `popitem` trims those away.
            key, stamp = next(reversed(stamps.items()))
            try:
                stamps.popitem()
            finally:
                stamps[key] = stamp
            if item := self.take(key):
                return item
        return ()

    def take_many(self, keys: list[K]) -> None:
        now = self._timeline.now()
        present = [key for key in keys if self._left_ns(key, now)]
        self._removals += self._leave_many(Removed, present)

    def _leave_many(self, kind: Any, keys: list[K]) -> int:
        """Remove present keys, and issue their events as one batch. Return how many were ours."""
        deadlines, lock = self.deadlines, self._runtime.lock
        if left_to_parent(self._runtime, deadlines):
            silent = deadlines.inherited.intersection(keys)
            deadlines.inherited -= silent
            lock.release_later([deadlines.discard(key) for key in silent])
            keys = [key for key in keys if key not in silent]
        values, stamps = [], []
        for value, stamp in map(deadlines.discard, keys):
            values.append(value)
            stamps.append(stamp)
        if audience := self._bus.audiences.get(kind):
            values.reverse()  # popped one by one, so that each is released once it is handled
            seen = map(self._timeline.wall, stamps)
            events = map(kind, keys, map(list.pop, repeat(values)), seen)
            self._bus.publish(audience, events, len(keys))
            deadlines.vacancies = 0  # the events have taken up room
        else:
            lock.release_later(values)
        if not deadlines.stamps:
            deadlines.vacancies = 0  # the next new key has to pass `_admit`
            self._runtime.keep_alive(owes=False)
        return len(keys)

    # The `Table` protocol.

    def population(self) -> int:
        return len(self.deadlines.stamps)

    def expire(self, keys: list[K], now: int) -> int:
        count = self._leave_many(TimeOut, keys)
        self._timeouts += count
        return count

    def describe(self, topics: tuple[Hashable, ...]) -> Batch[Joined[K, V]]:
        (stamps, values), wall = self.copy(), self._timeline.wall
        joins = (Joined(key, values.pop(key, None), wall(stamp)) for key, stamp in stamps.items())
        return joins, len(stamps)

    def after_pause(self) -> None:
        pass

    def repair(self) -> None:
        self.promised.clear()
