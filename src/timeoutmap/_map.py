"""`TimeoutMap` as its users see it, and the paths that need no lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from datetime import datetime
from itertools import repeat, starmap
from sys import gettrace
from typing import Any, TypeVar, overload

from ._core.clock import Clock
from ._core.durations import NEVER, SECOND, Duration, nanoseconds, timestamp, to_datetime
from ._core.events import Event, Joined, K, Removed, TimeOut, V
from ._core.plain import all_plain, plain_types
from ._mapcore import MapCore
from ._mapping import KEEP, FleetingMapping, Unset, beat_in_chunks, in_chunks
from ._runtime.engine import CHUNK, IndexName, Pauses
from ._runtime.listeners import Subscription
from ._runtime.service import DriverName, ErrorHandler
from ._runtime.streams import Stream

T = TypeVar("T")

_KINDS = Joined, TimeOut, Removed
_IF_PRESENT: Any = object()  # as `seen_at`: now, but only for a key that is present


class TimeoutMap(MapCore[K, V], FleetingMapping[K, V]):
    """A thread-safe mapping whose keys leave, and are reported, when their heartbeats stop.

    A heartbeat at `t` keeps its key present until just before `t + timeout`. Reads never refresh.
    Keep a reference to the map: one that is dropped stops. Durations are seconds or `timedelta`s.

    Args:
        timeout: The silence after which a key times out.
        on_timeout: A first callback for `TimeOut` events.
        frequency: The longest time between polls. At most a tenth of the timeout; 2 s by default.
        index: `"sorted"` looks only at the keys that are due, and wakes for the earliest.
            `"scan"` keeps no index, and walks all keys at a poll.
        driver: Where polls and callbacks run: on threads, on the running `"asyncio"` loop, or in
            `sweep` and `flush` (`"manual"`).
        executor: Runs the thread driver's callbacks, in place of a pool of our own.
        pauses: Whether time for which this process was frozen is forgiven, or counts as silence.
        max_keys: A new key raises `MapFull` at this many live keys, or undelivered events.
        on_error: Gets `(exception, event)` when a callback raises. By default that is logged.
        clock: A `timeoutmap.testing.ManualClock`, for tests.
    """

    __slots__ = ("_newcomer", "_readings")

    def __init__(
        self,
        timeout: Duration,
        *,
        on_timeout: Callable[[TimeOut[K, V]], object] | None = None,
        frequency: Duration | None = None,
        index: IndexName = "sorted",
        driver: DriverName = "thread",
        executor: Executor | None = None,
        pauses: Pauses = "forgive",
        max_keys: int = 10_000_000,
        on_error: ErrorHandler | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._plain = plain_types()
        super().__init__(
            nanoseconds("timeout", timeout),
            frequency=frequency,
            index=index,
            driver=driver,
            executor=executor,
            pauses=pauses,
            max_keys=max_keys,
            on_error=on_error,
            clock=clock,
        )
        self._newcomer: list[Any] = [None]
        self._readings = starmap(self._time.read, repeat(()))
        if on_timeout is not None:
            self.on_timeout(on_timeout)

    # Heartbeats.

    def insert_or_update(
        self,
        key: K,
        value: V | Unset = KEEP,
        timeout: Duration | None = None,
        seen_at: datetime | None = None,
    ) -> bool:
        """Record a heartbeat, and return whether the key joined.

        The key keeps its `value` (at first `None`) and its own `timeout` until they are given
        again or it leaves. `seen_at` dates a heartbeat that was queued: one that is past its
        deadline, or older than the last, changes nothing, and a future one counts as now.
        """
        span = timeout if timeout is None else nanoseconds("timeout", timeout)
        if seen_at is not None and seen_at is not _IF_PRESENT:
            return self._beat_in_turn(key, value, span, seen_at)
        if gettrace() or not (
            type(key) in self._plain or (type(key) is tuple and all_plain(self._plain, key))
        ):
            if not self._refresh(key, value, span):
                return self._beat_in_turn(key, value, span, seen_at)
            if self._later:
                self._step(int)  # an empty step runs those that were put off
            return False

        # From here until all is written nothing makes a call, not even to read the clock, so no
        # other thread runs. See `plain.py`.
        for now in self._readings:  # noqa: B007
            break
        if now < self._gate and not self._busy:
            table = self._table
            stamps = table.stamps
            if self._time.lost:
                now -= self._time.lost
            if key in stamps:
                if span or now >= table.index.earliest:  # until then, no key is overdue
                    own = table.timeouts
                    usual = own[key] if key in own else table.timeout  # noqa: SIM401
                    if (span and span != usual) or now >= stamps[key] + usual:
                        return self._beat_in_turn(key, value, span, seen_at)
                stamps[key] = now
                if value is not KEEP:
                    table.values[key] = value
                return False
            if (
                table.vacancies
                and seen_at is span  # both are `None`
                and Joined not in self._audiences
                and self._delivery.backlog < self._max_keys
            ):
                table.vacancies -= 1
                stamps[key] = now
                if value is not KEEP:
                    table.values[key] = value
                self._newcomer[0] = key
                table.door += self._newcomer  # `append` is a call, which a profiler may hook
                self._newcomer[0] = None
                return True
        return self._beat_in_turn(key, value, span, seen_at)

    def _beat_in_turn(
        self, key: K, value: V | Unset, span: int | None, seen_at: datetime | None
    ) -> bool:
        if self._time.is_waiting:
            self._let_poller_in()
        may_join = seen_at is not _IF_PRESENT
        stamp = timestamp("seen_at", seen_at) if may_join and seen_at is not None else None
        absent = self._step(self._beat, (key, value, span, stamp, may_join), True)
        if absent is None:
            return not may_join if self._closed else key not in self
        return absent

    _heartbeat = insert_or_update

    def insert_or_update_many(self, keys: Iterable[K]) -> int:
        """Record a heartbeat for each key, and return how many joined.

        If a key is refused (`MapFull`, or it isn't hashable), the rest are recorded all the same,
        and then the error is raised.
        """
        # A generator is user code, so it is drawn from outside the lock.
        return beat_in_chunks(in_chunks(keys, CHUNK), self._beat_chunk, self._heartbeat)

    def _beat_chunk(self, chunk: list[K]) -> tuple[int, list[K]]:
        if self._time.is_waiting:
            self._let_poller_in()
        return self._step(self._beat_many, (chunk,), True) or (0, chunk)

    def touch(self, key: K, value: V | Unset = KEEP) -> bool:
        """Refresh a key only if it is present, and return whether it was."""
        return not self._heartbeat(key, value, None, _IF_PRESENT)

    def __setitem__(self, key: K, value: V) -> None:
        self._heartbeat(key, value)

    @overload
    def setdefault(self: "TimeoutMap[K, T | None]", key: K, default: None = None) -> T | None: ...
    @overload
    def setdefault(self, key: K, default: V) -> V: ...
    def setdefault(self, key: K, default: Any = None) -> Any:
        """Return a present key's value without refreshing it, or add the key with `default`."""
        found = self._step(self._value_or_join, (key, default), True)
        return found[0] if found else self.get(key, default)

    # Removal.

    def remove(self, key: K) -> bool:
        """Take a key out without a timeout, and return whether it was present."""
        return bool(self._step(self._take, (key,), True)) or bool(self._later and key in self)

    def _pop(self, key: K, default: Any) -> Any:
        if item := self._step(self._take, (key,), True):
            return item[1]
        # The step may have been put off, or ignored.
        return self._get(key, default) if self._later or self._closed else default

    def popitem(self) -> tuple[K, V]:
        """Remove the key that joined last, and return it with its value."""
        if self._holds_lock():  # a step that is put off must know its key
            for key in reversed(list(self)):
                return key, self.pop(key)
        elif item := self._step(self._take_any, (), True):
            return item
        raise KeyError("popitem(): the map is empty, or closed")

    def clear(self) -> None:
        """Remove every key."""
        for chunk in in_chunks(list(self), CHUNK):
            self._step(self._take_many, (chunk,), True)

    # Reads.

    def _left(self, key: Any) -> int:
        """Return the nanoseconds until a key's deadline, or zero if it is absent."""
        # `lost` changes only once the gate has been passed, so read the two before the clock.
        table, time = self._table, self._time
        gate, lost, departures, read = self._gate, time.lost, table.departures, time.read
        if (reading := read()) < gate:
            if (stamp := table.stamps.get(key)) is None:
                return 0
            left = stamp - reading + (table.timeout_of(key) if table.timeouts else table.timeout)
            if (left := left + lost if lost else left) > 0 and table.departures == departures:
                return left
        if (found := self._step(self._left_now, (key,))) is not None:
            return found
        return max(table.stamps.get(key, -NEVER) + table.timeout_of(key) - time.now(), 0)

    def __contains__(self, key: object) -> bool:
        return self._left(key) > 0

    def _get(self, key: K, default: Any) -> Any:
        table = self._table
        departures = table.departures
        if not self._left(key):
            return default
        value = table.values.get(key)
        if table.departures == departures:
            return value
        return self._look(table.value_of, key, default)  # perhaps this very key left just now

    def remaining(self, key: K) -> float:
        """Return the seconds until a key times out. Raises KeyError if it is absent."""
        if left := self._left(key):
            return left / SECOND
        raise KeyError(key)

    def last_seen(self, key: K) -> datetime:
        """Return the time of a key's last heartbeat, in UTC. Raises KeyError if it is absent."""
        if not self._left(key) or (stamp := self._table.stamps.get(key)) is None:
            raise KeyError(key)
        return to_datetime(self._look(self._time.wall, stamp))

    def __len__(self) -> int:
        table, time = self._table, self._time
        gate, lost, read = self._gate, time.lost, time.read
        if (reading := read()) >= gate or reading - lost >= table.index.earliest or self._busy:
            self._catch_up()
        return len(table.stamps)

    def __iter__(self) -> Iterator[K]:
        self._catch_up()
        return iter(self._look(lambda: self._table.stamps.copy()))

    def _items(self) -> Iterator[tuple[K, Any]]:
        self._catch_up()
        table = self._look(self._table.copy)
        return zip(table.stamps, map(table.values.get, table.stamps), strict=True)

    def __repr__(self) -> str:
        state = "closed, " if self._closed else ""
        seconds = self._table.timeout / SECOND
        return f"<{type(self).__name__}: {state}timeout {seconds:g} s, {len(self)} key(s)>"

    # Events.

    def on_timeout(self, callback: Callable[[TimeOut[K, V]], T]) -> Callable[[TimeOut[K, V]], T]:
        """Add a callback for `TimeOut` events, and return it, so that this works as a decorator."""
        self._subscribe(callback, [TimeOut], None)
        return callback

    def subscribe(
        self,
        callback: Callable[[Joined[K, V] | TimeOut[K, V] | Removed[K, V]], object],
        initial: bool = False,
    ) -> Subscription:
        """Add a callback for all events. With `initial`, it first gets a `Joined` for each key."""
        return self._subscribe(callback, _KINDS, MapCore._describe if initial else None)

    def events(self, initial: bool = False, max_backlog: int = 10_000) -> Stream[Event[K, V]]:
        """Return the events from now on, as a stream. `initial` is as for `subscribe`.

        A reader that falls more than `max_backlog` events behind loses them. It gets `Gap()`,
        then a fresh snapshot if `initial`, and then the events from that moment on.
        """
        return self._stream(_KINDS, MapCore._describe if initial else None, max_backlog)
