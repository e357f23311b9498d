"""A stored map's steps, with what this process has learnt of the store's time."""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import TypeVar

from .._core.clock import SystemClock
from .._core.durations import MICROSECOND_NS, MILLISECOND_NS, SECOND_NS
from .._core.errors import StoreUnavailable
from .._stores.protocols import (
    Applied,
    Found,
    Operation,
    Refresh,
    Revision,
    Store,
    StoreFull,
    Summary,
    Swept,
    Terms,
)

R = TypeVar("R")

_TRIES = 3
_FEW = 100
_TRIPS_BETWEEN_SWEEPS = 6


def milliseconds(span_ns: int) -> int:
    """Round up, so that nothing comes early."""
    return -(-span_ns // MILLISECOND_NS)


_LEAST_TIMEOUT_SECONDS = 0.4  # below this, ordinary jitter would pass for falling behind


class Lag:
    """While a heartbeat waits in the outbox, its key looks silent in the store.

    On a slow link or a busy server, a round of the link's work can take longer than the timeout.
    Two rules keep healthy keys alive then. Once other work has held heartbeats up for a third of
    the timeout, they go ahead of it. And this process lets the map's time run no further than three
    quarters of the timeout past its oldest unsent write, so the rest of the delay is a pause.

    Silent keys must still time out, so each send may move the time on by a third of the timeout.
    That is safe, since a key's heartbeat can be overtaken by two sends at most.
    """

    def __init__(self, timeout_ns: int) -> None:
        self._timeout_seconds = max(timeout_ns / SECOND_NS, _LEAST_TIMEOUT_SECONDS)
        self.clear()

    def clear(self) -> None:
        self._waiting_since = inf  # the oldest write that the next send will take
        self._batched_since = inf  # the oldest that this send has taken, until its last batch
        self._send_began = self._delivered_at = -inf

    def note_write(self) -> None:
        self._waiting_since = min(self._waiting_since, monotonic())

    def note_send(self) -> None:
        self._batched_since, self._waiting_since = self._waiting_since, inf
        self._send_began = monotonic()

    def note_last_batch(self) -> None:
        self._batched_since = inf

    def note_delivery(self) -> None:
        """The wait behind a step that carried heartbeats is no reason to send more at once."""
        self._delivered_at = monotonic()

    @property
    def is_pressing(self) -> bool:
        return (
            monotonic() - max(self._waiting_since, self._delivered_at) > self._timeout_seconds / 3
        )

    def limit(self, advance_ms: int, trip_ms: int) -> int:
        """Return how much of an advance of the map's time the unsent writes allow."""
        now, timeout = monotonic(), self._timeout_seconds
        oldest = min(self._waiting_since, self._batched_since)
        if oldest == inf and now > self._send_began + timeout:  # this process hears no heartbeats
            return advance_ms
        transit = trip_ms / 2000  # the advance counts from when the step reaches the store
        until = max(min(oldest, now) + timeout * 3 / 4 - transit, self._send_began + timeout / 3)
        return int(max(min(advance_ms, (until - now) * 1000), 0))


_SLOW_SECONDS = 1
_DOUBLING_SECONDS = 10
_DOUBLINGS = 10  # from the least share, at which a batch is a single write


class Allowance:
    """The store refuses a batch that takes too long to arrive. On a narrow link, sending the same
    batch again would fail for good, and hold up all later writes.

    So each step that fails slowly cuts the size of a batch to a quarter. The size then grows back
    with time, since the cause may as well have been an outage.
    """

    def __init__(self) -> None:
        self._halvings, self._cut_at = 0.0, -inf

    def of(self, most: int) -> int:
        """Return how much of a limit may be used now."""
        return max(int(most / 2 ** self._halvings_now()), 1)

    def note_failure(self, began: float) -> None:
        """`began` is the `monotonic` time of the work that failed. One failure counts only once."""
        if self._cut_at < began < monotonic() - _SLOW_SECONDS:
            self._halvings, self._cut_at = min(self._halvings_now() + 2, _DOUBLINGS), monotonic()

    def _halvings_now(self) -> float:
        return max(self._halvings - (monotonic() - self._cut_at) / _DOUBLING_SECONDS, 0)


_FRESH_NS = 10 * SECOND_NS  # two clocks drift apart by a millisecond or so in this time
_WORTH_A_CHANGE_US = 100
_LOWERINGS_KEPT = 32


class StoreClock:
    """Turns readings of this host's monotonic clock into stamps.

    The store read its clock at some moment between a question and its answer, so each round trip
    bounds the offset between the two clocks from both sides. We use the lowest upper bound. A stamp
    is then never early, so no key times out early; and it is late by less than a round trip. The
    store lowers any stamp that lies in its future. So a write that has been confirmed has an
    earlier stamp than any that is made afterwards, on whichever host.
    """

    def __init__(self, tick_us: int) -> None:
        self.read = SystemClock().read
        self._tick_us = tick_us
        self._offset_us = 0
        # Each offset that has been lowered, with the stamp at that time. The latest is first.
        self._lowered: tuple[tuple[int, int], ...] = ()
        self._noted_ns: int | None = None
        self._trips_ns: deque[int] = deque(maxlen=2)

    @property
    def is_known(self) -> bool:
        return self._noted_ns is not None and self.read() < self._noted_ns + _FRESH_NS

    @property
    def trip_ms(self) -> int:
        """The quicker of the last two steps, so that one freeze doesn't count."""
        return min(self._trips_ns, default=0) // MILLISECOND_NS

    def note(self, asked_ns: int, clock_us: int) -> None:
        """Learn from an answer that has just come."""
        answered_ns = self.read()
        least = clock_us - answered_ns // MICROSECOND_NS
        most = clock_us + self._tick_us - asked_ns // MICROSECOND_NS
        if self._noted_ns is None or self._offset_us < least:
            self._offset_us, self._lowered = most, ()
        elif most < self._offset_us - _WORTH_A_CHANGE_US:
            lowered = (self._offset_us, clock_us), *self._lowered
            self._offset_us, self._lowered = most, lowered[:_LOWERINGS_KEPT]
        elif not self.is_known:  # the clocks may have drifted, so only the new bound is sure
            self._offset_us = max(self._offset_us, most)
        self._noted_ns = answered_ns
        self.note_trip(asked_ns)

    def note_trip(self, asked_ns: int) -> None:
        self._trips_ns.append(self.read() - asked_ns)

    def stamper(self) -> Callable[[int], int]:
        """Return a function from readings to stamps, which keeps the order of all our writes."""
        offset_us, lowered = self._offset_us, self._lowered

        def stamp(reading_ns: int) -> int:
            stamp_us = (reading_us := reading_ns // MICROSECOND_NS) + offset_us
            # An earlier write may have gone out with any higher offset, and this must follow it.
            for old_offset_us, lowered_at_us in lowered:
                if stamp_us >= lowered_at_us:
                    break
                stamp_us = min(reading_us + old_offset_us, lowered_at_us)
            return stamp_us

        return stamp


class Steps:
    """Only the link's holder may call the store."""

    def __init__(self, store: Store, name: str, terms: Terms, shortest_ns: int, lag: Lag) -> None:
        self.label, self.keys = store.label, store.keys(name, terms)
        self.clock, self.lag = StoreClock(store.tick_us), lag
        self.allowance = Allowance()
        self._shortest_ms = milliseconds(shortest_ns)

    @property
    def max_advance_ms(self) -> int:
        """How long a step lets the map's time run on. A slow link mustn't pass for a pause."""
        usual_ms = min(max(self._shortest_ms // 4, 100), 400)
        trip_ms = self.clock.trip_ms
        # What a key loses of its timeout when a pause begins is kept to half, if the link allows.
        most_ms = max(self._shortest_ms // 2, usual_ms + 2 * trip_ms)
        return self.lag.limit(min(usual_ms + _TRIPS_BETWEEN_SWEEPS * trip_ms, most_ms), trip_ms)

    def summary(self) -> Summary | None:
        asked_ns = self.clock.read()
        if summary := self.keys.summary():
            self.clock.note(asked_ns, summary.clock_us)
        return summary

    def sweep(self) -> Swept:
        asked_ns = self.clock.read()
        swept = self.keys.sweep(self.max_advance_ms)
        self.clock.note(asked_ns, swept.clock_us)
        return swept

    def apply(self, operations: Sequence[Operation], timeout_ms: int) -> Applied | None:
        asked_ns = self.clock.read()
        applied = self.keys.apply(operations, self._sent_us(), timeout_ms, self.max_advance_ms)
        self.lag.note_delivery()
        if applied.answers is None:
            self.clock.note(asked_ns, applied.clock_us)
            return None
        if len(operations) < _FEW:  # a big batch is slow for other reasons
            self.clock.note_trip(asked_ns)
        return applied

    def refresh(self, refreshes: Sequence[Refresh]) -> set[str] | None:
        asked_ns = self.clock.read()
        clock_us, missed = self.keys.refresh(refreshes, self._sent_us(), self.max_advance_ms)
        self.lag.note_delivery()
        if missed is None:
            self.clock.note(asked_ns, clock_us)
        return missed

    def look(self, keys: Sequence[str], removals: Sequence[str]) -> Found:
        asked_ns = self.clock.read()
        found = self.keys.look(keys, removals)
        self.clock.note(asked_ns, found.time.clock_us)
        return found

    def until_in_time(self, step: Callable[[], R | None]) -> R:
        """Repeat a step that stamps its writes and sends them, while the store finds it late."""
        for _ in range(_TRIES):  # each that is too late has taught the clock
            if (result := step()) is not None:
                return result
        raise StoreUnavailable(f"{self.label} is too slow: each write comes too late")

    def _sent_us(self) -> int:
        """Without a clock to go by it is zero, which is always too late."""
        return self.clock.stamper()(self.clock.read()) if self.clock.is_known else 0

    def revise(self, revisions: Sequence[Revision]) -> list[bool]:
        return self.keys.revise(revisions, self.max_advance_ms)

    def no_room(self) -> StoreFull:
        return StoreFull(f"{self.label} is full; raise its maxmemory")
