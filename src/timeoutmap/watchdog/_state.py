"""What is kept of a key, and of the feed.

All times are nanoseconds. A *moment* is in the watchdog's own time, which leaves out the pauses
that it has forgiven. Silence is measured in moments, and people are shown wall times.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, Protocol

from .._core.durations import NEVER
from ._events import Health
from ._learning import Gaps
from ._settings import USUAL, Settings

LONG_AGO = -NEVER

UNDATED = -1
"""As `seen`, it stands for the wall time of `heard`, which a plain heartbeat doesn't work out."""

# What the next heartbeat has to do: all that the rule says, only note the moment, or also learn.
CAREFUL, PLAIN, LEARNING = range(3)

_OUTAGES_KEPT = 64


class Instant(NamedTuple):
    """When a call was made."""

    moment: int
    wall: int

    def is_after(self, moment: int, wall: int) -> bool:
        """The wall times within a pause have one moment, and only they can tell which is first."""
        return self.moment >= moment and self.wall > wall


class Times(Protocol):
    """Turns the past's moments into wall times, and back."""

    @property
    def paused_at(self) -> int:
        """The moment of the last forgiven pause."""

    def wall(self, moment: int) -> int: ...

    def moment(self, wall: int, now: int) -> int: ...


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
    snoozed: int = LONG_AGO  # the moment at which the last snooze ends, if no pause comes first
    snoozed_until: int | None = None  # its wall time, which format 2 didn't keep
    snoozed_from: int = 0  # the wall time at which it began
    # The first and the last `start` since the last report. The first sets the deadline. The last
    # takes its place if a heartbeat from between the two arrives late.
    starts: tuple[Instant, ...] = ()
    rescheduled: int | None = None  # the wall time at which its schedule last changed
    may_be_early: bool = True  # whether the last heartbeat may count for the slot after it
    alarmed: int = LONG_AGO  # the moment of the last `Down`
    reminder: int = 0
    is_held: bool = False  # whether an alarm waits for the feed to come back, or for a snooze
    heartbeat_kind: int = CAREFUL
    due: int = 0  # the moment at which the runner is to look at it again

    @property
    def shown(self) -> Health:
        """The health that reads give. A failure counts at once, even if its alarm has to wait."""
        if self.reason is not None:
            return Health.DOWN
        if self.starts and self.health is Health.LATE:  # a key that is running isn't late
            return Health.NEW if self.seen is None else Health.UP
        return self.health

    def snooze_ends(self, times: Times, now: int) -> int:
        """Return the moment at which the last snooze ends, or ended.

        A pause brings that nearer, since it ends at a wall time. A wall clock that is set back
        doesn't put it off.
        """
        if self.snoozed_until is None:
            return self.snoozed
        left = self.snoozed_until - times.wall(now)
        return min(self.snoozed, now + left if left > 0 else times.moment(self.snoozed_until, now))


@dataclass(slots=True)
class FeedWatch:
    """The feed is watched as a key that every heartbeat is for. Its snooze is every key's too."""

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
