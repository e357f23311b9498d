"""The source of events for everything that runs in memory."""

from collections.abc import Hashable
from time import perf_counter
from typing import Any, Protocol

from .._core.clock import PAUSING
from .._core.deadlines import Deadlines
from .._core.durations import NEVER
from .._core.errors import MapFull
from .._core.logger import log
from .._runtime import process
from .._runtime.listeners import Batch, Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import YIELD_SECONDS, Blocking, Waiter, run_to_end, weakly
from .pacer import Pacer

CHUNK = 1000
"""How many keys one step handles: about a millisecond under the lock."""

_POLL_SECONDS = 0.001


class Table(Protocol):
    """Keys with deadlines, and what it means for one to pass. The methods are steps."""

    deadlines: Deadlines[Any, Any]
    pacer: Pacer

    def population(self) -> int:
        """Return how many keys count as live."""

    def expire(self, keys: list[Any], now: int) -> int:
        """Discard or set each of these keys, which are due. Return how many timeouts that gave."""

    def describe(self, topics: tuple[Hashable, ...]) -> Batch[Any]:
        """Return the events that lead from nothing to the present state."""

    def after_pause(self) -> None:
        """Hear that a pause has been forgiven, which has brought each wall time nearer."""

    def repair(self) -> None: ...


def expire_some(table: Table, now: int) -> int:
    # Finding a key overdue and removing it are one step, so a racing heartbeat either saves the
    # key or adds it afresh.
    keys = table.deadlines.pop_due(now, CHUNK)
    return table.expire(keys, now) if keys else 0


def check_room(table: Table, now: int, max_keys: int) -> None:
    """Raise `MapFull` unless one more key may be live."""
    while table.population() >= max_keys and table.deadlines.index.earliest <= now:
        expire_some(table, now)
    if table.population() >= max_keys:
        raise too_many_keys(max_keys)


def too_many_keys(max_keys: int) -> MapFull:
    return MapFull(f"max_keys is {max_keys}, and that many keys are live")


def check_backlog(runtime: Runtime[Any], max_keys: int) -> None:
    if runtime.delivery.backlog >= max_keys:
        raise MapFull(f"max_keys is {max_keys}, and that many events await callbacks")


def left_to_parent(runtime: Runtime[Any], deadlines: Deadlines[Any, Any]) -> set[Any]:
    """Return the inherited keys, which a forked child doesn't report while its parent lives."""
    if deadlines.inherited and process.is_orphan():  # as a daemon is
        deadlines.inherited.clear()
        runtime.start_if_possible()  # it may only have read so far, and will now have events
    return deadlines.inherited


class Sweeper:
    """Finds a table's due keys, in short steps, for the poller, a caller or a manual clock."""

    def __init__(self, runtime: Runtime[Any], table: Table) -> None:
        self._runtime, self._table = runtime, table
        self._lock, self._deadlines, self._pacer = runtime.lock, table.deadlines, table.pacer
        self._stalls = 0
        runtime.attach(self, follower=self)

    def is_calm(self) -> bool:
        """Return whether it is plain, without the lock, that no key is overdue."""
        return self._pacer.read() < self._pacer.calm_until and not self._lock.queued

    def catch_up_now(self) -> None:
        if not self.is_calm():
            self._pacer.attend()
            run_to_end(self.catch_up(Blocking()))

    def check_invariants(self) -> None:
        """A step: raise `AssertionError` unless the table, its time and the queue are sound."""
        deadlines, pacer = self._deadlines, self._pacer
        deadlines.check_invariants()
        self._runtime.delivery.check_invariants()
        for key, stamp in deadlines.stamps.items():
            assert pacer.calm_until <= stamp + deadlines.timeout_of(key) + pacer.timeline.lost_ns

    def _extend(self) -> None:
        if self._lock.run(self._pacer.extend):
            log.warning(PAUSING, "This process")

    def _note_pauses(self) -> None:
        if self._stalls != (stalls := self._pacer.timeline.stalls):
            self._stalls = stalls
            self._lock.run(self._table.after_pause)

    # The `Source` protocol.

    def poll(self) -> float | None:
        if self._runtime.loop_watch.is_tied:  # then time runs on only if the loop does
            self._runtime.loop_watch.ping(weakly(self._extend))
        else:
            self._extend()
        self._note_pauses()
        ends = perf_counter() + _POLL_SECONDS
        while (delay := self._lock.run(self._poll_some)) == YIELD_SECONDS and perf_counter() < ends:
            pass
        return delay

    async def catch_up(self, waiter: Waiter) -> int:
        self._note_pauses()
        now, total, steps = self._pacer.timeline.now(), 0, 0
        while (count := self._lock.run(self._sweep_some, now)) is not None:
            total, steps = total + count, steps + 1
            if steps % 2 == 0:
                await waiter.let_others_run()
        return total

    async def enter(self, waiter: Waiter) -> None:
        pass

    async def before_flush(self, waiter: Waiter) -> None:
        pass

    async def after_callbacks(self, waiter: Waiter) -> None:
        pass

    def listen(self, listener: Listener) -> None:
        if listener.initial:
            self.catch_up_now()  # in short steps, which leaves little for the one below
        self._lock.run(self._admit, listener)
        if self._runtime.delivery.backlog:  # a forked child has keys before its first write
            self._runtime.start_if_possible()

    def on_start(self) -> None:
        self._pacer.extend()

    def on_close(self) -> None:
        self._pacer.update()  # which ends the calm
        self._pacer.timeline.stop()

    def repair(self) -> None:
        self._deadlines.repair()
        self._runtime.keep_alive(owes=self._table.population() > 0)
        self._table.repair()
        self._pacer.update()
        self._runtime.driver.wake()

    def after_fork(self) -> None:
        self._lock.defer(self._inherit, self._pacer.after_fork())  # most children never use it

    # The `Follower` protocol.

    def next_due(self) -> int:
        return NEVER if self._runtime.closed else self._deadlines.index.earliest

    def keep_up(self) -> bool:
        if self.next_due() <= self._pacer.read() or self._lock.queued:
            run_to_end(self.catch_up(Blocking()))
        return self._runtime.lend_thread()

    def before_move(self, span_ns: int) -> None:
        pass

    # Steps.

    def _poll_some(self) -> float | None:
        now, closed = self._pacer.timeline.now(), self._runtime.closed
        if self._deadlines.index.earliest <= now:
            expire_some(self._table, now)
        index = self._deadlines.index
        # A scan that has just ended would always find reason for the next.
        if index.earliest <= (now if index.punctual or closed else -NEVER):
            return YIELD_SECONDS
        if closed:
            self._runtime.bus.end_streams()
            return None
        return self._pacer.plan(now)

    def _sweep_some(self, now: int) -> int | None:
        if self._deadlines.index.earliest <= now:
            return expire_some(self._table, now)
        if self._runtime.closed:
            self._runtime.bus.end_streams()
        elif self._runtime.driver.polls:
            self._pacer.update()
        else:
            self._pacer.extend()  # which notices a step of the wall clock
        return None

    def _admit(self, listener: Listener) -> None:
        now = self._pacer.timeline.now()
        while listener.initial and self._deadlines.index.earliest <= now:
            expire_some(self._table, now)
        self._deadlines.vacancies = 0  # they were counted before the snapshot's events
        snapshot = self._table.describe(listener.topics) if listener.initial else None
        self._runtime.bus.add(listener, snapshot)
        if self._runtime.closed and self._deadlines.index.earliest > now:
            listener.end()

    def _inherit(self, own_after: int) -> None:
        deadlines = self._deadlines
        are_heartbeats = deadlines.timeout_ns > 0  # other stamps are deadlines, and tell nothing
        deadlines.inherited = {
            key
            for key, stamp in deadlines.stamps.items()
            if stamp < own_after or not are_heartbeats
        }
        if len(deadlines.inherited) < len(deadlines.stamps):  # it has written, unawares
            self._runtime.start_if_possible()
