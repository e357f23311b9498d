"""Events on their way to callbacks: in order within a lane, and in parallel across lanes.

A few workers drain one queue, which costs a tenth of a pool task per event. A worker holds one
lane at a time; an event whose lane is held is parked behind it.

Invariant: while an event could be taken, a spare worker has been hired and has yet to begin
(or the driver has none left). So a callback that blocks holds up only its own lane. A worker
quits after a short shift, so quick callbacks keep only two or three busy.
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic

from .listeners import E, Subscription
from .signal import Signal

if TYPE_CHECKING:
    from threading import RLock

    from .drivers import Driver

log = logging.getLogger("timeoutmap")

_SHIFT_SECONDS = 0.001

# How many events were issued before this one; its lane; the event; who gets it.
_Job = tuple[int, Hashable, Any, tuple[Subscription, ...]]


@dataclass(eq=False)
class Flush:
    """A wait for the `remaining` events that were issued before `mark`."""

    mark: int
    remaining: int
    done: Signal = field(default_factory=Signal)


class Line:
    """Says that a thread is about to block on the lock, so that writers let it go first."""

    __slots__ = ("waiting",)

    def __init__(self) -> None:
        self.waiting = False


class Delivery(Generic[E]):
    """The callers of `publish`, `hire`, `begin_flush` and `abandon` hold the lock."""

    def __init__(
        self,
        lock: "RLock",
        line: Line,
        driver: "Driver",
        lane_of: Callable[[E], Hashable],
        on_error: Callable[..., object] | None,
    ) -> None:
        self.backlog = 0
        self.errors = 0
        self.sealed = False
        self.spare_hired = False
        self.flushes: list[Flush] = []
        self._lock, self._line = lock, line
        self._driver = driver
        self._lane_of = lane_of
        self._on_error = on_error
        self.issued = self._taken = 0
        self._workers = 0
        # Each batch, after the value of `_taken` at which it is used up; or 0 and a single event.
        self._queue: deque[tuple[int, Any, tuple[Subscription, ...]]] = deque()
        self._held: dict[Hashable, deque[_Job] | None] = {}  # each with the jobs parked behind it
        self._unparked: deque[_Job] = deque()
        self._fences: deque[int] = deque()  # events that wait until all before them are done

    @property
    def has_work(self) -> bool:
        return self.has_work_before(self.issued)

    @property
    def waiting(self) -> int:
        """How many events no worker has taken."""
        return self.issued - self._taken

    def has_work_before(self, mark: int) -> bool:
        with self._lock:
            queued = self._queue and self._taken < mark and not (self._fences and self._fenced())
            return bool(self._unparked or queued)

    def publish(
        self, events: Iterator[E], count: int, subscriptions: tuple[Subscription, ...]
    ) -> None:
        if count and not self.sealed:
            self.issued += count
            self.backlog += count
            self._queue.append((self.issued, events, subscriptions))
            if not self.spare_hired:
                self.hire()

    def publish_one(self, event: E, subscriptions: tuple[Subscription, ...]) -> None:
        if not self.sealed:
            self.issued += 1
            self.backlog += 1
            self._queue.append((0, event, subscriptions))
            if not self.spare_hired:
                self.hire()

    def publish_alone(self, event: E, subscriptions: tuple[Subscription, ...]) -> None:
        """Publish an event that concerns every lane, so that none may overtake it."""
        if subscriptions and not self.sealed:
            self._fences += self.issued, self.issued + 1
            self.publish_one(event, subscriptions)

    def _fenced(self) -> bool:
        while self._fences and self._fences[0] == self._taken:
            if self._held:
                return True
            self._fences.popleft()
        return False

    def begin_flush(self) -> Flush:
        flush = Flush(self.issued, self.backlog)
        if flush.remaining:
            self.flushes.append(flush)
        else:
            flush.done.set()
        return flush

    def abandon(self) -> None:
        """Deliver nothing more, because nothing here can, and release those who wait."""
        self.sealed = True
        self._queue.clear()
        self._unparked.clear()
        self._held = dict.fromkeys(self._held)
        self.backlog = len(self._held)
        while self.flushes:
            self.flushes.pop().done.set()

    def replace_spare(self) -> None:
        """Hire again, since the spare worker will never begin."""
        with self._lock:
            self.spare_hired = False
            self.hire()

    def before_exit(self) -> None:
        """Accept no more events, and see those that are waiting delivered."""
        self.sealed = True
        if self.backlog and self._driver.at_exit(self):
            with self._lock:
                flush = self.begin_flush()
            flush.done.wait()

    async def shift(self) -> None:
        """Run callbacks for a moment. Only under asyncio does this ever suspend."""
        lock, line, driver = self._lock, self._line, self._driver
        ends = perf_counter() + _SHIFT_SECONDS
        job = None
        with lock:
            self.spare_hired = False
            self._workers += 1
        try:
            with lock:
                job = self._take()
            while job:
                serial, lane, event, subscriptions = job
                job = serial, lane, None, ()
                for subscription in subscriptions:
                    if subscription._active:
                        try:
                            if (result := subscription._callback(event)) is not None:
                                own: Any = subscription._awaited and result
                                await (own or driver.settle(result))
                        except BaseException as error:
                            await self.recover(subscription, error, event)
                # A value's last reference goes here: outside the lock, and before `flush` returns.
                event = result = None
                carry_on = perf_counter() < ends
                line.waiting = True
                with lock:
                    line.waiting, job = False, None
                    self._finish(serial, lane)
                    if carry_on:
                        job = self._take()
        finally:
            with lock:
                if job:
                    self._finish(job[0], job[1])
                self._workers -= 1
                self.hire()

    def hire(self) -> None:
        if not self.spare_hired and self.has_work and self._workers < self._driver.max_workers:
            self._driver.hire(self)
            self.spare_hired = True

    def _take(self) -> _Job | None:
        job = self._unparked.popleft() if self._unparked else None
        queue, held = self._queue, self._held
        while job is None and queue and not (self._fences and self._fenced()):
            end, events, subscriptions = queue[0]
            event, serial = next(events) if end else events, self._taken
            self._taken = serial + 1
            if self._taken >= end:
                queue.popleft()
            lane = self._lane_of(event)
            job = serial, lane, event, subscriptions
            if lane in held:
                parked = held[lane] = held[lane] or deque()
                parked.append(job)
                job = None
            else:
                held[lane] = None
        if not self.spare_hired:
            self.hire()
        return job

    def _finish(self, serial: int, lane: Hashable) -> None:
        self.backlog -= 1
        if parked := self._held.pop(lane):
            self._held[lane] = parked
            self._unparked.append(parked.popleft())
        if self.flushes:
            for flush in self.flushes[:]:
                flush.remaining -= serial < flush.mark
                if not flush.remaining:
                    self.flushes.remove(flush)
                    flush.done.set()

    async def recover(self, subscription: Subscription, error: BaseException, event: E) -> None:
        for attempt in range(1, subscription._attempts + 1):
            if self._driver.is_interruption(error):
                raise error
            if attempt == subscription._attempts:
                await self._report(error, event)
                return
            try:
                if (result := subscription._callback(event)) is not None:
                    await self._driver.settle(result)
                return
            except BaseException as again:
                error = again

    async def _report(self, error: BaseException, event: E) -> None:
        with self._lock:
            self.errors += 1
        # The log names the event's kind and lane. Not its value, which may be a session's secrets.
        about = type(event).__name__, self._lane_of(event)
        if self._on_error is None:
            log.error("error while handling %s for %r", *about, exc_info=error)
            return
        try:
            if (result := self._on_error(error, event)) is not None:
                await self._driver.settle(result)
        except BaseException as failure:
            if self._driver.is_interruption(failure):
                raise
            log.exception("on_error raised on %s for %r", *about)
