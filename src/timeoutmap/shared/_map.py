"""`SharedTimeoutMap` as its users see it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from datetime import datetime
from functools import partial
from typing import Any, overload

from typing_extensions import TypeVar

from .._core.arguments import one_of
from .._core.durations import (
    MILLISECOND_NS,
    SECOND_NS,
    Duration,
    nanoseconds,
    timestamp,
    to_datetime,
)
from .._core.errors import InvalidValue
from .._core.events import Event, K, TimeOut, V
from .._core.stats import Stats
from .._mapping import KEEP, ExpiringMapping, Unset, beat_in_chunks, in_chunks
from .._memory.pacer import Pauses
from .._runtime.bus import Callback, Stream, Subscription
from .._runtime.drivers import DriverName
from .._runtime.runtime import ErrorHandler, Runtime
from .._sharing.source import StoreSource
from .._sharing.stored import StoredKeys, milliseconds
from .._stores.codec import check_name, decode_key, decode_value, encode_key, encode_value
from .._stores.protocols import BATCH, Beat, Mode, Row, Terms
from ._feed import KINDS, MapFeed, refuse_gaps
from ._heartbeats import Heartbeats

T = TypeVar("T", default=Any)
OnTimeout = Callable[[TimeOut[K, V]], T]


class SharedTimeoutMap(ExpiringMapping[K, V]):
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
        timeout_ns = nanoseconds("timeout", timeout)
        lease_seconds = nanoseconds("lease", lease) / SECOND_NS
        self._timeout_ms = timeout_ms = milliseconds(timeout_ns)
        self._runtime = runtime = Runtime[Event[K, V]](
            self, _lane_of, driver=driver, executor=executor, on_error=on_error
        )
        self._stored = stored = StoredKeys(
            runtime,
            store,
            name,
            Terms("map", one_of("pauses", pauses, ("forgive", "count"))),
            timeout_ns,
            max_keys,
            lambda keys, max_advance_ms: Heartbeats(keys, timeout_ms, max_advance_ms),
        )
        self._keys, self._outbox = stored.keys, stored.outbox
        self._feed = MapFeed(runtime, stored, lease_seconds)
        self._source = StoreSource(runtime, stored, self._feed, frequency, lease_seconds / 8)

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
                0 if seen_at is None else max(timestamp("seen_at", seen_at) // MILLISECOND_NS, 1),
            )
            beats = (beat,)
        text = encode_key(key)
        if self._runtime.prepare_write():
            self._outbox.add(text, beats)

    def insert_or_update_many(self, keys: Iterable[K]) -> None:
        """Buffer a heartbeat for each key. A refused key raises, after the rest count."""
        beat_in_chunks(
            in_chunks(keys, BATCH),
            lambda chunk: (0, chunk if self._runtime.prepare_write() else []),
            lambda key: self._outbox.add(encode_key(key), ()),
        )

    def __setitem__(self, key: K, value: V) -> None:
        self.insert_or_update(key, value)

    # Writes that take a round trip.

    def _write(self, key: K, value: object, mode: Mode) -> str | None:
        beats = {encode_key(key): None if value is KEEP else Beat(encode_value(value))}
        if not self._runtime.prepare_write():
            return None
        limits = self._timeout_ms, self._stored.max_advance_ms
        return self._stored.ask(self._keys.write, beats, mode, *limits)[0]

    def touch(self, key: K, value: V | Unset = KEEP) -> bool:
        """Refresh a key only if it is present, and return whether it was."""
        return self._write(key, value, "if-present") is not None

    def setdefault(self, key: K, default: Any = None) -> Any:
        """Return a present key's value without refreshing it, or add the key with `default`."""
        old = self._write(key, default, "if-absent")
        return default if old is None else decode_value(old)

    def _take(self, keys: list[str]) -> list[Row]:
        if not self._runtime.prepare_write():
            return []
        stored = self._stored
        if stored.link.is_nested():  # a finalizer, which must not wait
            stored.link.submit(stored.send)
            stored.link.submit(partial(self._keys.take, keys, stored.max_advance_ms))
            return []
        return stored.ask(self._keys.take, keys, stored.max_advance_ms)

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
        while position != "" and self._runtime.prepare_write():
            _, rows, position = self._stored.ask(self._keys.scan, position or "", size)
            yield rows

    # Reads.

    def _find(self, key: object) -> tuple[Row, int] | None:
        """Return a present key's row, and the milliseconds that it has left."""
        now, _, rows = self._stored.ask(self._keys.get, [encode_key(key)])
        return next(((row, row.deadline - now) for row in rows if row.deadline >= now), None)

    def __contains__(self, key: object) -> bool:
        return self._find(key) is not None

    def _get(self, key: K, default: Any, touch: bool) -> Any:
        if touch:
            old = self._write(key, KEEP, "if-present")
            return default if old is None else decode_value(old)
        return decode_value(found[0].value) if (found := self._find(key)) else default

    def remaining(self, key: K) -> float:
        """Return the seconds until a key times out. Raises KeyError if it is absent."""
        if found := self._find(key):
            return found[1] / 1000
        raise KeyError(key)

    def last_seen(self, key: K) -> datetime:
        """Return a key's last heartbeat by the store's clock. Raises KeyError if it is absent."""
        if found := self._find(key):
            return to_datetime(found[0].seen * MILLISECOND_NS)
        raise KeyError(key)

    def __len__(self) -> int:
        return self.stats().keys

    def __iter__(self) -> Iterator[K]:
        return iter([key for key, _ in self._items()])

    def _items(self) -> Iterator[tuple[K, V]]:
        _, joins = self._stored.ask(self._feed.snapshot)
        return iter([(joined.key, joined.value) for joined in joins])

    def stats(self) -> Stats:
        """Return the store's counts, with this process's `backlog` and `callback_errors`."""
        found, delivery = self._stored.ask(self._keys.summary), self._runtime.delivery
        keys, joins, timeouts, removals, stalls = found[-5:] if found else (0, 0, 0, 0, 0)
        return Stats(keys, joins, timeouts, removals, delivery.backlog, delivery.errors, stalls)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._stored.name!r} in {self._stored.link.store.label}>"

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
        self._add(
            partial(refuse_gaps, self._runtime.accept("callback", callback)), [TimeOut], group
        )
        return callback

    def subscribe(
        self, callback: Callable[[Event[K, V]], object], initial: bool = False, *, group: str | None
    ) -> Subscription:
        """Add a callback for all events. `group` is as for `on_timeout`.

        If events were missed it gets `Gap()`, and then a fresh snapshot if `initial`.
        """
        if initial and group is not None:
            raise InvalidValue("a group resumes where it stopped, so initial=True needs group=None")
        return self._add(self._runtime.accept("callback", callback), KINDS.values(), group, initial)

    def _add(
        self, callback: Any, kinds: Iterable[Any], group: str | None, initial: bool = False
    ) -> Subscription:
        runtime, listener = self._runtime, Callback(callback, tuple(kinds), initial)
        if group is None:
            return runtime.subscribe(listener)
        check_name("group", group)
        if runtime.may_write():
            self._stored.ask(self._feed.groups.join, group, listener)
            runtime.start_if_possible()
        return Subscription(runtime.canceller(listener))

    def events(self, initial: bool = False, max_backlog: int = 10_000) -> Stream[Event[K, V]]:
        """Return every event from now on, as a stream. See `TimeoutMap.events`."""
        return self._runtime.stream(KINDS.values(), initial, max_backlog)


def _lane_of(event: object) -> object:
    return getattr(event, "key", None)
