"""What time and each call do to a key, and to the feed. This reads no clock, and does no I/O."""

from datetime import datetime, timedelta
from typing import Any

from .._core.durations import MICROSECOND_NS, NEVER, SECOND_NS, to_datetime
from ._events import Down, FeedLost, FeedRestored, Health, Late, Recovered, Watched
from ._learning import Gaps
from ._settings import USUAL, Options, Settings
from ._state import CAREFUL, LEARNING, LONG_AGO, PLAIN, UNDATED, FeedWatch, Times, Watch

NEW, UP, LATE, DOWN = Health

_SET_BACK_NS = SECOND_NS  # a wall time that is ahead by less may only have been rounded


class WatchChange:
    """Changes one key's `watch` in place, and collects the events.

    A call may have waited in a buffer, so it is taken `at` the moment when it was made, and the
    key is brought up to `now` afterwards. The feed has no `feed` of its own.
    """

    def __init__(
        self,
        key: Any,
        watch: Watch | None,
        options: Options,
        feed: FeedWatch | None,
        times: Times,
        now: int,
    ) -> None:
        self.key, self.is_watched = key, watch is not None
        self.watch = watch = watch or Watch(0, 0, 0)
        self.events: list[Any] = []
        self._options, self._feed, self._times, self._now = options, feed, times, now
        self._feed_lost_at = feed.lost_at(options.feed_timeout) if feed else NEVER
        self._at, self._at_wall = now, 0
        if watch.seen == UNDATED:
            watch.seen = times.wall(watch.heard)
        # Slots count from `began`, so it has to follow a wall clock that has been set back.
        watch.began = self._corrected(watch.began, watch.heard if watch.seen is None else now)
        self._set_spans()

    def take(self, input: tuple[Any, ...], at: int, at_wall: int) -> None:
        """Take one of the calls below, with its arguments."""
        self._at, self._at_wall = at, at_wall
        # On a store the feed's return is taken first, even if this very call has brought it about.
        outages = self._feed.outages if self._feed else ()
        self._catch_up(
            at, outages[-1][0] if outages and at <= outages[-1][1] else self._feed_lost_at
        )
        input[0](self, *input[1:])

    def finish(self) -> None:
        """Bring the key up to now, and say in its watch what comes next."""
        self._catch_up(self._now, self._feed_lost_at)
        watch = self.watch
        watch.is_held, watch.heartbeat_kind = False, self._heartbeat_kind()
        watch.due = self._next_timer()

    # The calls.

    def heartbeat(self, seen_at: int | None) -> None:
        self._begin()
        watch, at, seen = self.watch, self._at, self._at_wall
        if seen_at is not None and seen_at < seen:
            at, seen = min(self._times.moment(seen_at, self._now), at), seen_at
        # The wall times within a pause have one moment, and only they can tell which came first.
        if at < watch.failed or (
            watch.seen is not None and at <= watch.heard and seen < watch.seen
        ):
            return
        silence = self._now - self._silent_from(at, seen)
        is_first_and_dated = watch.seen is None and seen_at is not None
        if silence >= self._timeout and (watch.shown is DOWN or is_first_and_dated):
            return
        self._learn(at)
        silent_since = watch.began if watch.seen is None else watch.seen
        watch.heard, watch.seen = at if watch.seen is None else max(at, watch.heard), seen
        if watch.health is LATE and 0 < self._late_after <= silence:
            watch.reason = None
        else:
            self._come_up(silent_since)

    def expect(self, settings: Settings) -> None:
        self._begin()
        self.watch.settings = settings
        self._set_spans()

    def fail(self, reason: str) -> None:
        self._begin()
        watch, at = self.watch, self._at
        if at < watch.failed:
            return
        if watch.shown is not DOWN:
            self._set_since(at)
        watch.reason, watch.failed = reason, at
        if watch.health is not DOWN and watch.snoozed <= at:
            self._go_down(at)
        if self._was_heard_since():
            self._come_up(watch.seen or 0)

    def snooze(self, span: int) -> None:
        if span or self.watch.snoozed > self._at:
            self.watch.snoozed = self._at + span

    def forget(self) -> None:
        watch = self.watch
        if self._was_heard_since() or self._at < watch.failed:  # that call began to watch it anew
            watch.settings, watch.gaps, watch.snoozed = USUAL, None, LONG_AGO
            self._set_spans()
        else:
            self.is_watched = False

    # Questions.

    def _was_heard_since(self) -> bool:
        """Return whether another process's heartbeat has overtaken the call on its way here."""
        return self._at < self.watch.heard and self._at_wall < (self.watch.seen or 0)

    def describe(self) -> Watched[Any]:
        watch, timeout = self.watch, self._timeout
        start = NEVER if watch.shown is DOWN else self._start()
        return Watched(
            self.key,
            watch.shown,
            to_datetime(watch.since),
            last_seen(watch),
            timeout / SECOND_NS,
            None if start == NEVER else self._date(start + timeout),
            self._date(watch.snoozed) if watch.snoozed > self._now else None,
            reason=watch.reason,
        )

    # Time passing.

    def _catch_up(self, until: int, feed_lost_at: int) -> None:
        watch = self.watch
        if not self.is_watched or until < watch.snoozed:
            return
        if watch.health is DOWN:
            if (every := self._options.remind_every) and (first := self._reminder_time()) <= until:
                watch.alarmed = until - (until - first) % every  # those that were missed give one
                watch.reminder += 1
                self.events.append(standing_event(self.key, watch))
        elif watch.reason is not None:
            self._go_down(watch.snoozed)
        elif until >= watch.heard + self.span or watch.settings.slots:  # no alarm comes sooner
            late_at, down_at = self._alarm_times()
            latest = min(until, feed_lost_at - 1)
            if late_at <= latest:
                self._become(LATE, late_at)
            if down_at <= latest:
                self._go_down(down_at)

    def _next_timer(self) -> int:
        watch, now = self.watch, self._now
        if watch.health is DOWN:
            return self._reminder_time() if self._options.remind_every else NEVER
        if watch.reason is not None:
            return watch.snoozed
        (late_at, down_at), span = self._alarm_times(), self.span
        due = down_at if late_at == NEVER else late_at
        if due <= now:
            # Whenever the feed comes back, its grace lasts at least this long. A key that has had
            # its grace already is looked at again at that time.
            watch.is_held = True
            return now + span
        if watch.settings.slots and due < NEVER:
            # A pause or a step of the wall clock brings a slot nearer in our own time. If we look
            # once in each span, we can't sleep past the alarm.
            return min(due, now + max(span, SECOND_NS))
        return due

    def _alarm_times(self) -> tuple[int, int]:
        """Return the moments at which silence is to make the key late, and down."""
        watch = self.watch
        if (start := self._start()) == NEVER:
            return NEVER, NEVER
        if (down_at := start + self._timeout) <= watch.snoozed:
            return NEVER, watch.snoozed
        if not self._late_after or watch.health is LATE:
            return NEVER, down_at
        return max(start + self._late_after, watch.snoozed), down_at

    def _reminder_time(self) -> int:
        """A key that was found down late is reminded of no sooner than the next regular time."""
        return max(self.watch.alarmed + self._options.remind_every, self.watch.snoozed)

    def _start(self) -> int:
        """Return the moment from which the present silence counts."""
        watch = self.watch
        start = self._silent_from(watch.heard, watch.seen)
        if not (self._feed and self._feed.outages):
            return start
        # Only the first outage gives grace, or a feed that keeps failing would hide a dead key.
        for lost, restored in self._feed.outages_after(start):
            if max(start + self._timeout, watch.snoozed) < lost:
                break
            if watch.seen is None or watch.heard <= lost:
                return restored
            # The heartbeat is dated within the outage, as when a broker hands over its queue.
            # The key's later heartbeats may be just behind it.
            start = restored
        return start

    def _silent_from(self, heard: int, seen: int | None) -> int:
        if (slots := self.watch.settings.slots) is None:
            return heard
        if (slot := slots.awaited(seen and self._corrected(seen, heard), self.watch.began)) is None:
            return NEVER
        ahead = slot - self._times.wall(self._now)
        return self._now + ahead if ahead > 0 else max(self._times.moment(slot, self._now), heard)

    def _corrected(self, wall: int, moment: int) -> int:
        """Return the wall time that was noted for a moment, less any step back of the clock since.

        Moments never pass faster than wall time does, which gives the latest that it can be.
        """
        latest = self._times.wall(self._now) - (self._now - moment)
        return latest if wall > latest + _SET_BACK_NS else wall

    # Changes.

    def _begin(self) -> None:
        if not self.is_watched:
            self.watch, self.is_watched = Watch(self._at_wall, self._at_wall, self._at), True
            self._set_spans()

    def _set_spans(self) -> None:
        """Work out the timeout in force, any silence that makes the key late, and the shorter."""
        options, gaps, (timeout, late_after, slots) = (
            self._options,
            self.watch.gaps,
            self.watch.settings,
        )
        self._learns = options.learn and not (timeout or slots)
        timeout = timeout or options.timeout
        if self._learns and gaps and 0 < gaps.learnt < timeout:
            timeout = gaps.learnt
        if options.late_after and not late_after:
            late_after = options.late_after * timeout // options.timeout
        self._timeout, self._late_after = timeout, late_after if late_after < timeout else 0
        self.span = self._late_after or timeout

    def _become(self, health: Health, at: int) -> None:
        watch = self.watch
        if watch.reason is None:  # a failure counts from when it was reported
            self._set_since(at)
        watch.health = health
        self.events.append(standing_event(self.key, watch))

    def _set_since(self, at: int) -> None:
        """It is never before the last change of health, unless the clock has been set back."""
        wall = self._times.wall
        self.watch.since = min(max(wall(at), self.watch.since), wall(self._now))

    def _go_down(self, at: int) -> None:
        watch, every = self.watch, self._options.remind_every
        # If it is found down long afterwards, the alarm stands for the reminders that were missed.
        watch.alarmed, watch.reminder = self._now - (self._now - at) % every if every else at, 0
        self._become(DOWN, at)

    def _come_up(self, silent_since: int) -> None:
        watch, previous, seen = self.watch, self.watch.health, self.watch.seen or 0
        if watch.shown is not UP:
            watch.health, watch.since, watch.reason = UP, seen, None
        if previous is LATE or previous is DOWN:
            silence = timedelta(microseconds=max(seen - silent_since, 0) // MICROSECOND_NS)
            self.events.append(
                Recovered(
                    self.key, last_seen=last_seen(watch), previous=previous, silent_for=silence
                )
            )

    # Learning.

    def _learn(self, at: int) -> None:
        watch = self.watch
        if self._learns:
            watch.gaps = watch.gaps or Gaps()
            is_undisturbed = (
                self._times.paused_at < watch.heard >= watch.snoozed
                and at < self._feed_lost_at
                and not (self._feed and self._feed.restored_at > watch.heard)
            )
            if watch.seen is not None and is_undisturbed:
                watch.gaps.learn(at - watch.heard, self._options.timeout)
                self._set_spans()

    def _heartbeat_kind(self) -> int:
        watch = self.watch
        if watch.health is not UP or watch.settings.slots or watch.reason is not None:
            return CAREFUL
        if not self._learns:
            return PLAIN
        return LEARNING if watch.gaps and watch.snoozed <= watch.heard else CAREFUL

    def _date(self, moment: int) -> datetime:
        return to_datetime(self._times.wall(self._now) + moment - self._now)


SIGNS_OF_LIFE = frozenset({WatchChange.heartbeat, WatchChange.expect, WatchChange.fail})
"""The calls that begin to watch a key that is unknown."""


def last_seen(watch: Watch) -> datetime | None:
    return None if watch.seen is None else to_datetime(watch.seen)


def standing_event(key: Any, watch: Watch) -> Late[Any] | Down[Any] | None:
    """Return the event that says what is wrong with a key, if anything is."""
    if watch.health is DOWN:
        return Down(key, last_seen=last_seen(watch), reason=watch.reason, reminder=watch.reminder)
    return Late(key, last_seen=last_seen(watch)) if watch.health is LATE else None


# The rule for the feed is the rule for a key, told in other words.

FEED = None
"""The feed's key, which no caller may use."""

HEARTBEAT = WatchChange.heartbeat, None


DECLARE = "declare"
"""An input that only a stored feed takes. Its argument has the options to change, as pairs."""


def new_feed(now: int, wall: int) -> FeedWatch:
    return FeedWatch(Watch(wall, wall, now))


def step_feed(
    feed: FeedWatch, options: Options, times: Times, now: int, heard: list[tuple[int, int]]
) -> list[Any]:
    """Take heartbeats, each as a moment and a wall time, and go on to `now`. Return the events."""
    if not options.feed_timeout:
        feed.watch.due = NEVER
        return []
    own = Options(options.feed_timeout, remind_every=options.remind_every)
    change = WatchChange(FEED, feed.watch, own, None, times, now)
    for at, wall in heard:
        lost, was_down = feed.lost_at(options.feed_timeout), feed.watch.health is Health.DOWN
        change.take(HEARTBEAT, at, wall)
        if (was_down or lost <= at) and feed.watch.health is Health.UP:
            feed.add_outage(lost, now)
    change.finish()
    return [of_feed(event) for event in change.events]


def of_feed(event: Down[Any] | Recovered[Any]) -> FeedLost | FeedRestored:
    if isinstance(event, Down):
        return FeedLost(last_seen=event.last_seen, reminder=event.reminder)
    return FeedRestored(last_seen=event.last_seen, silent_for=event.silent_for)
