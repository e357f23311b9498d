"""The source of events for all that keeps its keys in a store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from math import inf
from typing import Any, Protocol

from .._core.clock import PAUSING
from .._core.durations import MILLISECOND_NS, NEVER, SECOND_NS, Duration, nanoseconds
from .._core.errors import StoreUnavailable, TimeoutMapError
from .._core.logger import log
from .._runtime.listeners import Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import Blocking, Waiter, run_to_end, weakly
from .._stores.protocols import StoreFull, Swept
from ._feed import Feed
from ._stored import StoredKeys

_IDLE_SECONDS = 3600
_SPARE_SWEEPS = 3


class LogReader(Protocol):
    """Turns a kind of map's log into events. Apart from `listen`, the methods run on the link."""

    feed: Feed

    def open(self) -> None:
        """Create the map, or refuse one that doesn't fit. This comes before all else."""

    def listen(self, listener: Listener) -> None: ...

    def follow(self, end: int) -> bool:
        """Issue one stretch of the log to this process. Return whether there is more."""

    def tend(self, end: int, eager: bool) -> bool:
        """Tend the groups, and whatever else follows a poll. Return whether there is more."""

    def sweeps_owed(self) -> int:
        """Return how many more sweeps are called for at once by what the log has said."""

    def after_fork(self) -> None: ...


class StoreSource:
    """The link's routine sends the outbox, sweeps the store, and has the reader follow the log.

    A caller who needs all that done by now, such as `flush`, has the link do it to the end. That
    includes `finish_sending`, if a first try may leave writes in the outbox.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        stored: StoredKeys,
        reader: LogReader,
        frequency: Duration | None,
        finish_sending: Callable[[], None] = lambda: None,
    ) -> None:
        self._runtime, self._stored, self._link = runtime, stored, stored.link
        self._reader, self._feed, self._finish_sending = reader, reader.feed, finish_sending
        # A poll also fetches other processes' events, so it comes often whatever the timeout.
        period_ns = max(stored.shortest_ns // 10, 10 * MILLISECOND_NS)
        if frequency is not None:
            period_ns = min(period_ns, max(nanoseconds("frequency", frequency), MILLISECOND_NS))
        self._period_seconds = min(period_ns / SECOND_NS, self._feed.lease_seconds / 8, 0.1)
        self._next_poll = self._next_send = self._news_at = 0.0
        self._end_seen = 0
        self._next_due_ns = NEVER
        self._finished = self._is_pausing = False
        on_stop = stored.send_last, finish_sending, weakly(self._release)
        self._link.attach(self._round, on_stop, stored.give_up)
        runtime.attach(self, self if runtime.by_clock else None)
        # An event is always owed, since another process may write at any time.
        runtime.lock.run(partial(runtime.keep_alive, owes=True))
        stored.outbox.hold_for(weakly(reader.open))
        self._link.open_in_constructor(stored.send, runtime)

    # The `Source` protocol.

    def poll(self) -> float | None:
        return None if self._finished else _IDLE_SECONDS

    async def catch_up(self, waiter: Waiter) -> int:
        if not self._runtime.closed:
            self._runtime.start_if_possible()
            return await self._link.ask(self._catch_up, waiter)
        if self._finished or self._stored.is_nested():
            return 0
        if waiter.blocks and self._runtime.driver.on_loop():
            self._link.submit(self._finish)
            return 0
        try:
            await self._link.ask(self._finish, waiter)
        except StoreUnavailable as error:  # the link itself is stuck
            self._stored.give_up(error)
            self._end()
        return 0

    async def enter(self, waiter: Waiter) -> None:
        give_up = partial(self._stored.give_up, None)
        await self._link.open_on_entry(self._stored.send, self._runtime, waiter, give_up)

    async def before_flush(self, waiter: Waiter) -> None:
        await self.catch_up(waiter)
        if self._stored.full and not self._runtime.closed:
            raise copy(self._stored.full)

    async def after_callbacks(self, waiter: Waiter) -> None:
        if self._runtime.closed:
            await self._link.close(waiter)

    def listen(self, listener: Listener) -> None:
        self._reader.listen(listener)
        self._runtime.start_if_possible()

    def on_start(self) -> None:
        if loop := self._runtime.driver.find_loop():
            self._runtime.loop_watch.tie(loop, even_stopped=True)
        self._link.start()

    def on_close(self) -> None:
        self._stored.outbox.seal()
        self._link.outage.stop_probing()
        self._link.wake()

    def repair(self) -> None:
        pass

    def after_fork(self) -> None:
        for part in self._link, self._stored.outbox, self._reader:
            part.after_fork()

    # The `Follower` protocol. A manual clock does the routine's work, and only when there is some.

    def next_due(self) -> int:
        return NEVER if self._runtime.closed else self._next_due_ns

    def keep_up(self) -> bool:
        runtime, stored, end_seen = self._runtime, self._stored, self._end_seen
        if stored.is_nested():
            return False
        self._next_due_ns, has_more = NEVER, False
        if not runtime.closed:
            with self._bearing_outage():
                run_to_end(self.catch_up(Blocking()))
                # The other objects on this clock have yet to hear what we have just logged.
                has_more = self._end_seen != end_seen or bool(stored.outbox and not stored.full)
        has_more |= runtime.lend_thread()
        if runtime.closed and self._link.is_started and not runtime.delivery.backlog:
            self._link.stop()  # it was closed by a callback, which couldn't wait for that
        return has_more

    def before_move(self, span_ns: int) -> None:
        def poll_throughout() -> None:
            self._stored.steps.run_on(span_ns)
            self._feed.groups.hold_through(span_ns)

        if not (self._runtime.closed or self._stored.is_nested()):
            with self._bearing_outage():
                run_to_end(self._link.ask(poll_throughout, Blocking()))

    @contextmanager
    def _bearing_outage(self) -> Iterator[None]:
        try:
            yield
            self._link.outage.log_recovery()
        except StoreUnavailable as error:
            self._link.outage.log(error)

    # What the link runs.

    def _seconds(self) -> float:
        return self._stored.read_clock() / SECOND_NS

    def _note_sweep(self, swept: Swept) -> None:
        if swept.is_pausing and not self._is_pausing:
            log.warning(PAUSING, f"The time of {self._stored.name!r} in {self._link.store.label}")
        self._is_pausing = swept.is_pausing
        if swept.last != self._end_seen:
            self._end_seen, self._news_at = swept.last, self._seconds()

    def _round(self) -> float:
        if self._runtime.closed:
            return self._wind_down()
        stored = self._stored
        # A write on an idle link goes at once, and those that follow it gather for a moment.
        if stored.outbox and self._seconds() >= min(self._next_send, self._next_poll):
            self._next_send = self._seconds() + self._link.store.gather_seconds
            stored.send()
        if self._seconds() >= self._next_poll:
            self._next_poll = self._poll_store() + self._seconds()
        if stored.full:
            raise copy(stored.full)
        return min(self._next_poll, self._next_send if stored.outbox else inf) - self._seconds()

    def _poll_store(self) -> float:
        """Return the seconds until the next poll."""
        period, began, end_seen = self._period_seconds, self._seconds(), self._end_seen
        self._note_sweep(swept := self._stored.writes.sweep(claims=True))
        crowded = self._runtime.delivery.backlog >= self._stored.max_keys
        self._stored.keep_up()
        more = not crowded and self._reader.follow(swept.last)
        more |= self._reader.tend(swept.last, eager=False)
        pause = period if swept.last == end_seen else period / 2
        if self._runtime.bus.audiences:
            # News comes in runs, so look again soon after some, and less often as it recedes. The
            # extra polls take a fifth of the time at most, which leaves a slow link free for calls.
            pause = min(
                pause, max((began - self._news_at) / 4, 4 * (self._seconds() - began), 0.01)
            )
        if self._reader.sweeps_owed():
            pause = min(pause, 0.005)
        if swept.wait is not None:
            # There is a floor, so that deadlines a millisecond apart don't cost a trip each.
            pause = min(pause, max(swept.wait / 1000, 0.005))
        return 0 if more or len(swept.due) > 100 else pause

    def _catch_up(self, eager: bool = True) -> int:
        """Send, sweep what is due, and issue all events. Return how many keys were due."""
        self._stored.send()
        self._finish_sending()
        count, owed, spare = 0, 0, _SPARE_SWEEPS
        while spare:
            due, swept = self._stored.sweep_all(self._feed.meanwhile)
            count += due
            self._note_sweep(swept)
            while self._reader.follow(swept.last):
                self._feed.meanwhile()
            owed_before, owed = owed, self._reader.sweeps_owed()
            if not owed:
                break
            # Go on while the work shrinks, since a close mustn't leave lost keys unrestored.
            # Other processes may keep making more, so only a few sweeps may gain nothing.
            if owed >= owed_before:
                spare -= 1
        while self._reader.tend(swept.last, eager):
            self._feed.meanwhile()
        wait_ns = NEVER if swept.wait is None else max(swept.wait, 1) * MILLISECOND_NS
        next_retry_ns = self._feed.groups.next_retry_ns
        self._next_due_ns = min(self._stored.read_clock() + wait_ns, next_retry_ns)
        return count

    def _finish(self) -> None:
        if not self._finished and self._link.is_started and not self._stored.has_given_up:
            try:
                with suppress(StoreFull):  # the sweep may yet make room, for the try in `on_stop`
                    self._stored.send_last()
                self._catch_up(eager=False)
            except TimeoutMapError as error:
                self._stored.give_up(error)
        self._end()

    def _release(self) -> None:
        if not self._stored.has_given_up:
            self._feed.groups.release()

    def _end(self) -> None:
        self._runtime.lock.run(self._runtime.bus.end_streams)
        self._feed.end()
        self._finished = True
        self._runtime.driver.wake()

    def _wind_down(self) -> float:
        if not self._finished:
            self._finish()
        if self._runtime.delivery.backlog:
            with suppress(StoreUnavailable):
                self._feed.groups.keep_leases()
        else:
            self._link.stop()
        return self._period_seconds
