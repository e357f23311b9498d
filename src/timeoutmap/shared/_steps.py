"""A stored map's steps, with what this process has learnt of the store's time and its speed.

Times are readings of one clock, in nanoseconds: the host's, or the one that the caller has given.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._core.clock import SystemClock
from .._core.durations import MICROSECOND_NS, MILLISECOND_NS, NEVER, SECOND_NS
from .._core.errors import StoreUnavailable
from .._runtime.runtime import Runtime
from .._stores.protocols import (
    Applied,
    Found,
    Operation,
    Pace,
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
_LEAST_LEAD_MS, _USUAL_LEAD_MS, _IDLE_MS = 100, 400, 12_000


def milliseconds(span_ns: int) -> int:
    """Round up, so that nothing comes early."""
    return -(-span_ns // MILLISECOND_NS)


_LEAST_TIMEOUT_NS = 400 * MILLISECOND_NS  # below this, ordinary jitter would pass for lag


class Lag:
    """How long heartbeats have waited in the outbox, where their keys look silent in the store.

    That holds the map's time back, but another process may move it on. So once other work has held
    them up for a third of the timeout, they go ahead of it.
    """

    def __init__(self, timeout_ns: int, read: Callable[[], int]) -> None:
        self._patience_ns, self._read = max(timeout_ns, _LEAST_TIMEOUT_NS) // 3, read
        self.clear()

    def clear(self) -> None:
        self._waiting_since = NEVER  # the oldest write that the next send will take
        self._batched_since = NEVER  # the oldest that this send has taken
        self._carries_the_rest = False  # whether the next step brings the store all of those
        self._delivered_at = -NEVER

    def note_write(self, made_ns: int = NEVER) -> None:
        self._waiting_since = min(self._waiting_since, made_ns, self._read())

    def note_send(self) -> None:
        self._batched_since, self._waiting_since = self._waiting_since, NEVER

    def note_last_batch(self) -> None:
        self._carries_the_rest = True

    def note_left_behind(self) -> None:
        self._carries_the_rest = False

    def note_sent(self) -> None:
        self._batched_since, self._carries_the_rest = NEVER, False

    def note_delivery(self) -> None:
        """The wait behind a step that carried heartbeats is no reason to send more at once."""
        self._delivered_at = self._read()

    @property
    def oldest_ns(self) -> int:
        return min(self._waiting_since, NEVER if self._carries_the_rest else self._batched_since)

    @property
    def is_pressing(self) -> bool:
        return self._read() - max(self._waiting_since, self._delivered_at) > self._patience_ns


_DOUBLING_NS = 10 * SECOND_NS
_DOUBLINGS = 10  # from the least share, at which a batch is a single write


class Allowance:
    """The store refuses a batch that takes too long to arrive. On a narrow link, sending the same
    batch again would fail for good, and hold up all later writes.

    So each step that takes over a second to fail cuts the size of a batch to a quarter. The size
    then grows back with time, since the cause may as well have been an outage.
    """

    def __init__(self, read: Callable[[], int]) -> None:
        self._halvings, self._cut_at, self._read = 0.0, -NEVER, read

    def of(self, most: int) -> int:
        """Return how much of a limit may be used now."""
        return max(int(most / 2 ** self._halvings_now()), 1)

    def note_failure(self, began_ns: int) -> None:
        """`began_ns` is when the work that failed began. One failure counts only once."""
        if self._cut_at < began_ns < self._read() - SECOND_NS:
            self._halvings, self._cut_at = min(self._halvings_now() + 2, _DOUBLINGS), self._read()

    def _halvings_now(self) -> float:
        return max(self._halvings - (self._read() - self._cut_at) / _DOUBLING_NS, 0)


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

    def __init__(self, tick_us: int, read: Callable[[], int]) -> None:
        self.read = read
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
    def is_set(self) -> bool:
        return self._noted_ns is not None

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

    def __init__(
        self,
        runtime: Runtime[Any],
        store: Store,
        name: str,
        terms: Terms,
        timeout_ns: int,
        shortest_ns: int,
    ) -> None:
        self.label, self.keys = store.label, store.keys(name, terms, runtime.clock)
        read = (runtime.clock or SystemClock()).read
        self.clock = StoreClock(0 if runtime.clock else store.tick_us, read)
        self.lag, self.allowance = Lag(timeout_ns, read), Allowance(read)
        self.rounding = 0 if runtime.clock else 1  # as on `StoreTime`
        self._by_clock, self._loop_watch = runtime.by_clock, runtime.loop_watch
        self._timeout_ms, self._shortest_ms = milliseconds(timeout_ns), milliseconds(shortest_ns)
        self._longest_ms = 0

    def note_timeout(self, timeout_ns: int) -> None:
        self._longest_ms = max(self._longest_ms, milliseconds(timeout_ns))

    def _pace(self) -> Pace:
        if self._by_clock:  # then `run_on` moves the time
            return Pace(longest=self._longest_ms)
        # The lead should last until the next write, also on a slow link. But a key loses that much
        # at each pause, and perhaps a further quarter of its timeout, and may beat only four times
        # in a timeout.
        clock, usual_ms = self.clock, min(self._shortest_ms // 4, _USUAL_LEAD_MS)
        lead_ms = min(usual_ms + _TRIPS_BETWEEN_SWEEPS * clock.trip_ms, self._timeout_ms * 2 // 5)
        # A blocked event loop may have heartbeats waiting in its sockets.
        blocked_since_ns = clock.read() - int(self._loop_watch.ping() * SECOND_NS)
        heard_us = clock.stamper()(min(self.lag.oldest_ns, blocked_since_ns)) if clock.is_set else 0
        return Pace(max(lead_ms, _LEAST_LEAD_MS), heard_us, self._longest_ms, _IDLE_MS)

    def run_on(self, span_ns: int) -> None:
        """Let the map's time run through a move of a manual clock."""
        self.keys.revise([], Pace(milliseconds(span_ns), longest=self._longest_ms))

    def summary(self) -> Summary | None:
        asked_ns = self.clock.read()
        if summary := self.keys.summary():
            self.clock.note(asked_ns, summary.clock_us)
        return summary

    def sweep(self, claims: bool = False) -> Swept:
        asked_ns = self.clock.read()
        swept = self.keys.sweep(self._pace(), claims)
        self.clock.note(asked_ns, swept.clock_us)
        return swept

    def apply(self, operations: Sequence[Operation], timeout_ms: int) -> Applied | None:
        asked_ns = self.clock.read()
        applied = self.keys.apply(operations, self._sent_us(), timeout_ms, self._pace())
        self.lag.note_delivery()
        if applied.answers is None:
            self.clock.note(asked_ns, applied.clock_us)
            return None
        if len(operations) < _FEW:  # a big batch is slow for other reasons
            self.clock.note_trip(asked_ns)
        return applied

    def refresh(self, refreshes: Sequence[Refresh]) -> set[str] | None:
        asked_ns = self.clock.read()
        clock_us, missed = self.keys.refresh(refreshes, self._sent_us(), self._pace())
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
        return self.keys.revise(revisions, self._pace())

    def no_room(self) -> StoreFull:
        return StoreFull(f"{self.label} is full; raise its maxmemory")
