"""`SharedTimeoutMap` as its users see it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from datetime import datetime
from functools import partial
from typing import Any, overload

from typing_extensions import TypeVar

from .._core.arguments import one_of
from .._core.durations import MILLISECOND, SECOND, Duration, nanoseconds, timestamp, to_datetime
from .._core.errors import InvalidValue
from .._core.events import Event, K, TimeOut, V
from .._core.stats import Stats
from .._mapping import KEEP, FleetingMapping, Unset, beat_in_chunks, in_chunks
from .._runtime.engine import Pauses
from .._runtime.listeners import Subscription
from .._runtime.service import DriverName, ErrorHandler
from .._runtime.signal import Errand
from .._runtime.streams import Stream
from .._stores.codec import decode_key, decode_value, encode_key, encode_value
from .._stores.protocols import BATCH, Beat, Mode, Row, Terms
from ._events import KINDS, SharedEvents, refuse_gaps
from ._outbox import Heartbeats
from ._service import milliseconds

T = TypeVar("T", default=Any)
OnTimeout = Callable[[TimeOut[K, V]], T]


class SharedTimeoutMap(SharedEvents[K, V], FleetingMapping[K, V]):
    """A `TimeoutMap` that many processes share, through SQLite or Redis.

    Heartbeats are buffered and never block. Every other call sends them first, takes a round trip,
    and raises `StoreUnavailable` in an outage. Keys are `str`, `int`, `bytes` or tuples of them,
    and values are JSON.

    Args:
        timeout: The silence after which a key that this process writes times out.
        store: `sqlite:///path.db`, `redis://host/0`, or a redis-py client.
        name: Which of the store's maps this is.
        pauses: `"forgive"` stops the map's time while no process polls, which suits presence.
            `"count"` suits sessions and short-lived processes. All processes must agree.
        lease: How long a group waits for a handler that has died.
        max_keys: A heartbeat raises `MapFull` while this many keys await the store.

    The other options are those of `TimeoutMap`.
    """

    def __init__(
        self,
        timeout: Duration,
        *,
        store: object,
        name: str,
        pauses: Pauses,
        lease: Duration = 10,
        frequency: Duration | None = None,
        driver: DriverName = "thread",
        executor: Executor | None = None,
        max_keys: int = 10_000_000,
        on_error: ErrorHandler | None = None,
    ) -> None:
        span = nanoseconds("timeout", timeout)
        self._timeout = milliseconds(span)
        self._lease = nanoseconds("lease", lease) / SECOND
        self._groups, self._unserved = {}, []
        super().__init__(
            span,
            store=store,
            name=name,
            terms=Terms("map", one_of("pauses", pauses, ("forgive", "count"))),
            frequency=frequency,
            driver=driver,
            executor=executor,
            max_keys=max_keys,
            on_error=on_error,
        )
        self._period = min(self._period, self._lease / 8)

    def _new_outbox(self) -> Heartbeats:
        return Heartbeats(self._max_keys, self._keys, self._timeout, self._leash)

    # Buffered writes.

    def insert_or_update(
        self,
        key: K,
        value: V | Unset = KEEP,
        timeout: Duration | None = None,
        seen_at: datetime | None = None,
    ) -> None:
        """Buffer a heartbeat, which counts from its arrival. See `TimeoutMap.insert_or_update`."""
        beats: tuple[Beat, ...] = ()
        if value is not KEEP or timeout is not None or seen_at is not None:
            beat = Beat(
                "" if value is KEEP else encode_value(value),
                0 if timeout is None else milliseconds(nanoseconds("timeout", timeout)),
                0 if seen_at is None else max(timestamp("seen_at", seen_at) // MILLISECOND, 1),
            )
            beats = (beat,)
        text = encode_key(key)
        if self._open or self._may_write_now():
            self._outbox.add(text, beats)

    def insert_or_update_many(self, keys: Iterable[K]) -> None:
        """Buffer a heartbeat for each key. A refused key raises, after the rest count."""
        beat_in_chunks(
            in_chunks(keys, BATCH),
            lambda chunk: (0, chunk if self._may_write_now() else []),
            lambda key: self._outbox.add(encode_key(key), ()),
        )

    def __setitem__(self, key: K, value: V) -> None:
        self.insert_or_update(key, value)

    # Writes that take a round trip.

    def _write(self, key: K, value: object, mode: Mode) -> str | None:
        beats = {encode_key(key): None if value is KEEP else Beat(encode_value(value))}
        if not self._may_write_now():
            return None
        with self._trip():
            return self._keys.write(beats, mode, self._timeout, self._leash)[0]

    def touch(self, key: K, value: V | Unset = KEEP) -> bool:
        """Refresh a key only if it is present, and return whether it was."""
        return self._write(key, value, "if-present") is not None

    def setdefault(self, key: K, default: Any = None) -> Any:
        """Return a present key's value without refreshing it, or add the key with `default`."""
        old = self._write(key, default, "if-absent")
        return default if old is None else decode_value(old)

    def _take(self, keys: list[str]) -> list[Row]:
        if not self._may_write_now():
            return []
        if self._courier.is_inside() or self._holds_lock():  # a finalizer, which must not wait
            Errand(partial(self._take, keys))
            return []
        with self._trip():
            return self._keys.take(keys, self._leash)

    def remove(self, key: K) -> bool:
        """Take a key out without a timeout, and return whether it was present.

        Another process's buffered heartbeat can bring it back, so refresh sessions with `touch`.
        """
        return bool(self._take([encode_key(key)]))

    def _pop(self, key: K, default: Any) -> Any:
        rows = self._take([encode_key(key)])
        return decode_value(rows[0].value) if rows else default

    def popitem(self) -> tuple[K, V]:
        """Remove some key, and return it with its value."""
        for rows in self._pages(10):
            for row in rows:
                for taken in self._take([row.key]):
                    return decode_key(taken.key), decode_value(taken.value)
        raise KeyError("popitem(): the map is empty")

    def clear(self) -> None:
        """Remove every key."""
        for rows in self._pages(BATCH // 10):
            self._take([row.key for row in rows])

    def _pages(self, size: int) -> Iterator[list[Row]]:
        position = None
        while position != "" and self._may_write_now():
            with self._trip():
                _, rows, position = self._keys.scan(position or "", size)
            yield rows

    # Reads.

    def _find(self, key: object) -> tuple[Row, int] | None:
        """Return a present key's row, and the milliseconds that it has left."""
        text = encode_key(key)
        with self._trip():
            now, _, rows = self._keys.get([text])
        return next(((row, row.deadline - now) for row in rows if row.deadline >= now), None)

    def __contains__(self, key: object) -> bool:
        return self._find(key) is not None

    def _get(self, key: K, default: Any) -> Any:
        return decode_value(found[0].value) if (found := self._find(key)) else default

    def remaining(self, key: K) -> float:
        """Return the seconds until a key times out. Raises KeyError if it is absent."""
        if found := self._find(key):
            return found[1] / 1000
        raise KeyError(key)

    def last_seen(self, key: K) -> datetime:
        """Return a key's last heartbeat by the store's clock. Raises KeyError if it is absent."""
        if found := self._find(key):
            return to_datetime(found[0].seen * MILLISECOND)
        raise KeyError(key)

    def __len__(self) -> int:
        return self.stats().keys

    def __iter__(self) -> Iterator[K]:
        return iter([key for key, _ in self._items()])

    def _items(self) -> Iterator[tuple[K, V]]:
        with self._turn():
            self._send()
            rows = self._snapshot().rows
        return iter([(joined.key, joined.value) for joined in self._as_joins(rows)])

    def stats(self) -> Stats:
        """Return the store's counts, with this process's `backlog` and `callback_errors`."""
        with self._trip():
            found = self._keys.summary()
        keys, joins, timeouts, removals, stalls = found[-5:] if found else (0, 0, 0, 0, 0)
        backlog, errors = self._delivery.backlog, self._delivery.errors
        return Stats(keys, joins, timeouts, removals, backlog, errors, stalls)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r} in {self._store.label}>"

    # Events.

    @overload
    def on_timeout(
        self, callback: OnTimeout[K, V, T], *, group: str | None
    ) -> OnTimeout[K, V, T]: ...
    @overload
    def on_timeout(
        self, *, group: str | None
    ) -> Callable[[OnTimeout[K, V, T]], OnTimeout[K, V, T]]: ...
    def on_timeout(self, callback: Any = KEEP, *, group: str | None) -> Any:
        """Add a callback for `TimeOut` events, and return it. Without one, return a decorator.

        One process of a named `group` handles each timeout, at least once. With `group=None`,
        this process hears them all. If any were missed, `on_error` gets `DataLost` and `Gap()`.
        """
        if callback is KEEP:
            return partial(self.on_timeout, group=group)
        self._add(partial(refuse_gaps, self._driver.accept("callback", callback)), [TimeOut], group)
        return callback

    def subscribe(
        self, callback: Callable[[Event[K, V]], object], initial: bool = False, *, group: str | None
    ) -> Subscription:
        """Add a callback for all events. `group` is as for `on_timeout`.

        If events were missed it gets `Gap()`, and then a fresh snapshot if `initial`.
        """
        if initial and group is not None:
            raise InvalidValue("a group resumes where it stopped, so initial=True needs group=None")
        return self._add(self._driver.accept("callback", callback), KINDS.values(), group, initial)

    def _add(
        self, callback: Any, kinds: Iterable[Any], group: str | None, initial: bool = False
    ) -> Subscription:
        subscription = Subscription(kinds, self._unlisten)
        subscription._callback = callback
        subscription._describe = SharedEvents._describe if initial else None
        if group is None:
            self._listen(subscription)
        else:
            self._join_group(group, subscription)
        return subscription

    def events(self, initial: bool = False, max_backlog: int = 10_000) -> Stream[Event[K, V]]:
        """Return every event from now on, as a stream. See `TimeoutMap.events`."""
        return self._stream(
            KINDS.values(), SharedEvents._describe if initial else None, max_backlog
        )
