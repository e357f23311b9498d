"""What is kept of a key, with the gaps from which its timeout is learnt, and of the feed.

All times are nanoseconds. A *moment* is in the watchdog's own time, which leaves out the pauses
that it has forgiven. Silence is measured in moments, and people are shown wall times.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from math import ceil
from operator import itemgetter
from typing import Protocol

from .._core.durations import NEVER
from ._events import Health
from ._settings import USUAL, Settings

LONG_AGO = -NEVER

UNDATED = -1
"""As `seen`, it stands for the wall time of `heard`, which a plain heartbeat doesn't work out."""

# What the next heartbeat has to do: all that the rule says, only note the moment, or also learn.
CAREFUL, PLAIN, LEARNING = range(3)

_OUTAGES_KEPT = 64

# For learning.
_GAPS_NEEDED = 4
_SLOW_MEMORY = 20.0  # in gaps of the usual length
_QUICK_MARGIN, _SLOW_MARGIN = 2.0, 1.3  # 3.3 in all, so a regular key may miss two reports
_DOUBT = 6.0  # a history of this many usual gaps doubles the margin
_FLOOR_MARGIN, _FLOOR_DECAY = 2.0, 0.99


class Times(Protocol):
    """Turns the past's moments into wall times, and back."""

    @property
    def paused_at(self) -> int:
        """The moment of the last forgiven pause."""

    def wall(self, moment: int) -> int: ...

    def moment(self, wall: int, now: int) -> int: ...


@dataclass(slots=True)
class Gaps:
    """Two running means of a key's gaps, one quick and one slow. Times are nanoseconds.

    Each gap weighs as much as it is long, so the means say how long the gap is that a random
    moment falls in, and a duplicate hardly moves them. The quick mean rises as soon as the period
    grows, and the slow one remembers that a key sometimes misses reports. The timeout is a multiple
    of each, and more while the history is short, since that has yet to show the key's bad moments.

    A burst of quick heartbeats that lasts for several periods does pull the means down. So the
    timeout has a floor, at twice the slow mean, which sinks by only 1% a heartbeat. It takes 69
    heartbeats to bring that down to the old period.

    Once there is a timeout, it shrinks by no more than the gap. A heartbeat thus never brings the
    deadline nearer, and the timer that is already set is early enough.

    The order of the fields is part of the stored format.
    """

    count: int = 0  # it stops at `_GAPS_NEEDED`
    total: float = 0.0
    quick: float = 0.0
    slow: float = 0.0
    floor: float = 0.0
    learnt: int = 0  # the timeout, or zero until enough has been heard

    def learn(self, gap: int, longest: int) -> None:
        """Take a gap. One that reached `longest` was an outage, and says nothing of the period."""
        if gap <= 0 or gap >= longest:
            return
        # Every heartbeat comes here. Arithmetic on floats alone is the interpreter's quickest, and
        # a call of `min` or `max` would cost as much as several of these lines.
        span, quick, slow = gap + 0.0, self.quick, self.slow
        total = self.total = self.total + span
        weight = slow * _SLOW_MEMORY + span
        quick = self.quick = quick + (span - quick) * span / (quick + span)
        slow = self.slow = slow + (span - slow) * span / (weight if weight < total else total)
        old, new = self.floor * _FLOOR_DECAY, slow * _FLOOR_MARGIN
        floor = self.floor = old if old > new else new
        if not self.learnt:
            if self.count < _GAPS_NEEDED:
                self.count += 1
            if self.count < _GAPS_NEEDED or total * 10.0 < longest:
                return
        timeout = (quick * _QUICK_MARGIN + slow * _SLOW_MARGIN) * (1.0 + _DOUBT * slow / total)
        learnt, left = ceil(timeout if timeout > floor else floor), self.learnt - gap
        self.learnt = longest if learnt > longest else learnt if learnt > left else left


@dataclass(slots=True)
class Watch:
    """One key. Its `health` is what has been announced, which a snooze or a lost feed holds."""

    began: int  # the wall time from which it has been watched
    since: int  # the wall time at which it came to have the health that is shown
    heard: int  # the moment of its last heartbeat, or of its beginning or restoring
    seen: int | None = None  # the wall time of its last heartbeat
    health: Health = Health.NEW
    settings: Settings = USUAL
    gaps: Gaps | None = None
    reason: str | None = None  # on a key that isn't down, a failure that waits for a snooze's end
    failed: int = LONG_AGO  # the moment of the last `fail`
    snoozed: int = LONG_AGO  # the moment at which the last snooze ends
    alarmed: int = LONG_AGO  # the moment of the last `Down`
    reminder: int = 0
    is_held: bool = False  # whether an alarm waits for the feed to come back
    heartbeat_kind: int = CAREFUL
    due: int = 0  # the moment at which the runner is to look at it again

    @property
    def shown(self) -> Health:
        """The health that reads give. A failure counts at once, even if its alarm has to wait."""
        return self.health if self.reason is None else Health.DOWN


@dataclass(slots=True)
class FeedWatch:
    """The feed is watched as a key that every heartbeat is for."""

    watch: Watch
    outages: list[tuple[int, int]] = field(default_factory=list)  # each from a moment to a moment

    def lost_at(self, feed_timeout: int) -> int:
        """Return the moment at which it was lost, or will be, whether or not that is announced."""
        watch = self.watch
        if not feed_timeout:
            return NEVER
        deadline = watch.heard + feed_timeout
        return min(deadline, watch.alarmed) if watch.health is Health.DOWN else deadline

    @property
    def restored_at(self) -> int:
        return self.outages[-1][1] if self.outages else LONG_AGO

    def add_outage(self, lost: int, restored: int) -> None:
        self.outages = [*self.outages, (lost, restored)][-_OUTAGES_KEPT:]

    def outages_after(self, moment: int) -> list[tuple[int, int]]:
        """Return those that ended after a moment, or none if the first is no longer known.

        A later one mustn't pass for the first, or a silent key would get its grace again.
        """
        later = self.outages[bisect_right(self.outages, moment, key=itemgetter(1)) :]
        return later if len(later) < _OUTAGES_KEPT else []
