"""A table's time, and the pace of its polls."""

import time
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from .._core.clock import SystemClock, Timeline
from .._core.deadlines import Deadlines
from .._core.durations import MILLISECOND_NS, NEVER, SECOND_NS, Duration, nanoseconds
from .._core.errors import one_of
from .._runtime import process
from .._runtime.runtime import Runtime
from .._runtime.waiting import YIELD_SECONDS

Pauses: TypeAlias = Literal["forgive", "count"]


class Pacer:
    """Plans the polls, and lets time run only a little past the next.

    Polls come ten times in the shortest timeout. Each lets the timeline run on for one period and
    some slack. If the next poll is later than that, the process was frozen, so it heard no
    heartbeats either, and the rest of the wait is forgiven. The slack tells such a pause from a
    poll that is merely late. Busy threads make every poll late, and time would then crawl, so
    the slack follows the usual lateness.

    `calm_until` is a reading of the clock before which nothing is out of the ordinary: the table
    is open, no pause has begun, no poll is overdue, and no key is overdue. Nor is any key
    inherited, unless the table `checks_inherited` itself. It may be earlier than it need be, but
    never later.

    The methods are steps, apart from `attend`.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        deadlines: Deadlines[Any, Any],
        timeout_range: Callable[[], tuple[int, int]],
        frequency: Duration | None,
        pauses: Pauses,
        checks_inherited: bool = False,
    ) -> None:
        self._checks_inherited = checks_inherited
        self._runtime, self._deadlines, self._timeout_range = runtime, deadlines, timeout_range
        self._frequency_ns = nanoseconds("frequency", 2 if frequency is None else frequency)
        forgive = one_of("pauses", pauses, ("forgive", "count")) == "forgive"
        self._forgives = forgive and runtime.driver.polls
        self.timeline = Timeline(runtime.clock or SystemClock(counts_suspend=not self._forgives))
        self.read = self.timeline.read
        self.calm_until = 0
        self._next_poll = self._overdue_at = NEVER  # readings of the clock
        self._polled_at = self._late_ns = 0

    def attend(self) -> None:
        """Find out why all isn't calm. Call this without the lock, at least if time is waiting."""
        process.notice_fork()
        if not self.timeline.is_waiting:
            return
        runtime = self._runtime
        # A thread that drops the GIL only for instants, as a loop over a file does, can keep it
        # from the poller for good. Time would then stand still.
        if runtime.driver.polls_on_thread and runtime.is_open and not runtime.loop_watch.is_tied:
            time.sleep(YIELD_SECONDS)

    def extend(self) -> bool:
        """Let time run on until after the next poll. Return whether pauses have begun to count."""
        timeline, was_limiting = self.timeline, self.timeline.debt.is_limiting()
        if not self._runtime.closed:
            advance_ns = sum(self._pace()) if self._forgives else NEVER
            timeline.extend(advance_ns, longest_ns=self._timeout_range()[1])
            self.update()
        return timeline.debt.is_limiting() and not was_limiting

    def plan(self, now: int) -> float:
        """Note a poll that has found all that was due, and return the seconds until the next."""
        index, reading = self._deadlines.index, self.read()
        period_ns, slack_ns = self._pace()
        if self._runtime.driver.polls_on_thread and self._next_poll < reading:
            # One long pause mustn't pass for the usual lateness, so it counts only in part.
            late_ns = min(reading - self._next_poll, 2 * slack_ns)
            self._late_ns += (late_ns - self._late_ns) // 8
        self._overdue_at, self._polled_at = reading + period_ns + slack_ns, now
        if index.punctual and not self.timeline.is_waiting:
            period_ns = min(period_ns, max(index.earliest - now, MILLISECOND_NS))
        self._next_poll = reading + period_ns
        self.update()
        return period_ns / SECOND_NS

    def note_deadline(self, deadline: int) -> None:
        """Note a new deadline that is no nearer than the shortest timeout in use."""
        if (reading := deadline + self.timeline.lost_ns) < self.calm_until:
            self.calm_until = reading

    def hasten(self, deadline: int, now: int) -> None:
        """See that the poller is in time for a deadline, or a timeout, that it didn't plan for."""
        if self._runtime.driver.polls:
            period_ns, slack_ns = self._pace()
            if self._forgives:
                self.timeline.shorten(period_ns + slack_ns)
            if self._deadlines.index.punctual:
                period_ns = min(period_ns, deadline - now)
            if (reading := self.read()) + period_ns < self._next_poll:
                self._next_poll = reading
                self._runtime.driver.wake()
        self.calm_until = min(self.calm_until, self.timeline.horizon)
        self.note_deadline(deadline)

    def update(self) -> None:
        """Make `calm_until` as late as it can be."""
        deadlines, timeline = self._deadlines, self.timeline
        inherited = deadlines.inherited and not self._checks_inherited
        if self._runtime.is_open and not (inherited or process.may_fork_unnoticed()):
            earliest = deadlines.index.earliest + timeline.lost_ns
            self.calm_until = min(timeline.horizon, self._overdue_at, earliest)
        else:
            self.calm_until = 0

    def after_fork(self) -> int:
        """Return the time after which a heartbeat may have been the child's own."""
        # Without a hook, the child takes heartbeats unawares until it finds the poll overdue.
        unaware = self.calm_until > 0 and self._runtime.driver.polls and not process.is_hooked()
        self.calm_until = 0
        self._next_poll = self._overdue_at = NEVER
        if not self._runtime.closed:
            self.timeline.extend(NEVER)
        return self._polled_at if unaware else NEVER

    def _pace(self) -> tuple[int, int]:
        """Return the time between polls, and the slack."""
        shortest_ns, longest_ns = self._timeout_range()
        period_ns = max(min(self._frequency_ns, shortest_ns // 10), MILLISECOND_NS)
        when_busy = min(4 * self._late_ns, longest_ns // 10)
        return period_ns, min(max(shortest_ns // 10, 10 * MILLISECOND_NS, when_busy), SECOND_NS)
