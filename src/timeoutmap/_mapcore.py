"""The locked steps of `TimeoutMap`: every way in which a key joins, stays or leaves."""

from collections.abc import Iterator
from itertools import repeat
from operator import attrgetter
from sys import is_finalizing
from typing import Any

from ._core.durations import MICROSECOND
from ._core.events import Event, Joined, K, Removed, TimeOut, V
from ._core.plain import has_debugger, note_key
from ._core.table import KeyTable
from ._core.timeline import Timeline
from ._mapping import KEEP, Unset
from ._runtime.engine import CHUNK, Engine
from ._runtime.listeners import Batch


class MapCore(Engine[K, V, Event[K, V]]):
    """Each method here runs under the lock."""

    __slots__ = ("_plain",)

    _plain: set[type]
    _lane_of: Any = attrgetter("_key")

    def _left_at(self, key: K, now: int) -> int:
        """Return the time until a key's deadline, or zero if it is absent.

        Zero expires the key, so that no heartbeat with an earlier reading can undo that answer.
        """
        table = self._table
        if (stamp := table.stamps.get(key)) is None:
            return 0
        if (left := stamp + table.timeout_of(key) - now) > 0:
            return left
        self._timeouts += self._leave(TimeOut, [key], filed=True)
        return 0

    def _left_now(self, key: K) -> int:
        return self._left_at(key, self._time.now())

    def _refresh(self, key: K, value: V | Unset, timeout: int | None) -> bool:
        """Take a heartbeat if it only puts a deadline off, and return whether that was so.

        Unlike the rest, this takes the lock itself, which is nearly twice as fast as a `_step`.
        """
        # A call can switch threads, so none may stand between the look at `_busy` and the lock.
        if is_finalizing() or self._busy or self._line.waiting:
            return False
        table, time = self._table, self._time
        with self._lock:
            try:
                self._busy, read = True, time.read
                if (now := read()) >= self._gate or key not in table.stamps:
                    return False
                if time.lost:
                    now -= time.lost
                if timeout or now >= table.index.earliest:
                    usual = table.timeout_of(key)
                    if (timeout and timeout != usual) or now >= table.stamps[key] + usual:
                        return False
                table.stamps[key] = now
                if value is not KEEP:
                    _released_on_return = table.values.get(key)
                    table.values[key] = value
                return True
            finally:
                self._busy = False

    def _beat(
        self, key: K, value: V | Unset, timeout: int | None, seen_at: int | None, may_join: bool
    ) -> bool:
        """Record a heartbeat. Return whether the key was absent, unless the heartbeat is stale."""
        table = self._table
        seen = now = self._time.now()
        left = self._left_at(key, now)
        usual = table.timeout_of(key)
        span = timeout or usual
        if seen_at is not None:
            seen = self._time.moment(seen_at, now)
            latest = now + left - usual if left else seen
            # A datetime has lost the nanoseconds, and is no older for that.
            if seen + MICROSECOND <= latest or max(seen, latest) + span <= now:
                return False
            seen = max(seen, latest)
        if not left:
            if not may_join:
                return True
            self._join(key, value, span, seen, now)
        else:
            if table.inherited:
                table.inherited.discard(key)
            if value is not KEEP:
                self._litter.append(table.values.get(key))
                table.values[key] = value
            if span == usual:
                table.stamps[key] = seen
            else:
                table.move(key, seen, now, span)
        if span < usual or seen_at is not None:
            self._hasten(seen + span, now)
        return not left

    def _join(self, key: K, value: V | Unset, span: int, seen: int, now: int) -> None:
        table = self._table
        if len(table.stamps) >= self._max_keys or self._delivery.backlog >= self._max_keys:
            self._make_room(now)
        if type(key) not in self._plain:
            note_key(self._plain, key)
        # The value goes first: a reader without the lock who finds the stamp finds it too.
        if value is not KEEP:
            table.values[key] = value
        bucket = table.add(key, seen, now, span)
        table.vacancies = 0
        if audience := self._audiences.get(Joined):
            event: Joined[K, V] = Joined(key, table.values.get(key), self._time.wall(seen))
            self._publish_one(audience, event)
        elif span == table.timeout:
            table.door = bucket
            table.vacancies = min(self._max_keys - len(table.stamps), CHUNK)

    def _beat_many(self, keys: list[K]) -> tuple[int, list[K]]:
        """Take the heartbeats that are alike. Return how many joined, and those still to take."""
        others = self._refresh_many(keys)
        joined = self._join_many(others) if others else 0
        return joined, [] if joined else others

    def _refresh_many(self, keys: list[K]) -> list[K]:
        """Refresh the keys that are plainly present, and return the others."""
        table, now = self._table, self._time.now()
        if table.inherited:
            return keys
        stamps, calm, others = table.stamps, now < table.index.earliest, []
        recent = 0 if calm else now - table.shortest_timeout()
        for key in keys:
            try:
                if key in stamps and (calm or stamps[key] > recent):
                    stamps[key] = now
                    continue
            except (TypeError, ValueError):  # it can't be hashed
                pass
            others.append(key)
        return others

    def _join_many(self, keys: list[K]) -> int:
        """Add all the keys if all are new and fit, and otherwise none. Return how many joined."""
        table, now = self._table, self._time.now()
        room = self._max_keys - max(len(table.stamps), self._delivery.backlog)
        try:
            new = dict.fromkeys(keys, now)
            if len(new) > room or not table.stamps.keys().isdisjoint(new):
                return 0
        except (TypeError, ValueError):
            return 0
        for key in new:
            if type(key) not in self._plain:
                note_key(self._plain, key)
        table.add_many(new, now)
        if audience := self._audiences.get(Joined):
            seen = repeat(self._time.wall(now))
            self._publish(audience, map(Joined, new, repeat(None), seen), len(new))
        return len(new)

    def _value_or_join(self, key: K, value: V) -> tuple[Any]:
        if not self._left_at(key, self._time.now()):
            self._beat(key, value, None, None, True)
        return (self._table.values.get(key),)

    def _take(self, key: K) -> tuple[K, V] | None:
        if not self._left_at(key, self._time.now()):
            return None
        value: Any = self._table.values.get(key)
        self._removals += self._leave(Removed, [key], filed=True)
        return key, value

    def _take_any(self) -> tuple[K, V] | None:
        while deadlines := self._table.stamps:
            # Only `popitem` finds the last key in constant time after many removals.
            key, deadline = deadlines.popitem()
            deadlines[key] = deadline
            if item := self._take(key):
                return item
        return None

    def _take_many(self, keys: list[K]) -> None:
        now = self._time.now()
        live = [key for key in keys if self._left_at(key, now)]
        self._removals += self._leave(Removed, live, filed=True)

    def _poll_once(self) -> float | None:
        if has_debugger():
            self._plain.clear()
        return super()._poll_once()

    def _shortest_timeout(self) -> int:
        return self._table.shortest_timeout()

    def _lapse(self, keys: list[K], now: int) -> int:
        count = self._leave(TimeOut, keys, filed=False)
        self._timeouts += count
        return count

    def _leave(self, kind: Any, keys: list[K], filed: bool) -> int:
        table = self._table
        if table.inherited:
            silent = table.inherited.intersection(keys)
            table.inherited -= silent
            self._litter.append(table.pop(list(silent)))
            keys = [key for key in keys if key not in silent]
        values, seen = table.pop(keys)
        if not (audience := self._audiences.get(kind)):
            self._litter.append(values)
        elif len(keys) == 1:
            self._publish_one(audience, kind(keys[0], values.pop(), self._time.wall(seen[0])))
        else:
            values.reverse()  # popped one by one, so that each is released once it is handled
            events = map(kind, keys, map(list.pop, repeat(values)), map(self._time.wall, seen))
            self._publish(audience, events, len(keys))
        table.tidy(len(keys), filed)
        return len(keys)

    def _describe(self) -> Batch[Joined[K, V]]:
        table = self._table.copy()
        return _as_joins(table, self._time), len(table.stamps)


def _as_joins(table: KeyTable[K, V], time: Timeline) -> Iterator[Joined[K, V]]:
    for key in table.stamps:
        yield Joined(key, table.values.pop(key, None), time.wall(table.stamps[key]))
