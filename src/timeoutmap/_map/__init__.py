"""`TimeoutMap` as its users see it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from datetime import datetime
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, overload

from .._core.clock import Clock
from .._core.deadlines import INDEXES, Deadlines, IndexName
from .._core.durations import SECOND_NS, Duration, nanoseconds, timestamp, to_datetime
from .._core.errors import one_of, whole_number
from .._core.events import Event, Joined, K, Removed, Stats, TimeOut, V
from .._runtime.drivers import DriverName
from .._runtime.listeners import Callback, Stream, Subscription
from .._runtime.runtime import ErrorHandler, Runtime
from .mapping import KEEP, ExpiringMapping, Unset, beat_in_chunks, in_chunks
from .pacer import Pacer, Pauses
from .sweeper import CHUNK, Sweeper
from .table import KeyTable, Lookup

T = TypeVar("T")

_KINDS = Joined, TimeOut, Removed


class TimeoutMap(ExpiringMapping[K, V]):
    """A thread-safe mapping whose keys leave, and are reported, when their heartbeats stop.

        online = TimeoutMap[str](30, on_timeout=lambda event: print(event.key, "is silent"))
        online.insert_or_update("alf")  # on each heartbeat

    A heartbeat at `t` keeps its key present until just before `t + timeout`. Reads never refresh.
    Durations are seconds or `timedelta`s. After `close`, writes raise `Closed`.

    Args:
        timeout: The silence after which a key times out.
        on_timeout: A first callback for `TimeOut` events.
        frequency: The longest time between polls, 2 s by default. The map also polls at least
            ten times in its shortest timeout.
        index: `"sorted"` looks only at the keys that are due, and wakes for the earliest.
            `"scan"` keeps no index, and walks all keys at a poll.
        driver: Where polls and callbacks run: on threads, on the running `"asyncio"` loop, or in
            `sweep` and `flush` (`"manual"`).
        executor: Runs the thread driver's callbacks, in place of our `ThreadPoolExecutor`.
        pauses: Whether time for which this process was frozen is forgiven, or counts as silence.
        max_keys: A new key raises `MapFull` at this many live keys, or undelivered events.
        on_error: Gets `(exception, event)` when a callback raises. By default that is logged.
        clock: A `timeoutmap.testing.ManualClock`, for tests.
    """

    __slots__ = ("__weakref__", "_audiences", "_deadlines", "_lock", "_pacer", "_sweeper", "_table")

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
        self._runtime = runtime = Runtime[Event[K, V]](
            self,
            attrgetter("key"),
            driver=driver,
            executor=executor,
            on_error=on_error,
            clock=clock,
        )
        self._lock, self._audiences = runtime.lock, runtime.bus.audiences
        self._deadlines = deadlines = Deadlines[K, V](
            INDEXES[one_of("index", index, INDEXES)](), nanoseconds("timeout", timeout)
        )
        self._pacer = Pacer(runtime, deadlines, deadlines.timeout_range, frequency, pauses)
        self._table = KeyTable(runtime, deadlines, self._pacer, whole_number("max_keys", max_keys))
        self._sweeper = Sweeper(runtime, self._table)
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

        Raises:
            MapFull: The key is new, and `max_keys` keys are live or events await callbacks.
        """
        timeout_ns = None if timeout is None else nanoseconds("timeout", timeout)
        lock = self._lock
        if lock.busy or lock.queued or seen_at is not None:
            return self._beat(key, value, timeout_ns, seen_at)

        # While all is calm, there are two shortcuts: a present key only needs the time, and a new
        # one can share the place in the index of the last. That is most of what a map ever does,
        # and `lock.run` would cost as much again, so this step takes the lock by hand.
        mutex = lock.mutex
        try:
            # Ctrl-C can land as `acquire` returns, so that must be inside the `try`. A thread can
            # be switched there too, and the others should then find the lock busy, and not block.
            lock.busy = True
            mutex.acquire()
            lock.busy = True
            pacer, deadlines = self._pacer, self._deadlines
            read = pacer.read
            if (now := read()) < pacer.calm_until:
                if pacer.timeline.lost_ns:
                    now -= pacer.timeline.lost_ns
                if key in deadlines.stamps:
                    if timeout_ns is None or timeout_ns == deadlines.timeout_of(key):
                        deadlines.stamps[key] = now
                        if value is not KEEP:
                            _released_on_return = deadlines.values.get(key)
                            deadlines.values[key] = value
                        return False
                elif deadlines.vacancies and timeout_ns is None:
                    deadlines.vacancies -= 1
                    deadlines.arrivals.append(key)
                    if value is not KEEP:
                        deadlines.values[key] = value
                    deadlines.stamps[key] = now
                    if Joined in self._audiences:
                        self._table.announce_join(key, now)
                    return True
        except TypeError:  # the key can't be hashed
            raise
        except BaseException:
            lock.ask_for_repair()
            raise
        finally:
            lock.busy = False
            try:
                mutex.release()
            except RuntimeError:  # Ctrl-C came before the lock did, which may be another thread's
                lock.busy = True
            if lock.deferred:
                lock.run_deferred()
        return self._beat(key, value, timeout_ns, seen_at)

    _heartbeat = insert_or_update  # for our own calls, which a subclass's override shouldn't see

    def _beat(
        self, key: K, value: V | Unset, timeout_ns: int | None, seen_at: datetime | None
    ) -> bool:
        stamp = None if seen_at is None else timestamp("seen_at", seen_at)
        joined = self._write(self._table.beat, key, value, timeout_ns, stamp)
        if joined is None:  # the step was deferred, or ignored
            return not (self._runtime.closed or self._table.peek(key))
        return joined

    def _write(self, step: Callable[..., T], *args: Any) -> T | None:
        """Run a step that needs the map open. Return `None` if it was deferred, or is ignored."""
        if self._pacer.timeline.is_waiting:
            self._pacer.attend()
        return self._runtime.write(step, args)

    def insert_or_update_many(self, keys: Iterable[K]) -> int:
        """Record a heartbeat for each key, and return how many joined.

        If a key is refused (`MapFull`, or it isn't hashable), the rest are recorded all the same,
        and then the error is raised.
        """
        return beat_in_chunks(keys, CHUNK, self._beat_chunk, self._heartbeat)

    def _beat_chunk(self, chunk: list[K]) -> tuple[int, list[K]]:
        return self._write(self._table.beat_many, chunk) or (0, chunk)

    def touch(self, key: K, value: V | Unset = KEEP, *, if_value: V | Unset = KEEP) -> bool:
        """Refresh a key only if it is present, and return whether it was.

        With `if_value`, a key that has another value is left alone, and counts as absent.
        """
        if if_value is not KEEP:
            return self._if_equal(key, if_value, partial(self._touch, key, value))
        found = self._lock.run(self._table.touch_if_calm, key, value)
        return (self._touch(key, value) if found is None else found) != ()

    def _touch(self, key: K, value: V | Unset, held: object = KEEP) -> tuple[Any, ...]:
        found = self._write(self._table.touch, key, value, held)
        if found is None:  # the step was deferred, or ignored
            return () if self._runtime.closed else self._table.peek(key, held)
        return found

    def _if_equal(self, key: K, wanted: object, act: Callable[[object], object]) -> bool:
        """Act on a key if its value equals `wanted`, and return whether that was done.

        A value's `__eq__` may raise or be slow, so it runs outside the lock. `act` gets the object
        that was compared, and does nothing unless the key still holds that very one.
        """
        while self._runtime.may_write() and (found := self._find(key)):
            held = found[1]
            if not (held is wanted or held == wanted):
                break
            if act(held):
                return True
        return False

    def __setitem__(self, key: K, value: V) -> None:
        self._heartbeat(key, value)

    @overload
    def setdefault(self: "TimeoutMap[K, T | None]", key: K, default: None = None) -> T | None: ...
    @overload
    def setdefault(self, key: K, default: V) -> V: ...
    def setdefault(self, key: K, default: Any = None) -> Any:
        """Return a present key's value without refreshing it, or add the key with `default`."""
        found = self._write(self._table.find_or_join, key, default)
        return found[0] if found else self.get(key, default)

    # Removal.

    def remove(self, key: K, *, if_value: V | Unset = KEEP) -> bool:
        """Take a key out without a timeout, and return whether it was present.

        With `if_value`, a key that has another value stays, and counts as absent.
        """
        if if_value is KEEP:
            taken = bool(self._take(key))
        else:
            taken = self._if_equal(key, if_value, partial(self._take, key))
        return taken and not self._runtime.closed

    def _pop(self, key: K, default: Any) -> Any:
        return item[1] if (item := self._take(key)) else default

    def _take(self, key: K, held: object = KEEP) -> tuple[object, V] | tuple[()]:
        table, lock = self._table, self._lock
        if (item := self._write(table.take, key, held)) is not None:
            return item
        # The step was deferred, or ignored. Answer as it would, and let no one else have the key.
        if (found := table.peek(key, held)) and not self._runtime.closed:
            table.promised.add(key)
            lock.defer(table.promised.discard, key)
        return found

    def popitem(self) -> tuple[K, V]:
        """Remove the key that joined last, and return it with its value."""
        if self._lock.is_nested():  # a step that is deferred must know its key
            for key in reversed(list(self._deadlines.stamps)):
                if self._table.peek(key):
                    return key, self.pop(key)
        elif item := self._write(self._table.take_last):
            return item
        raise KeyError("popitem(): the map is empty, or closed")

    def clear(self) -> None:
        """Remove every key."""
        for chunk in in_chunks(list(self), CHUNK):
            self._write(self._table.take_many, chunk)

    # Reads.

    def _find(self, key: Any) -> Lookup:
        if self._pacer.timeline.is_waiting:
            self._pacer.attend()
        found = self._lock.run(self._table.find, key)
        return self._table.peek(key) if found is None else found

    # While all is calm no key is overdue, so a look into a dict needs no lock.

    def __contains__(self, key: object) -> bool:
        return key in self._deadlines.stamps if self._sweeper.is_calm() else bool(self._find(key))

    def _get(self, key: K, default: Any, touch: bool) -> Any:
        found: tuple[Any, ...] | None
        if touch:
            found = self._lock.run(self._table.touch_if_calm, key, KEEP)
            if found is None:  # once the map is closed, its last callbacks may still read
                found = self._touch(key, KEEP) or (self._find(key) if self._runtime.closed else ())
            return found[-1] if found else default  # each of these gives the value last
        if self._sweeper.is_calm():
            deadlines = self._deadlines
            departures = deadlines.departures
            if key not in deadlines.stamps:
                return default
            value = deadlines.values.get(key)
            if deadlines.departures == departures:  # a departure is counted before its value goes
                return value
        return found[1] if (found := self._find(key)) else default

    def remaining(self, key: K) -> float:
        """Return the seconds until a key times out. Raises KeyError if it is absent."""
        if found := self._find(key):
            return found[0] / SECOND_NS
        raise KeyError(key)

    def last_seen(self, key: K) -> datetime:
        """Return the time of a key's last heartbeat, in UTC. Raises KeyError if it is absent."""
        if (seen := self._lock.read(self._table.last_seen, key)) is None:
            raise KeyError(key)
        return to_datetime(seen)

    def __len__(self) -> int:
        self._sweeper.catch_up_now()
        return len(self._deadlines.stamps)

    def __iter__(self) -> Iterator[K]:
        self._sweeper.catch_up_now()
        return iter(self._lock.read(lambda: self._deadlines.stamps.copy()))

    def _items(self) -> Iterator[tuple[K, Any]]:
        self._sweeper.catch_up_now()
        stamps, values = self._lock.read(self._table.copy)
        return zip(stamps, map(values.get, stamps), strict=True)

    def stats(self) -> Stats:
        """Return the counts as of now."""
        self._sweeper.catch_up_now()
        return self._lock.read(self._table.stats)

    def __repr__(self) -> str:
        state = "closed, " if self._runtime.closed else ""
        seconds = self._deadlines.timeout_ns / SECOND_NS
        return f"<{type(self).__name__}: {state}timeout {seconds:g} s, {len(self)} key(s)>"

    # Events.

    def on_timeout(self, callback: Callable[[TimeOut[K, V]], T]) -> Callable[[TimeOut[K, V]], T]:
        """Add a callback for `TimeOut` events, and return it, so that this works as a decorator."""
        self._runtime.subscribe(Callback(self._runtime.accept("callback", callback), (TimeOut,)))
        return callback

    def subscribe(
        self,
        callback: Callable[[Joined[K, V] | TimeOut[K, V] | Removed[K, V]], object],
        initial: bool = False,
    ) -> Subscription:
        """Add a callback for all events. With `initial`, it first gets a `Joined` for each key."""
        function = self._runtime.accept("callback", callback)
        return self._runtime.subscribe(Callback(function, _KINDS, initial))

    def events(self, initial: bool = False, max_backlog: int = 10_000) -> Stream[Event[K, V]]:
        """Return the events from now on, as a stream. `initial` is as for `subscribe`.

        A reader that falls more than `max_backlog` events behind loses them. It gets `Gap()`,
        then a fresh snapshot if `initial`, and then the events from that moment on.
        """
        return self._runtime.stream(_KINDS, initial, max_backlog)
