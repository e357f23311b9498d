"""Events on their way to callbacks: in order within a lane, and in parallel across lanes."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from time import perf_counter
from typing import Any, Generic

from .calls import Caller
from .listeners import Callback, E
from .lock import StateLock
from .waiting import Signal

_SHIFT_SECONDS = 0.001

# How many events were issued before this one; its lane; the event; who gets it.
_Taken = tuple[int, Hashable, Any, tuple[Callback, ...]]
# The value of `_taken` at which it is used up; some events; who gets them.
_Queued = tuple[int, Iterator[Any], tuple[Callback, ...]]


@dataclass(eq=False)
class Flush:
    """A wait for the `remaining` events that were issued before `mark`."""

    mark: int
    remaining: int
    done: Signal = field(default_factory=Signal)


class Delivery(Generic[E]):
    """A queue of events, which a few workers drain. That costs a tenth of a pool task for each.

    An event's lane is what it is about, such as its key. A worker holds one lane at a time, and an
    event whose lane is held is parked behind it. A fence is an event that concerns every lane, so
    it waits for all before it, and all after it wait for it.

    The callback that a worker is about to run may block. So if more events wait, the worker first
    asks the driver for a spare one, unless that is on its way; otherwise other lanes would wait
    behind this one. A worker quits after a shift of a millisecond, which lets a loop run, and means
    that quick callbacks keep only a few busy.

    `shift`, `can_take`, `replace_spare` and `wait_at_exit` take the lock. The other methods are
    steps, or parts of one.
    """

    def __init__(
        self,
        lock: StateLock,
        caller: Caller[E],
        lane_of: Callable[[E], Hashable],
        hire: Callable[["Delivery[E]"], None],
    ) -> None:
        self._lock, self._caller, self._lane_of, self._ask_driver = lock, caller, lane_of, hire
        self.issued = self.finished = self._taken = 0
        self.sealed = False  # whether new events are dropped
        self.spare_hired = False
        self._queue: deque[_Queued] = deque()
        self._held: dict[Hashable, deque[_Taken] | None] = {}  # lanes, each with what is parked
        self._running: dict[object, tuple[int, Hashable]] = {}  # each worker's serial and lane
        self._unparked: deque[_Taken] = deque()  # next in their lanes, which are held for them
        self._fences: deque[int] = deque()
        self._flushes: list[Flush] = []

    @property
    def backlog(self) -> int:
        """How many events have yet to be finished."""
        return self.issued - self.finished

    @property
    def waiting(self) -> int:
        """How many events no worker has looked at."""
        return self.issued - self._taken

    def can_take(self, before: int | None = None) -> bool:
        """Return whether a worker could take an event, or one of the first `before`."""
        return self._lock.read(self._has_work, before)

    def running_lanes(self) -> list[Hashable]:
        """Return the lanes whose callbacks are running, oldest first."""
        return [lane for _, lane in self._running.copy().values()]  # a copy needs no lock

    def _has_work(self, before: int | None = None) -> bool:
        queued = self._taken < (self.issued if before is None else before)
        return bool(self._unparked or (queued and not (self._fences and self._is_fenced())))

    # Issuing.

    def publish(self, events: Iterator[E], count: int, callbacks: tuple[Callback, ...]) -> None:
        if count and not self.sealed:
            self._queue.append((self.issued + count, events, callbacks))
            self.issued += count
            self._hire()

    def publish_fence(self, event: E, callbacks: tuple[Callback, ...]) -> None:
        if callbacks and not self.sealed:
            self._fences += self.issued, self.issued + 1
            self.publish(iter([event]), 1, callbacks)

    # Waiting.

    def begin_flush(self) -> Flush:
        self._flushes.append(flush := Flush(self.issued, self.backlog))
        self._release_flushes()
        return flush

    def end_flush(self, flush: Flush) -> None:
        if flush in self._flushes:
            self._flushes.remove(flush)

    def abandon(self) -> None:
        """Deliver nothing more, because nothing here can, and release those who wait."""
        self.sealed, self._taken = True, self.issued
        self._lock.release_later(self._queue, self._unparked, self._held)
        self._queue, self._unparked, self._fences = deque(), deque(), deque()
        self._held = dict.fromkeys(self.running_lanes())
        self.finished = self.issued - len(self._running)
        while self._flushes:
            self._flushes.pop().done.set()

    def wait_at_exit(self, final: bool, lend_a_hand: Callable[[], object]) -> None:
        """See the events that are waiting delivered. If the exit is `final`, take no more."""
        self.sealed |= final
        if self.backlog and (flush := self._lock.run(self.begin_flush)):
            lend_a_hand()
            flush.done.wait()

    def after_fork(self) -> None:
        """The parent delivers what was waiting."""
        self._running, self._flushes = {}, []
        self.abandon()
        self.sealed = self.spare_hired = False

    # Working.

    def replace_spare(self) -> None:
        """Hire again, since the spare worker will never begin."""
        self._lock.run(self._rehire)

    async def shift(self) -> None:
        """Run callbacks for a moment. Only under asyncio does this ever suspend."""
        run, worker, ends = self._lock.run, object(), perf_counter() + _SHIFT_SECONDS
        try:
            item = run(self._begin_shift, worker)
            while item:
                await self._caller.call_all(*item[2:])
                # A value's last reference goes here: outside the lock, and before `flush` returns.
                item = None
                item = run(self._next, worker, perf_counter() < ends)
        finally:
            if worker in self._running:
                run(self._next, worker, False)

    def _hire(self) -> None:
        if not self.spare_hired and self._has_work():
            self._ask_driver(self)
            self.spare_hired = True

    def _rehire(self) -> None:
        self.spare_hired = False
        self._hire()

    def _begin_shift(self, worker: object) -> _Taken | None:
        self.spare_hired = False
        return self._next(worker, True)

    def _next(self, worker: object, carry_on: bool) -> _Taken | None:
        """Note the end of a worker's event, if it had one, and perhaps give it another."""
        if done := self._running.pop(worker, None):
            self.finished += 1
            if parked := self._held.pop(done[1]):
                self._unpark(done[1], parked)
            if self._flushes:
                for flush in self._flushes[:]:
                    flush.remaining -= done[0] < flush.mark
                    if not flush.remaining:
                        self._release_flushes()
        if item := self._take() if carry_on else None:
            self._running[worker] = item[:2]
        self._hire()
        return item

    def _take(self) -> _Taken | None:
        """Return the first event whose lane is free, and hold that. Park those before it."""
        if self._unparked:
            return self._unparked.popleft()
        queue, held = self._queue, self._held
        while queue and not (self._fences and self._is_fenced()):
            end, events, callbacks = queue[0]
            serial, self._taken = self._taken, self._taken + 1
            if self._taken == end:
                queue.popleft()
            try:
                event = next(events)
            except StopIteration:  # Ctrl-C has ended the generator, so only the count is left
                event, callbacks = None, ()
            lane = None if event is None else self._lane_of(event)
            if lane not in held:
                held[lane] = None
                return serial, lane, event, callbacks
            parked = held[lane] = held[lane] or deque()
            parked.append((serial, lane, event, callbacks))
        return None

    def _unpark(self, lane: Hashable, parked: deque[_Taken]) -> None:
        self._held[lane] = parked
        self._unparked.append(parked.popleft())

    def _is_fenced(self) -> bool:
        while self._fences and self._fences[0] <= self._taken:
            if self._held:
                return True
            self._fences.popleft()
        return False

    def _release_flushes(self) -> None:
        for flush in [flush for flush in self._flushes if not flush.remaining]:
            flush.done.set()
            self._flushes.remove(flush)

    # Staying whole.

    def _unfinished(self) -> list[tuple[int, Hashable]]:
        """Return the serial and the lane of each event that has been taken, and isn't done."""
        waiting = chain(self._unparked, *filter(None, self._held.values()))
        return [*self._running.values(), *(item[:2] for item in waiting)]

    def _lanes_in_use(self) -> list[Hashable]:
        return [*self.running_lanes(), *(item[1] for item in self._unparked)]

    def repair(self) -> None:
        """Restore the invariants after a step was cut short. An event that was in hand is lost."""
        while self._queue and self._queue[0][0] <= self._taken:
            self._queue.popleft()
        self.issued = self._queue[-1][0] if self._queue else self._taken
        for lane in self._held.keys() - self._lanes_in_use():
            if parked := self._held.pop(lane):
                self._unpark(lane, parked)
        serials = [serial for serial, _ in self._unfinished()]
        self.finished = self._taken - len(serials)
        for flush in self._flushes:
            untaken = max(flush.mark - self._taken, 0)
            flush.remaining = untaken + sum(serial < flush.mark for serial in serials)
        self._release_flushes()
        self._rehire()

    def check_invariants(self) -> None:
        """Raise `AssertionError` unless all that the class's account says is true."""
        lanes = self._lanes_in_use()
        assert len(lanes) == len(self._held)
        assert self._held.keys() == set(lanes)
        assert self.issued == (self._queue[-1][0] if self._queue else self._taken)
        assert self.finished == self._taken - len(self._unfinished())
        assert self.spare_hired or not self._has_work()
        assert all(0 < flush.remaining <= self.backlog for flush in self._flushes)
