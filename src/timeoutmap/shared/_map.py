"""`SharedTimeoutMap` as its users see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from datetime import datetime
from functools import partial
from typing import Any, overload

from typing_extensions import TypeVar

from .._core.clock import Clock
from .._core.durations import (
    MILLISECOND_NS,
    SECOND_NS,
    Duration,
    nanoseconds,
    timestamp,
    to_datetime,
)
from .._core.errors import InvalidValue, one_of
from .._core.events import Event, K, Stats, TimeOut, V
from .._core.retry import DEFAULT_RETRY, Retry, check_retry
from .._map.mapping import KEEP, ExpiringMapping, Unset, beat_in_chunks
from .._map.pacer import Pauses
from .._runtime.drivers import DriverName
from .._runtime.listeners import Callback, Stream, Subscription
from .._runtime.runtime import ErrorHandler, Runtime
from .._runtime.waiting import Awaiting, Blocking, Waiter, run_to_end
from .._stores import StoreAddress
from .._stores.codec import decode_key, decode_value, encode_key, encode_value
from .._stores.log import refuse_gaps
from .._stores.protocols import (
    BATCH,
    FORGET,
    GET,
    REMOVE,
    SET,
    SET_IF_ABSENT,
    TOUCH,
    USE,
    Row,
    Terms,
)
from ._feed import KINDS, MapLog
from ._heartbeats import Beat, Heartbeats
from ._outbox import Request
from ._source import StoreSource
from ._steps import milliseconds
from ._stored import StoredKeys

T = TypeVar("T", default=Any)
OnTimeout = Callable[[TimeOut[K, V]], T]

_Present = tuple[Row, int] | None  # a present key's row, and the map's time
_BLOCKING, _AWAITING = Blocking(), Awaiting()


class SharedTimeoutMap(ExpiringMapping[K, V]):
    """A `TimeoutMap` that many processes share, through SQLite, Redis or PostgreSQL.

        sessions = SharedTimeoutMap(1800, store="redis://host/0", name="sessions", pauses="count")
        sessions[token] = "ann"                 # on return, every process sees it
        user = sessions.get(token, touch=True)  # or `await sessions.aget(token, touch=True)`

    Writes take effect in the order in which they were made. `insert_or_update` is buffered, and
    never blocks. Every other call takes a round trip, and raises `StoreUnavailable` in an outage.
    Keys are `str`, `int`, `bytes` or tuples of them, and values are JSON.

    Args:
        timeout: The silence after which a key that this process writes times out.
        store: `sqlite:///path.db`, `redis://host/0`, `postgresql://host/db`, or a redis-py client.
        name: Which of the store's maps this is.
        pauses: `"forgive"` stops the map's time while no process polls, which suits presence.
            `"count"` suits sessions and short-lived processes. All processes must agree.
        lease: How long a group waits for a handler that has died.
        retry: How a group's callback that raises is tried again: by default, for about an hour.
        max_keys: A heartbeat raises `MapFull` while this many keys await the store. A group stops
            reading while this many of its events wait for a retry.

    The other options are those of `TimeoutMap`.
    """

    def __init__(
        self,
        timeout: Duration,
        *,
        store: StoreAddress,
        name: str,
        pauses: Pauses,
        lease: Duration = 10,
        retry: Retry = DEFAULT_RETRY,
        frequency: Duration | None = None,
        driver: DriverName = "thread",
        executor: Executor | None = None,
        max_keys: int = 10_000_000,
        on_error: ErrorHandler | None = None,
        clock: Clock | None = None,
    ) -> None:
        timeout_ns = nanoseconds("timeout", timeout)
        lease_seconds = nanoseconds("lease", lease) / SECOND_NS
        check_retry(retry)
        self._runtime = runtime = Runtime[Event[K, V]](
            self, _lane_of, driver=driver, executor=executor, on_error=on_error, clock=clock
        )
        self._stored = stored = StoredKeys(
            runtime,
            store,
            name,
            Terms("map", one_of("pauses", pauses, ("forgive", "count"))),
            timeout_ns=timeout_ns,
            shortest_ns=timeout_ns,
            max_keys=max_keys,
            make_writes=partial(Heartbeats, timeout_ms=milliseconds(timeout_ns)),
        )
        self._outbox, self._read_clock = stored.outbox, stored.steps.clock.read
        self._log = MapLog(runtime, stored, lease_seconds, retry)
        self._source = StoreSource(runtime, stored, self._log, frequency)

    # Buffered writes.

    def insert_or_update(
        self,
        key: K,
        value: V | Unset = KEEP,
        timeout: Duration | None = None,
        seen_at: datetime | None = None,
    ) -> None:
        """Buffer a heartbeat, which counts from now. This never blocks, even in an outage.

        The key keeps its `value` and its own `timeout` until they are given again or it leaves.
        `seen_at` dates a heartbeat that was queued. One that is past its deadline by the time the
        store has it changes nothing.

        Raises:
            MapFull: `max_keys` writes are waiting for the store.
        """
        text, made_ns = encode_key(key), self._read_clock()
        is_plain = value is KEEP and timeout is None and seen_at is None
        write = made_ns if is_plain else [_beat(made_ns, value, timeout, seen_at)]
        if self._runtime.prepare_write():
            self._outbox.add(text, write)

    def insert_or_update_many(self, keys: Iterable[K]) -> None:
        """Buffer a heartbeat for each key. A refused key raises, after the rest count."""
        add, may_write = self._outbox.add, self._runtime.may_write
        beat_in_chunks(
            keys,
            BATCH,
            lambda chunk: (0, chunk if self._runtime.prepare_write() else []),
            lambda key: add(encode_key(key), self._read_clock()) if may_write() else None,
        )

    # Calls that wait for the store. The plain and the awaitable forms differ only in the waiter.

    def _request(
        self, kind: str, key: object, value: object = KEEP, if_value: object = KEEP
    ) -> Request:
        text = "" if value is KEEP else encode_value(value)
        condition = "" if if_value is KEEP else encode_value(if_value, "if_value")
        return Request(kind, encode_key(key), self._read_clock(), text, condition)

    async def _write(self, requests: list[Request], waiter: Waiter) -> None:
        stored = self._stored
        if not (requests and self._runtime.prepare_write()):
            return
        if requests[0].kind in (SET, REMOVE) and stored.is_nested():
            for request in requests:  # a finalizer or a signal handler, which must not wait
                request.is_awaited = request.wants_answer = False
                stored.outbox.ask(request)
            stored.link.wake()
        else:
            await stored.request(requests, waiter)

    async def _ask(self, waiter: Waiter, kind: str, key: object, *values: object) -> _Present:
        requests = [self._request(kind, key, *values)]
        await (self._stored.request if kind == GET else self._write)(requests, waiter)
        found: _Present = requests[0].answer
        return found

    def _call(self, kind: str, key: object, *values: object) -> _Present:
        return run_to_end(self._ask(_BLOCKING, kind, key, *values))

    def __setitem__(self, key: K, value: V) -> None:
        self._call(SET, key, value)

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Assign many keys, in as few round trips as they fit in."""
        items = {**dict(other.items() if isinstance(other, Mapping) else other), **named}
        requests = [self._request(SET, key, value) for key, value in items.items()]
        run_to_end(self._write(requests, _BLOCKING))

    async def aset(self, key: K, value: V) -> None:
        """Do what `m[key] = value` does, without blocking the event loop."""
        await self._ask(_AWAITING, SET, key, value)

    def touch(self, key: K, value: V | Unset = KEEP, *, if_value: V | Unset = KEEP) -> bool:
        """Refresh a key only if it is present, with `if_value` if that is given. Say if it was."""
        return bool(self._call(TOUCH, key, value, if_value))

    async def atouch(self, key: K, value: V | Unset = KEEP, *, if_value: V | Unset = KEEP) -> bool:
        """Do what `touch` does, without blocking the event loop."""
        return bool(await self._ask(_AWAITING, TOUCH, key, value, if_value))

    def setdefault(self, key: K, default: Any = None) -> Any:
        """Return a present key's value without refreshing it, or add the key with `default`."""
        return _value(self._call(SET_IF_ABSENT, key, default), default)

    async def asetdefault(self, key: K, default: Any = None) -> Any:
        """Do what `setdefault` does, without blocking the event loop."""
        return _value(await self._ask(_AWAITING, SET_IF_ABSENT, key, default), default)

    def remove(self, key: K, *, if_value: V | Unset = KEEP) -> bool:
        """Take a key out without a timeout, if it has `if_value` or none is given. Say if it left.

        Values are compared as JSON text, so `1` isn't `1.0`, and the order in a dict counts.
        """
        return bool(self._call(REMOVE, key, KEEP, if_value))

    async def aremove(self, key: K, *, if_value: V | Unset = KEEP) -> bool:
        """Do what `remove` does, without blocking the event loop."""
        return bool(await self._ask(_AWAITING, REMOVE, key, KEEP, if_value))

    def _pop(self, key: K, default: Any) -> Any:
        return _value(self._call(REMOVE, key), default)

    def popitem(self) -> tuple[K, V]:
        """Remove some key, and return it with its value."""
        for rows in self._pages(10):
            for key in (decode_key(row.key) for row in rows):
                if found := self._call(REMOVE, key):
                    return key, _value(found, None)
        raise KeyError("popitem(): the map is empty")

    def clear(self) -> None:
        """Remove every key, and those that any earlier heartbeat has yet to add."""
        made_ns = self._read_clock()
        run_to_end(self._write([Request(FORGET, encode_key(""), made_ns)], _BLOCKING))
        for rows in self._pages(BATCH // 10):
            removals = [Request(REMOVE, row.key, made_ns, wants_answer=False) for row in rows]
            run_to_end(self._write(removals, _BLOCKING))

    def _pages(self, size: int) -> Iterator[list[Row]]:
        position = None
        while position != "" and self._runtime.prepare_write():
            _, rows, position = self._stored.ask(self._stored.keys.scan, position or "", size)
            yield rows

    def __contains__(self, key: object) -> bool:
        return bool(self._call(GET, key))

    def _get(self, key: K, default: Any, touch: bool) -> Any:
        return _value(self._call(USE if touch else GET, key), default)

    @overload
    async def aget(self, key: K, *, touch: bool = False) -> V | None: ...
    @overload
    async def aget(self, key: K, default: V | T, *, touch: bool = False) -> V | T: ...
    async def aget(self, key: K, default: Any = None, *, touch: bool = False) -> Any:
        """Do what `get` does, without blocking the loop. Calls that wait share a round trip."""
        return _value(await self._ask(_AWAITING, USE if touch else GET, key), default)

    def remaining(self, key: K) -> float:
        """Return the seconds until a key times out. Raises KeyError if it is absent."""
        if found := self._call(GET, key):
            return (found[0].deadline - found[1]) / 1000
        raise KeyError(key)

    def last_seen(self, key: K) -> datetime:
        """Return a key's last heartbeat by the store's clock. Raises KeyError if it is absent."""
        if found := self._call(GET, key):
            return to_datetime(found[0].seen * MILLISECOND_NS)
        raise KeyError(key)

    def __len__(self) -> int:
        return self.stats().keys

    def __iter__(self) -> Iterator[K]:
        return iter([key for key, _ in self._items()])

    def _items(self) -> Iterator[tuple[K, V]]:
        _, joins = self._stored.ask(self._log.snapshot)
        return iter([(joined.key, joined.value) for joined in joins])

    def stats(self) -> Stats:
        """Return the store's counts, with this process's `backlog` and `callback_errors`."""
        found = self._stored.ask(self._stored.keys.summary)
        backlog, errors = self._runtime.delivery.backlog, self._runtime.caller.errors
        if found is None:
            return Stats(0, 0, 0, 0, backlog, errors, 0)
        counts = found.live, found.joins, found.timeouts, found.removals
        return Stats(*counts, backlog, errors, found.stalls)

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
        return self._log.feed.join_group(group, listener)

    def events(self, initial: bool = False, max_backlog: int = 10_000) -> Stream[Event[K, V]]:
        """Return every event from now on, as a stream.

        With `initial`, it first gives a `Joined` for each key. A reader that falls more than
        `max_backlog` events behind gets `Gap()`, and then a fresh snapshot if `initial`.
        """
        return self._runtime.stream(KINDS.values(), initial, max_backlog)


def _beat(made_ns: int, value: object, timeout: Duration | None, seen_at: datetime | None) -> Beat:
    text = "" if value is KEEP else encode_value(value)
    timeout_ms = 0 if timeout is None else milliseconds(nanoseconds("timeout", timeout))
    seen_at_ms = 0 if seen_at is None else max(timestamp("seen_at", seen_at) // MILLISECOND_NS, 1)
    return Beat(made_ns, text, made_ns, timeout_ms, made_ns, seen_at_ms)


def _value(found: _Present, default: Any) -> Any:
    return decode_value(found[0].value) if found else default


def _lane_of(event: object) -> object:
    return getattr(event, "key", None)
