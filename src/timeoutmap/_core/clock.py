"""Where time comes from, and a map's own time, which leaves pauses out."""

import sys
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Protocol, runtime_checkable

from .durations import MICROSECOND_NS, MILLISECOND_NS, NEVER


class Follower(Protocol):
    """What a manual clock needs of the objects whose time it moves."""

    def next_due(self) -> int:
        """Return a reading of the clock before which nothing falls due."""

    def keep_up(self) -> bool:
        """Handle what is due. Return whether callbacks ran, which may have made more to do."""

    def before_move(self, span_ns: int) -> None:
        """Hear that the clock is about to move on, and that this counts as time spent polling."""


@runtime_checkable
class Clock(Protocol):
    manual: bool
    """Whether it prompts its followers as it moves, so that they need no poller."""

    @property
    def read(self) -> Callable[[], int]:
        """A function that gives a reading in nanoseconds, which is never less than the last."""

    def origin(self) -> int:
        """Return the wall time, counted from the Unix epoch, that reading zero stands for."""

    def lead(self, follower: Follower) -> dict[int, object]:
        """Take on a follower. Return where it can keep itself alive for as long as the clock."""


class SystemClock:
    """The monotonic clock. Its plain form is cheaper to read, but may stop during a suspend."""

    manual = False

    def __init__(self, counts_suspend: bool = True) -> None:
        # On Windows, the plain form runs on too.
        name = "CLOCK_MONOTONIC" if sys.platform == "darwin" else "CLOCK_BOOTTIME"
        self.read: Callable[[], int] = time.monotonic_ns
        if counts_suspend and hasattr(time, name):
            self.read = partial(time.clock_gettime_ns, getattr(time, name))

    def origin(self) -> int:
        # A thread switch between the two clocks would skew every `last_seen` that follows.
        read = self.read
        for _ in range(5):
            before, wall, after = read(), time.time_ns(), read()
            if after - before < 5 * MICROSECOND_NS:
                break
        return wall - after

    def lead(self, follower: Follower) -> dict[int, object]:
        return {}


FREE_PAUSES = 3

PAUSING = (
    "%s keeps pausing, so its pauses now count in part as silence, or a dead key might never be "
    "reported. Look for a blocked event loop, a process that keeps restarting, or an overload."
)


class Debt(NamedTuple):
    """The limit on forgiveness: pauses that keep coming mustn't hide a dead key.

    Time that runs earns twice its length in forgiveness, so at worst it runs at a third of its
    speed. A pause that is longer than the run before it has earned adds to a debt, which later runs
    pay off. The first three that come before it is paid are forgiven whole. In each further one,
    what wasn't earned counts as silence, up to a quarter of the `longest` timeout. So four of them
    end any key, and one with that timeout is safe if it is heard between them.

    The times may have any one unit. The Lua for Redis has a twin of this.
    """

    pauses: int = 0
    owed: int = 0

    def is_limiting(self, run: int = 0) -> bool:
        """Return whether pauses have begun to count, and a further `run` wouldn't end that."""
        return self.pauses > FREE_PAUSES and 2 * run < self.owed

    def counted(self, run: int, pause: int, longest: int) -> int:
        """Return how much of a pause that follows a run counts. That never falls as it goes on."""
        if self.after(run, pause, longest).is_limiting():
            return max(min(pause - 2 * run, longest // 4), 0)
        return 0

    def after(self, run: int, pause: int, longest: int) -> "Debt":
        unearned = pause - 2 * run
        # A run as long as the longest timeout pays any debt.
        owed = min(self.owed + unearned, 2 * longest)
        pauses = self.pauses if 2 * run < self.owed else 0
        if unearned > 0:
            return Debt(pauses + 1, owed)
        return Debt(self.pauses, owed) if owed > 0 else Debt()


# A smaller change of the wall clock can't be told from the coarseness of some systems' clocks.
_WALL_STEP_NS = 50 * MILLISECOND_NS
_ERAS_KEPT = 1024


@dataclass(frozen=True, slots=True)
class Era:
    """From `start` on, wall time is a timeline's own time plus `offset`."""

    start: int
    offset: int
    earliest_start: int  # a step of the wall clock came some time before it was noticed


class Timeline:
    """A map's own time: its clock, less the pauses that it has forgiven.

    Time may run up to a horizon, which only the poller moves. If the poller can't run, neither can
    whatever sends heartbeats, so time waits at the horizon, whoever asks first. The next poll
    writes the wait off as lost, all but the part that the `debt` makes count.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.read = clock.read
        self.horizon = NEVER
        self.is_waiting = False  # whether someone has found time at the horizon
        self.lost_ns = 0
        self.paused_at = -NEVER  # the time of the last pause that was forgiven
        self.stalls = 0
        self.debt = Debt()
        self._longest_ns = 0  # of the timeouts in use
        self._resumed_at = self.read()  # the reading at the end of the last pause
        # A pause or a step of the wall clock begins a new era, so that it changes no earlier
        # `last_seen`.
        self._eras = [Era(-NEVER, clock.origin(), -NEVER)]
        self._aligned_at = self._resumed_at  # when the two clocks were last compared

    def now(self) -> int:
        read = self.read  # Python is slow to call an attribute that isn't a method
        if (reading := read()) > self.horizon:
            reading = self.horizon + self.debt.counted(*self._pause(reading))
            self.is_waiting = True
        return reading - self.lost_ns

    def extend(self, max_advance_ns: int, longest_ns: int = 0) -> None:
        """Forgive any time spent at the horizon, and let time run on for `max_advance_ns`."""
        reading = self.read()
        stalled = reading > self.horizon
        if stalled:
            pause = self._pause(reading)
            self.lost_ns += reading - self.horizon - self.debt.counted(*pause)
            self.debt, self._resumed_at = self.debt.after(*pause), reading
            self.paused_at, self.stalls = reading - self.lost_ns, self.stalls + 1
        self.horizon, self.is_waiting = reading + max_advance_ns, False
        self._longest_ns = longest_ns
        self._align(reading - self.lost_ns, stalled)

    def shorten(self, max_advance_ns: int) -> None:
        """Let time run on for `max_advance_ns` at most."""
        self.horizon = min(self.horizon, self.read() + max_advance_ns)

    def stop(self) -> None:
        """Let time stand where it is, for good."""
        self.horizon, self.debt = self.now() + self.lost_ns, Debt()

    def _pause(self, reading: int) -> tuple[int, int, int]:
        """Return what a `Debt` needs to know of the pause that is going on."""
        return self.horizon - self._resumed_at, reading - self.horizon, self._longest_ns

    def wall(self, moment: int) -> int:
        """Return the wall time, counted from the Unix epoch, of a moment that has passed."""
        era = self._eras[-1]
        if moment < era.start:
            era = self._eras[bisect_right(self._eras, moment, key=attrgetter("start")) - 1]
        return moment + era.offset

    def moment(self, wall: int, now: int) -> int:
        """Invert `wall`. A time within a pause gives the pause, and a future one gives `now`."""
        eras, place, end = self._eras, -1, now
        # A time that isn't about now may mean that the wall clock was set since the last poll.
        if abs(wall - eras[-1].offset - now) > _WALL_STEP_NS:
            self._align(now)
        while (moment := wall - eras[place].offset) < eras[place].earliest_start:
            place, end = place - 1, eras[place].start
        return moment if moment < end else end

    def _align(self, now: int, stalled: bool = False) -> None:
        offset = self._clock.origin() + self.lost_ns
        step = offset - self._eras[-1].offset
        if stalled or abs(step) > _WALL_STEP_NS:
            # A heartbeat that was dated by a clock just set back mustn't pass for an old one.
            self._eras.append(Era(now, offset, self._aligned_at if step < 0 else now))
            if len(self._eras) > _ERAS_KEPT:
                del self._eras[1]
        self._aligned_at = now
