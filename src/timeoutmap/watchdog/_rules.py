"""What time and each call do to a key, and to the feed. This reads no clock, and does no I/O."""

from datetime import UTC, datetime, timedelta
from typing import Any

from .._core.durations import MICROSECOND_NS, NEVER, SECOND_NS, timestamp, to_datetime
from .._engine import Input
from ..schedule import Schedule
from ._events import Down, FeedLost, FeedRestored, Health, Late, Recovered, Watched
from ._learning import Gaps
from ._settings import USUAL, Options, Settings, Slots
from ._state import CAREFUL, LEARNING, LONG_AGO, PLAIN, UNDATED, FeedWatch, Instant, Times, Watch

NEW, UP, LATE, DOWN = Health

_SET_BACK_NS = SECOND_NS  # a wall time that is ahead by less may only have been rounded
_FIRST_NS = timestamp("the first date", datetime.min.replace(tzinfo=UTC))
_LAST_NS = timestamp("the last date", datetime.max.replace(tzinfo=UTC))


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
        # Slots count from these wall times, so they have to follow a clock that has been set back.
        # The result is kept, since each later pause would move a fresh one on, and the slot too.
        watch.began = self._corrected(watch.began, watch.heard if watch.seen is None else now)
        if watch.rescheduled:
            by = watch.heard if watch.rescheduled <= (watch.seen or 0) else now
            watch.rescheduled = self._corrected(watch.rescheduled, by)
        if watch.seen and watch.settings.slots:
            watch.seen = self._corrected(watch.seen, watch.heard)
        self._set_spans()
        self._set_snoozed()

    def take(self, input: Input, at: int, at_wall: int) -> None:
        """Take one of the calls below, with its arguments."""
        self._at, self._at_wall = at, at_wall
        # On a store the feed's return is taken first, even if this very call has brought it about.
        # For a call from before that return, the feed is still lost.
        feed, lost_at = self._feed, self._feed_lost_at
        if feed and at <= feed.restored_at:
            lost_at, _ = feed.outages[-1]
        self._catch_up(at, lost_at)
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
            seen = max(seen_at, _FIRST_NS)  # east of Greenwich, `datetime.min` has no date in UTC
            at = min(self._times.moment(seen, self._now), at)
        if at < watch.failed or self._was_heard_after(at, seen):
            return
        # A heartbeat ends only the runs that began before it.
        starts = tuple(start for start in watch.starts if start.is_after(at, seen))
        may_be_early = self._may_be_early(seen, ends_run=starts != watch.starts)
        silence = self._now - self._silent_from(at, seen, may_be_early)
        is_first_and_dated = watch.seen is None and seen_at is not None
        if silence >= self._timeout and (watch.shown is DOWN or is_first_and_dated):
            return  # it would bring the key up only for it to go down again
        if watch.health is DOWN and starts and self._now >= starts[0].moment + self._allowed:
            return  # it was made before the run that hangs
        self._learn(at)
        silent_since = watch.began if watch.seen is None else watch.seen
        watch.heard, watch.seen = at if watch.seen is None else max(at, watch.heard), seen
        watch.may_be_early = may_be_early
        self._set_starts(starts)
        if watch.health is LATE and 0 < self._late_after <= silence:
            watch.reason = None  # it is so old that the key stays late
        else:
            self._come_up(silent_since)

    def start(self) -> None:
        watch, start = self.watch, Instant(self._at, self._at_wall)
        has_ended = self._was_heard_after(*start) or self._at < watch.failed
        if not self.is_watched or watch.shown is DOWN or has_ended:
            return
        if watch.shown is LATE:
            self._set_since(self._at)
        starts = (*watch.starts, start)
        self._set_starts((min(starts), max(starts)))

    def expect(self, settings: Settings) -> None:
        self._begin()
        if settings.slots != self.watch.settings.slots:
            self.watch.rescheduled = self._at_wall
        if settings.slots is None:  # heartbeats won't work it out again until there are slots
            self.watch.may_be_early = True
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
        starts = watch.starts
        self._set_starts(())
        if watch.health is not DOWN and self._snoozed <= at:
            self._go_down(at)
        if self._was_heard_since():
            self._come_up(watch.seen or 0)
            self._set_starts(starts)  # they came after that heartbeat

    def snooze(self, span: int) -> None:
        watch = self.watch
        if span or watch.snooze_ends(self._times, self._now) > self._at:
            watch.snoozed, watch.snoozed_until = self._at + span, self._at_wall + span
            watch.snoozed_from = self._at_wall
            self._set_snoozed()

    def forget(self) -> None:
        watch = self.watch
        if self._was_heard_since() or self._at < watch.failed:  # that call began to watch it anew
            watch.settings, watch.gaps = USUAL, None
            watch.snoozed, watch.snoozed_until = LONG_AGO, None
            self._set_spans()
            self._set_snoozed()
        else:
            self.is_watched = False

    # Questions.

    def _was_heard_since(self) -> bool:
        """Return whether another process's heartbeat has overtaken the call on its way here."""
        return self._at < self.watch.heard and self._at_wall < (self.watch.seen or 0)

    def _was_heard_after(self, moment: int, wall: int) -> bool:
        watch = self.watch
        return watch.seen is not None and Instant(watch.heard, watch.seen).is_after(moment, wall)

    def _may_be_early(self, seen: int, ends_run: bool) -> bool:
        """A report isn't early for the next slot if it may be the answer to an earlier one."""
        watch = self.watch
        if (slots := watch.settings.slots) is None or seen == watch.seen:
            return watch.may_be_early
        slot = self._awaited(slots, watch.seen, watch.may_be_early)
        if slot is not None and slot <= seen - self._timeout and not ends_run:
            slot = slots.after(seen - self._timeout, watch.rescheduled or watch.began)
        return slot is None or slot > seen

    def describe(self) -> Watched[Any]:
        watch, slots = self.watch, self.watch.settings.slots
        origin = NEVER if watch.shown is DOWN else self._origin()
        return Watched(
            self.key,
            watch.shown,
            to_datetime(watch.since),
            last_seen(watch),
            self._timeout / SECOND_NS,
            self._date(origin + self._allowed),
            self._date(self._snoozed) if self._snoozed > self._now else None,
            reason=watch.reason,
            started=_started(watch),
            schedule=Schedule(slots.timetable) if slots else None,
        )

    # Time passing.

    def _catch_up(self, until: int, feed_lost_at: int) -> None:
        watch = self.watch
        if not self.is_watched or until < self._snoozed:
            return
        if watch.health is DOWN:
            every = self._options.remind_every
            if every and (first := max(watch.alarmed + every, self._snoozed)) <= until:
                watch.alarmed = until - (until - first) % every  # those that were missed give one
                watch.reminder += 1
                self.events.append(standing_event(self.key, watch))
        elif watch.reason is not None:
            self._go_down(max(self._snoozed, watch.failed))
        elif watch.starts or watch.settings.slots or until >= watch.heard + self.span:
            late_at, down_at = self._alarm_times(self._snoozed)
            latest = min(until, feed_lost_at - 1)
            if late_at <= latest:
                self._become(LATE, late_at)
            if down_at <= latest:
                self._go_down(down_at)

    def _next_timer(self) -> int:
        watch, now = self.watch, self._now
        if watch.health is DOWN:
            every = self._options.remind_every
            due = watch.alarmed + every if every else NEVER
        elif watch.reason is not None:
            due = now
        else:
            due = min(self._alarm_times(LONG_AGO))
        if due <= now:
            # A snooze or a lost feed holds the alarm. Whenever the feed comes back, its grace lasts
            # for a span at least. A key that has had its grace already is looked at again then.
            watch.is_held = True
            return min(now + self.span, self._snoozed) if self._snoozed > now else now + self.span
        if watch.settings.slots and watch.shown is not DOWN and due < NEVER:
            # A pause or a step of the wall clock brings a slot nearer in our own time. If we look
            # once in each span, we can't sleep past the alarm.
            return min(due, now + max(self.span, SECOND_NS))
        return due

    def _alarm_times(self, snoozed: int) -> tuple[int, int]:
        """Return the moments at which silence is to make the key late, and down."""
        if (origin := self._origin()) == NEVER:
            return NEVER, NEVER
        if (down_at := origin + self._allowed) <= snoozed:
            return NEVER, snoozed
        if not self._late_after or self.watch.health is LATE:
            return NEVER, down_at
        return max(origin + self._late_after, snoozed), down_at

    def _origin(self) -> int:
        """Return the moment from which the present silence, or the run, counts."""
        watch = self.watch
        if watch.starts:
            origin = watch.starts[0].moment
        else:
            origin = self._silent_from(watch.heard, watch.seen, watch.may_be_early)
        # Only the first outage gives grace, or a feed that keeps failing would hide a dead key.
        for lost, restored in self._feed.outages_after(origin) if self._feed else ():
            if max(origin + self._allowed, self._snoozed) < lost:
                break
            if watch.starts or watch.seen is None or watch.heard <= lost:
                return restored
            # The heartbeat is dated within the outage, as when a broker hands over its queue.
            # The key's later heartbeats may be just behind it.
            origin = restored
        return origin

    def _silent_from(self, heard: int, seen: int | None, may_be_early: bool) -> int:
        if (slots := self.watch.settings.slots) is None:
            return heard
        if (slot := self._awaited(slots, seen, may_be_early)) is None:
            return NEVER
        ahead = slot - self._times.wall(self._now)
        return self._now + ahead if ahead > 0 else max(self._times.moment(slot, self._now), heard)

    def _awaited(self, slots: Slots, seen: int | None, may_be_early: bool) -> int | None:
        return slots.awaited(seen, may_be_early, self.watch.rescheduled or self.watch.began)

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
            self._set_snoozed()

    def _set_snoozed(self) -> None:
        """Work out the moment until which alarms are held, by the key's snooze or that of all."""
        self._snoozed = self.watch.snooze_ends(self._times, self._now)
        if self._feed:
            self._snoozed = max(self._snoozed, self._feed.watch.snooze_ends(self._times, self._now))

    def _set_starts(self, starts: tuple[Instant, ...]) -> None:
        if starts != self.watch.starts:
            self.watch.starts = starts
            self._set_spans()

    def _set_spans(self) -> None:
        """Work out the timeout in force, and the silences that make the key down and late.

        `span` is the shorter of the two.
        """
        options, gaps = self._options, self.watch.gaps
        timeout, late_after, slots, max_duration = self.watch.settings
        self._learns = options.learn and not (timeout or slots)
        timeout = timeout or options.timeout
        if self._learns and gaps and 0 < gaps.learnt < timeout:
            timeout = gaps.learnt
        if options.late_after and not late_after:
            late_after = options.late_after * timeout // options.timeout
        self._timeout = timeout
        if self.watch.starts:
            self._allowed, self._late_after = max_duration or timeout, 0
        else:
            self._allowed, self._late_after = timeout, late_after if late_after < timeout else 0
        self.span = self._late_after or self._allowed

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
        if previous is LATE or previous is DOWN:
            self.events.append(
                Recovered(
                    self.key,
                    last_seen=last_seen(watch),
                    previous=previous,
                    silent_for=_between(silent_since, seen),
                    down_for=_between(watch.since if previous is DOWN else seen, seen),
                )
            )
        if watch.shown is not UP:
            watch.since = seen
        watch.health, watch.reason = UP, None

    # Learning.

    def _learn(self, at: int) -> None:
        watch = self.watch
        if self._learns:
            watch.gaps = watch.gaps or Gaps()
            is_undisturbed = (
                self._times.paused_at < watch.heard >= self._snoozed
                and at < self._feed_lost_at
                and not (self._feed and self._feed.restored_at > watch.heard)
            )
            if watch.seen is not None and is_undisturbed:
                watch.gaps.learn(at - watch.heard, self._options.timeout)
                self._set_spans()

    def _heartbeat_kind(self) -> int:
        watch = self.watch
        if watch.shown is not UP or watch.health is not UP or watch.settings.slots or watch.starts:
            return CAREFUL
        if not self._learns:
            return PLAIN
        return LEARNING if watch.gaps and self._snoozed <= watch.heard else CAREFUL

    def _date(self, moment: int) -> datetime | None:
        """A moment after the year 9999 has no date, and is as good as `NEVER`."""
        wall = self._times.wall(self._now) + moment - self._now
        return to_datetime(wall) if wall <= _LAST_NS else None


SIGNS_OF_LIFE = frozenset({WatchChange.heartbeat, WatchChange.expect, WatchChange.fail})
"""The calls that begin to watch a key that is unknown."""


def last_seen(watch: Watch) -> datetime | None:
    return None if watch.seen is None else to_datetime(watch.seen)


def _started(watch: Watch) -> datetime | None:
    return to_datetime(watch.starts[0].wall) if watch.starts else None


def _between(earlier: int, later: int) -> timedelta:
    return timedelta(microseconds=max(later - earlier, 0) // MICROSECOND_NS)


def standing_event(key: Any, watch: Watch) -> Late[Any] | Down[Any] | None:
    """Return the event that says what is wrong with a key, if anything is."""
    if watch.health is DOWN:
        return Down(
            key,
            last_seen=last_seen(watch),
            reason=watch.reason,
            reminder=watch.reminder,
            started=_started(watch),
        )
    is_late = watch.health is LATE and not watch.starts
    return Late(key, last_seen=last_seen(watch)) if is_late else None


# The rule for the feed is the rule for a key, told in other words.

FEED = None
"""The feed's key, which no caller may use."""

HEARTBEAT = WatchChange.heartbeat, None


DECLARE = "declare"
"""An input that only a stored feed takes. Its argument has the options to change, as pairs."""


def new_feed(now: int, wall: int) -> FeedWatch:
    return FeedWatch(Watch(wall, wall, now))


def step_feed(
    feed: FeedWatch, options: Options, times: Times, now: int, calls: list[tuple[Input, int, int]]
) -> list[Any]:
    """Take heartbeats and snoozes, each with its moment and wall time, and go on to `now`.

    Return the events. A feed that isn't watched only keeps the snooze of all keys.
    """
    own = Options(options.feed_timeout or NEVER, remind_every=options.remind_every)
    change = WatchChange(FEED, feed.watch, own, None, times, now)
    for input, at, wall in calls:
        lost, was_down = feed.lost_at(options.feed_timeout), feed.watch.health is DOWN
        if input != HEARTBEAT:
            change.take(input, at, wall)
        elif options.feed_timeout:
            change.take(input, at, wall)
            if (was_down or lost <= at) and feed.watch.health is UP:
                feed.add_outage(lost, now)
    change.finish()
    if not options.feed_timeout:
        feed.watch.due = NEVER
    elif feed.watch.is_held:  # it is lost, though a snooze hides that, so its return must be noted
        feed.watch.heartbeat_kind = CAREFUL
    return [of_feed(event) for event in change.events]


def of_feed(event: Down[Any] | Recovered[Any]) -> FeedLost | FeedRestored:
    if isinstance(event, Down):
        return FeedLost(last_seen=event.last_seen, reminder=event.reminder)
    return FeedRestored(last_seen=event.last_seen, silent_for=event.silent_for)
