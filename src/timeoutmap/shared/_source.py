"""The source of events for all that keeps its keys in a store."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Protocol

from .._core.durations import MILLISECOND_NS, SECOND_NS, Duration, nanoseconds
from .._core.errors import StoreUnavailable, TimeoutMapError
from .._core.logger import log
from .._runtime.bus import Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import Waiter, weakly
from ._feed import Feed
from ._stored import StoredKeys

_IDLE_SECONDS = 3600
_SWEEPS_AT_MOST = 3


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

    def has_work(self) -> bool:
        """Return whether what the log has said calls for another sweep at once."""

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
        finish_sending: Callable[[], None] | None = None,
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
        self._finished = self._gave_up = False
        self._link.attach(self._round, [stored.outbox.send, weakly(self._release)])
        runtime.attach(self)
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
            self._give_up(error)
            self._end()
        return 0

    async def enter(self, waiter: Waiter) -> None:
        give_up = partial(self._give_up, None)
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

    # What the link runs.

    def _round(self) -> float:
        if self._runtime.closed:
            return self._wind_down()
        stored = self._stored
        # A write on an idle link goes at once, and those that follow it gather for a moment.
        if stored.outbox and (monotonic() >= self._next_send or monotonic() >= self._next_poll):
            self._next_send = monotonic() + self._link.store.gather_seconds
            stored.send()
        if monotonic() >= self._next_poll:
            self._next_poll = self._poll_store() + monotonic()
        if stored.full:
            raise copy(stored.full)
        return min(self._next_poll, self._next_send if stored.outbox else inf) - monotonic()

    def _poll_store(self) -> float:
        """Return the seconds until the next poll."""
        period, forgives = self._period_seconds, self._stored.terms.pauses != "count"
        if forgives and self._runtime.loop_watch.ping() > period / 2:
            # A blocked loop can't hear heartbeats, so this process mustn't move the map's time.
            self._feed.groups.keep_leases()
            return period
        began, swept = monotonic(), self._stored.writes.sweep()
        crowded = self._runtime.delivery.backlog >= self._stored.max_keys
        self._stored.keep_up()
        more = not crowded and self._reader.follow(swept.last)
        more |= self._reader.tend(swept.last, eager=False)
        if is_busy := swept.last != self._end_seen:
            self._end_seen, self._news_at = swept.last, began
        pause = period / 2 if is_busy else period
        if self._runtime.bus.audiences:
            # News comes in runs, so look again soon after some, and less often as it recedes. The
            # extra polls take a fifth of the time at most, which leaves a slow link free for calls.
            pause = min(pause, max((began - self._news_at) / 4, 4 * (monotonic() - began), 0.01))
        if self._reader.has_work():
            pause = min(pause, 0.005)
        if swept.wait is not None:
            # There is a floor, so that deadlines a millisecond apart don't cost a trip each.
            pause = min(pause, max(swept.wait / 1000, 0.005))
        return 0 if more or len(swept.due) > 100 else pause

    def _catch_up(self, eager: bool = True) -> int:
        """Send, sweep what is due, and issue all events. Return how many keys were due."""
        self._stored.send()
        if self._finish_sending:
            self._finish_sending()
        count = 0
        for _ in range(_SWEEPS_AT_MOST):
            due, end = self._stored.sweep_all(self._feed.meanwhile)
            count += due
            while self._reader.follow(end):
                self._feed.meanwhile()
            if not self._reader.has_work():
                break
        while self._reader.tend(end, eager):
            self._feed.meanwhile()
        return count

    def _finish(self) -> None:
        if not self._finished and self._link.is_started and not self._gave_up:
            try:
                self._catch_up(eager=False)
            except TimeoutMapError as error:
                self._give_up(error)
        self._end()

    def _give_up(self, error: Exception | None) -> None:
        if error and not self._gave_up:
            lost = ", and buffered writes are lost" if self._stored.outbox.has_writes else ""
            log.warning("%s; closing without it%s", error, lost)
        self._gave_up = True
        self._stored.outbox.discard()

    def _release(self) -> None:
        if not self._gave_up:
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
