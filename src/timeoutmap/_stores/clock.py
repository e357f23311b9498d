"""Telling the store's time from here, so that a write can be stamped when it is made."""

from collections import deque
from collections.abc import Callable

from .._core.clock import SystemClock
from .._core.durations import MICROSECOND_NS, MILLISECOND_NS, SECOND_NS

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
