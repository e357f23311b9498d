"""A clock for tests, which moves only when it is told to."""

import weakref
from datetime import UTC, datetime

from ._core.clock import Follower
from ._core.durations import NEVER, Duration, nanoseconds, timestamp, to_datetime

__all__ = ["ManualClock"]


class ManualClock:
    """Pass this as `clock=`. No thread then starts, and events wait as under the manual driver.

        clock = ManualClock()
        online = TimeoutMap(30, on_timeout=print, clock=clock)
        online.insert_or_update("alf")
        clock.advance(30)  # prints TimeOut('alf')

    It counts whole nanoseconds, so ten steps of 0.1 s are exactly one second. Objects that share a
    clock and a store behave as processes do, and each counts as polling for as long as it is open.
    """

    manual = True

    def __init__(self, start: datetime = datetime(2025, 1, 1, tzinfo=UTC)) -> None:
        self._origin = timestamp("start", start)
        self._zone = start.tzinfo
        self._reading = 0
        self._followers = weakref.WeakValueDictionary[int, Follower]()
        self._kept_alive: dict[int, object] = {}

    def now(self) -> datetime:
        """Return the time, in the zone of `start`."""
        return to_datetime(self._origin + self._reading).astimezone(self._zone)

    def advance(self, duration: Duration) -> None:
        """Move on, stopping at each deadline in turn to deliver its events."""
        end = self._reading + nanoseconds("duration", duration, zero=True)
        while True:
            while sum(follower.keep_up() for follower in list(self._followers.values())):
                pass
            if self._reading >= end:
                return
            due = min((each.next_due() for each in self._followers.values()), default=NEVER)
            self._move(min(max(due, self._reading + 1), end) - self._reading)

    def jump(self, duration: Duration) -> None:
        """Move on and do nothing else, as if the next poll had yet to come."""
        self._move(nanoseconds("duration", duration, zero=True))

    def _move(self, span_ns: int) -> None:
        for follower in list(self._followers.values()):
            follower.before_move(span_ns)
        self._reading += span_ns

    # The `Clock` protocol.

    def read(self) -> int:
        """Return the nanoseconds since the start."""
        return self._reading

    def origin(self) -> int:
        """Return the start, in nanoseconds since the Unix epoch."""
        return self._origin

    def lead(self, follower: Follower) -> dict[int, object]:
        """Have `advance` prompt a map or a scheduler. Each calls this on its own clock."""
        self._followers[id(follower)] = follower
        return self._kept_alive
