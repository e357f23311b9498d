"""One rule of a schedule, and its next slot. All times and spans are microseconds."""

from datetime import UTC, tzinfo
from functools import partial
from typing import NamedTuple

from ..._core.duration_text import in_words
from ..._core.durations import MICROSECOND_NS
from .cron import Cron
from .text import say_days, say_time
from .walltime import DAY_US, HOUR_US, WEEK_US, in_zone, next_instant, offset_at

_FIRST_MONDAY = -719_162 * DAY_US  # 0001-01-01
_END_OF_CALENDAR = 2_932_896 * DAY_US  # 9999-12-31, so that every zone can show a slot


def say_span(span: int) -> str:
    return in_words(span * MICROSECOND_NS)


class Moment(NamedTuple):
    """An instant, or a delay from when the schedule comes into use."""

    value: int
    is_delay: bool

    def resolve(self, origin: int) -> int:
        return origin + self.value if self.is_delay else self.value

    def say(self, zone: tzinfo | None, delay: str, instant: str) -> str:
        if self.is_delay:
            return f"{delay} {say_span(self.value)}".replace("after 0 seconds", "at once")
        return f"{instant} {in_zone(self.value, zone or UTC):%Y-%m-%d %H:%M:%S %Z}".lstrip()


class Every(NamedTuple):
    period: int
    days: tuple[int, ...] = ()  # of the week, which is then the period
    at: int | None = None
    plus: int = 0

    @property
    def fixed(self) -> bool:
        """Whether it keeps to times of day when the clocks change; see `next_instant`."""
        return self.period > HOUR_US

    @property
    def needs_zone(self) -> bool:
        return self.fixed

    @property
    def room(self) -> int:
        """The least distance between two slots."""
        following = (*self.days[1:], self.days[0] + 7) if self.days else ()
        gaps = [(later - day) * DAY_US for day, later in zip(self.days, following, strict=True)]
        return min(gaps, default=self.period)

    def next_wall(self, after: int, origin: int | None = None) -> int:
        if origin is None:  # weeks count from a Monday, and other periods from the day before it
            origin = _FIRST_MONDAY - (DAY_US if self.period % WEEK_US else 0)
        since = after - origin - (self.at or 0) - self.plus
        if not self.days:
            return after + self.period - since % self.period
        return after + min(WEEK_US - (since - day * DAY_US) % WEEK_US for day in self.days)

    def __str__(self) -> str:
        period = say_days(self.days) if self.days else say_span(self.period)
        words = f"every {period.removeprefix('1 ') if period.count(' ') == 1 else period}"
        words += "" if self.at is None else f" at {say_time(self.at)}"
        return words + (f", plus {say_span(self.plus)}" if self.plus else "")


class Recurrence(NamedTuple):
    pattern: Every | Cron | Moment
    burst: tuple[int, int] | None = None  # the gap, and how many extra
    start: Moment | None = None
    end: Moment | None = None
    zone: tzinfo | None = None

    @property
    def needs_zone(self) -> bool:
        return not (self.zone or isinstance(self.pattern, Moment)) and self.pattern.needs_zone

    def next(self, after: int, zone: tzinfo, origin: int) -> int | None:
        """Return the first slot after `after`. Delays count from `origin`."""
        zone = self.zone or zone
        try:
            slot = self._next_plain(after, zone, origin)
            if self.burst:
                # If `after` lies within the burst of a slot, that burst's next run may come first.
                gap, extra = self.burst
                head = self._next_plain(after - gap * extra, zone, origin)
                if head is not None and head <= after:
                    echo = after + gap - (after - head) % gap
                    slot = echo if slot is None else min(slot, echo)
        except OverflowError:  # the year 9999 is over
            return None
        last = self.end.resolve(origin) if self.end else _END_OF_CALENDAR
        return None if slot is None or slot > last else slot

    def _next_plain(self, after: int, zone: tzinfo, origin: int) -> int | None:
        """Return the pattern's first slot after `after`, without regard to a burst or an end."""
        pattern, start = self.pattern, self.start.resolve(origin) if self.start else None
        if start is not None:
            after = max(after, start - 1)
        if isinstance(pattern, Moment):
            return slot if (slot := pattern.resolve(origin)) > after else None
        if start is None or isinstance(pattern, Cron) or pattern.days:
            return next_instant(pattern.next_wall, pattern.fixed, zone, after)
        # The period counts from the start: on the wall clock if it is whole days, and otherwise in
        # elapsed time.
        if pattern.period % DAY_US:
            return pattern.next_wall(after, start)
        if pattern.at is None and not pattern.plus and after < start:
            return start  # even in the second pass of a repeated hour
        wall = start + offset_at(start, zone)
        if pattern.at is not None:  # from the first day on which that time is still to come
            wall += (pattern.at - wall) % DAY_US - pattern.at
        return next_instant(partial(pattern.next_wall, origin=wall), True, zone, after)

    def __str__(self) -> str:
        if isinstance(self.pattern, Moment):
            words = [self.pattern.say(self.zone, "once, after", "once, at")]
        else:
            words = [f"{self.pattern} ({self.zone})" if self.zone else str(self.pattern)]
        if self.burst:
            words.append(f"then {self.burst[1]} more, {say_span(self.burst[0])} apart")
        if self.start:
            words.append(self.start.say(self.zone, "starting after", "starting"))
        if self.end:
            words.append(self.end.say(self.zone, "for", "until"))
        return ", ".join(words)
