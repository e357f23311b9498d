"""A service whose keys are in a store: it sends, polls, and follows the log."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any

from .._core.arguments import whole_number
from .._core.durations import MILLISECOND, SECOND, Duration, nanoseconds
from .._core.errors import DataLost, InvalidCall, StoreUnavailable, TimeoutMapError
from .._core.events import Gap
from .._runtime import process
from .._runtime.delivery import log
from .._runtime.listeners import Audience, E, Listener
from .._runtime.service import DriverName, ErrorHandler, Service, deadline_for, time_left
from .._runtime.signal import Errand, off_loop
from .._stores import open_store
from .._stores.codec import check_name
from .._stores.courier import Courier, if_alive
from .._stores.log import Snapshot, read
from .._stores.protocols import Entry, StoreFull, Swept, Terms
from ._outbox import Outbox


def milliseconds(span: int) -> int:
    """Round up, so that nothing comes early."""
    return -(-span // MILLISECOND)


class SharedService(Service[E]):
    """The courier's thread does the routine work. A caller who needs it done takes a turn at it.

    All that touches `_cursor` or sends the outbox happens in a turn, and never under the lock.
    """

    def __init__(
        self,
        timeout: int,
        *,
        store: object,
        name: str,
        terms: Terms,
        frequency: Duration | None,
        driver: DriverName,
        executor: Executor | None,
        max_keys: int,
        on_error: ErrorHandler | None,
    ) -> None:
        super().__init__(driver, executor, on_error)
        self._name = check_name("name", name)
        self._max_keys = whole_number("max_keys", max_keys)
        # A poll also fetches other processes' events, so it comes often whatever the timeout.
        period = min(max(timeout // 10, 10 * MILLISECOND), 100 * MILLISECOND)
        if frequency is not None:
            period = min(period, max(nanoseconds("frequency", frequency), MILLISECOND))
        self._period = period / SECOND
        self._leash = min(max(milliseconds(timeout) // 4, 100), 400)
        self._store = open_store(store)
        self._keys = self._store.keys(name, terms)
        self._cursor: int | None = None  # how far the log has been read, if anyone needs it
        self._next_poll, self._end_seen = 0.0, 0
        self._finished = False
        self._full: StoreFull | None = None
        self._watches_loop = self._driver_name == "asyncio" and terms.pauses == "forgive"
        self._loop_ran = monotonic()
        self._hire_courier()
        process.register(self)
        try:
            self._open_map()
        except StoreUnavailable as error:  # a server should be able to start during an outage
            log.warning("%s; trying again later", error)
        except BaseException:
            self._store.close()
            raise

    def _hire_courier(self) -> None:
        self._outbox = self._new_outbox()
        last_words = self._outbox.send, if_alive(self._let_go)
        self._courier = Courier(self._store, self._round, last_words)
        self._outbox.wake = partial(self._courier.wake, self._store.gather_seconds)

    # What a subclass provides.

    @abstractmethod
    def _new_outbox(self) -> Outbox[Any]:
        """It must not refer to this object, since it sends what is left when that is dropped."""

    @abstractmethod
    def _take_in(self, entry: Entry) -> None:
        """Issue a log entry's events."""

    @abstractmethod
    def _on_gap(self) -> bool:
        """Deal with a hole in the log. Return whether that moved the cursor past it."""

    def _open_map(self) -> None:
        if not self._keys.summary():  # which refuses a stored map that doesn't fit
            self._sweep_store()  # which creates it, so that the next to come is held to our terms

    def _sweep_store(self) -> Swept:
        return self._keys.sweep(self._leash)

    def _tend(self, end: int, eager: bool) -> bool:
        """Do any other work that follows a poll. Return whether there is more."""
        return False

    def _keep_leases(self) -> None:
        """Renew what must not run out during other work."""

    def _let_go(self) -> None:
        """Give up leases."""

    @staticmethod
    def _lane_of(event: Any) -> Any:
        return getattr(event, "key", getattr(event, "user", None))

    # The routine.

    def _round(self) -> float:
        if self._closed:
            return self._wind_down()
        with self._courier.turn():
            self._send()
            if self._loop_is_blocked():  # it can't hear heartbeats, so the map's time must wait
                self._keep_leases()
                self._next_poll = monotonic() + self._period
            elif monotonic() >= self._next_poll:
                self._poll_store()
        if self._full:
            raise self._full
        return self._next_poll - monotonic()

    def _loop_is_blocked(self) -> bool:
        return (
            self._watches_loop and self._started and monotonic() > self._loop_ran + 2 * self._period
        )

    def _poll_store(self) -> None:
        swept = self._sweep_store()
        crowded = self._delivery.backlog >= self._max_keys
        more = not crowded and self._follow(swept.last)
        more |= self._tend(swept.last, eager=False)
        period = self._period if swept.last == self._end_seen else self._period / 2  # while busy
        self._end_seen = swept.last
        due = period if swept.wait is None else min(period, swept.wait / 1000)
        # A floor, so that deadlines a millisecond apart don't cost a round trip each.
        pause = 0 if more or len(swept.due) > 100 else max(due, min(self._period, 0.005))
        self._next_poll = monotonic() + pause

    def _send(self) -> None:
        # New keys wait for room. All else goes on, since sweeps and removals are what makes it.
        try:
            self._outbox.send(self._courier.note_progress)
            self._full = None
        except StoreFull as error:
            self._full = StoreFull(*error.args)

    def _follow(self, end: int) -> bool:
        """Read one stretch of the log, no further than `end`. Return whether there is more."""
        if self._cursor is None or self._cursor == end:
            return False
        gap, entries, cursor, _ = read(self._keys, self._cursor)
        self._courier.note_progress()
        if gap and self._on_gap():
            return False
        for entry in entries:
            if entry.last > end and not gap:
                return False
            self._take_in(entry)
            self._cursor = entry.last
        self._cursor = cursor
        return cursor < end

    def _catch_up_with_store(self, eager: bool = True) -> int:
        """In a turn: send, sweep what is due, and issue all events. Return how many were due."""
        self._send()
        count, end = self._sweep_all()
        while self._follow(end):
            self._meanwhile()
        while self._tend(end, eager):
            self._meanwhile()
        return count

    def _sweep_all(self) -> tuple[int, int]:
        """Return how many keys were due, and the log's end."""
        swept, began = self._sweep_store(), monotonic()
        count = len(swept.due)
        # Go on only for the keys that were due when we began, since more may never stop coming.
        while (
            swept.due and swept.wait is not None and swept.wait <= int((began - monotonic()) * 1000)
        ):
            swept = self._sweep_store()
            count += len(swept.due)
            self._meanwhile()
        return count, swept.last

    def _meanwhile(self) -> None:
        self._courier.note_progress()
        self._send()
        self._keep_leases()

    def _snapshot(self) -> Snapshot:
        while True:
            snapshot = Snapshot(self._keys, self._sweep_all()[1], self._meanwhile)
            if snapshot.catch_up():
                return snapshot

    def _announce_gap(self) -> list[Listener]:
        """Under the lock: tell everyone. Return the subscriptions that now need a snapshot."""
        everyone = Audience.union([Audience(), *self._audiences.values()])
        subscriptions = tuple(dict.fromkeys(everyone.subscriptions))
        gap: Any = Gap()
        self._delivery.publish_alone(gap, subscriptions)
        for inbox in dict.fromkeys(everyone.inboxes):
            self._litter.append(inbox.overflow() if inbox._describe else inbox.put([gap]))
        return [each for each in subscriptions if each._describe]

    def _report(self, problem: str, cause: Exception) -> None:
        error = DataLost(f"{problem} of {self._name!r} in {self._store.label}")
        error.__cause__ = cause
        self._report_error(error, Gap())

    # Callers' trips to the store.

    @contextmanager
    def _trip(self) -> Iterator[None]:
        """Wrap a round trip. It comes after the caller's buffered writes."""
        with self._visit():
            if self._outbox:
                with self._courier.turn():
                    self._send()
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._visit(), self._courier.turn():
            yield

    def _visit(self) -> Any:
        if self._holds_lock() or sys.is_finalizing():
            raise InvalidCall("a finalizer or a signal handler can't wait for the store")
        return self._courier.visit()

    def _may_write_now(self) -> bool:
        if self._open:
            return True
        self._prepare_write()
        return self._may_write()

    def _settle(self) -> Iterator[int]:
        if not self._closed:
            self._start_if_possible()
            with self._turn():
                count = self._catch_up_with_store()
            yield count
        elif not (
            self._finished or self._courier.is_inside() or self._holds_lock() or sys.is_finalizing()
        ):
            with self._visit():
                self._finish()

    def _before_flush(self, until: float | None) -> None:
        if until is None or self._is_inside():
            self._catch_up()
        else:
            (errand := Errand(self._catch_up)).thread.join(time_left(until))
            if not errand.done():
                raise TimeoutError(f"{self._store.label} has yet to answer")
            errand.result()
        if self._full and not self._closed:
            raise self._full

    async def _before_flush_async(self) -> None:
        self._start_if_possible()
        await off_loop(self._catch_up)

    # The lifecycle.

    def _poll(self) -> float | None:
        self._loop_ran = monotonic()
        return None if self._finished else self._period if self._watches_loop else 3600

    def _prepare_write(self) -> None:
        super()._prepare_write()
        if not self._closed:
            self._courier.start()

    def _on_close(self) -> None:
        self._outbox.seal()
        self._courier.wake()

    def _finish(self) -> None:
        try:
            with self._courier.turn():
                if not self._finished and self._courier.is_running:
                    self._catch_up_with_store(eager=False)
                self._end()
        except TimeoutMapError as error:
            if not self._finished:
                lost = ", and buffered writes are lost" if self._outbox else ""
                log.warning("%s; closing without it%s", error, lost)
            self._end()

    def _end(self) -> None:
        self._step(self._end_streams)
        self._finished = True
        self._driver.wake()

    def _wind_down(self) -> float:
        if not self._finished:
            self._finish()
        if self._delivery.backlog:
            with suppress(StoreUnavailable), self._courier.turn():
                self._keep_leases()
        else:
            self._courier.stop()
        return self._period

    def close(self, timeout: Duration | None = None) -> None:
        """Send what is buffered, deliver what is due, and give up this process's leases.

        If the store is down, that is logged and closing goes on. See `TimeoutMap.close`.
        """
        until = deadline_for(timeout)
        self._step(self._shut)
        self._before_flush(until)
        super().close(timeout)
        if not (self._is_inside() or self._driver.on_loop()):
            self._courier.part(time_left(until))

    async def aclose(self) -> None:
        """Do what `close` does, without blocking the event loop."""
        self._step(self._shut)
        await off_loop(self._catch_up)
        await super().aclose()
        if not self._is_inside():
            await off_loop(partial(self._courier.part, None))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._hire_courier()  # the parent sends what was buffered
