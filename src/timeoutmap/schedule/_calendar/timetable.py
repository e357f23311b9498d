"""What a `Schedule` holds: rules, and their slots. Times and spans are microseconds."""

from collections.abc import Callable, Iterator
from datetime import UTC, tzinfo
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from ..._core.duration_text import in_words
from ..._core.durations import MICROSECOND_NS
from .crontab import Cron
from .walltime import (
    DAY_US,
    HOUR_US,
    WEEK_US,
    in_zone,
    next_instant,
    offset_at,
    say_days,
    say_time,
    zone_from_json,
    zone_to_json,
)

_FIRST_MONDAY = -719_162 * DAY_US  # 0001-01-01
_END_OF_CALENDAR = 2_932_896 * DAY_US  # 9999-12-31, so that every zone can show a slot
_SLOTS_COUNTED = 1000  # of those that have piled up, of which there may be millions

After: TypeAlias = Callable[[int], int | None]
"""Returns the first slot after a time, in microseconds."""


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


_PATTERNS: dict[str, Any] = {"every": Every, "cron": Cron, "once": Moment}


class Timetable(NamedTuple):
    """The union of some rules. `zone` is for those that name none; delays count from the origin."""

    rules: tuple[Recurrence, ...]
    limit: int | None = None  # of runs, which only a job can count

    def next_us(self, after_us: int, zone: tzinfo, origin_us: int) -> int | None:
        """Return the first slot after `after_us`."""
        if len(self.rules) == 1:  # as in nearly every schedule
            return self.rules[0].next(after_us, zone, origin_us)
        slots = (rule.next(after_us, zone, origin_us) for rule in self.rules)
        return min((slot for slot in slots if slot is not None), default=None)

    def slots_us(self, after_us: int, zone: tzinfo, origin_us: int) -> Iterator[int]:
        while (slot_us := self.next_us(after_us, zone, origin_us)) is not None:
            yield (after_us := slot_us)

    def first_us(self, zone: tzinfo, now_us: int) -> int | None:
        """Return a new job's first slot. A delay of zero counts, as does a `once` that is past."""
        slots = []
        for rule in self.rules:
            after_us = now_us - bool(rule.start)
            if isinstance(rule.pattern, Moment):
                after_us = min(now_us, rule.pattern.resolve(now_us) - 1)
            if (slot := rule.next(after_us, zone, now_us)) is not None:
                slots.append(slot)
        return min(slots, default=None)

    def shown_in(self, zone: tzinfo) -> tzinfo:
        """Return the zone in which users see the slots."""
        return self.rules[0].zone or zone

    @property
    def needs_zone(self) -> bool:
        return any(rule.needs_zone for rule in self.rules)

    @property
    def may_end(self) -> bool:
        return bool(self.limit) or any(rule.end for rule in self.rules)

    @property
    def is_once(self) -> bool:
        # Each add and each run asks this and `is_timer`, and `all` would take three times as long.
        for rule in self.rules:  # noqa: SIM110
            if not isinstance(rule.pattern, Moment):
                return False
        return True

    @property
    def is_timer(self) -> bool:
        """Whether it has only `once(delay)` rules, which each declaration arms anew."""
        for rule in self.rules:
            if not (isinstance(rule.pattern, Moment) and rule.pattern.is_delay):
                return False
        return True

    def with_each(self, **fields: Any) -> "Timetable":
        """Return a copy with some fields changed in every rule."""
        return Timetable(tuple(rule._replace(**fields) for rule in self.rules), self.limit)

    def to_json(self) -> list[Any]:
        rules = []
        for rule in self.rules:
            pattern = rule.pattern
            kind = "once" if isinstance(pattern, Moment) else type(pattern).__name__.lower()
            rules.append([kind, pattern, rule.burst, rule.start, rule.end, zone_to_json(rule.zone)])
        return [rules, self.limit]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Timetable":
        rules = []
        for kind, fields, burst, start, end, zone in data[0]:
            pattern = _PATTERNS[kind](*(tuple(f) if isinstance(f, list) else f for f in fields))
            start, end = (each and Moment(*each) for each in (start, end))
            rules.append(
                Recurrence(pattern, burst and tuple(burst), start, end, zone_from_json(zone))
            )
        return cls(tuple(rules), data[1])

    def __str__(self) -> str:
        limit = "" if not self.limit else f", {self.limit} time{'s' * (self.limit > 1)} at most"
        return "; and ".join(map(str, self.rules)) + limit


def first_slots(after: After, slot_us: int, bound_us: int) -> list[int]:
    """Return `slot_us` and the slots that follow it up to `bound_us`, but 1,000 more at most."""
    return list(islice(_walk(after, slot_us, bound_us), _SLOTS_COUNTED + 1))


def last_slot(after: After, slot_us: int, bound_us: int) -> tuple[int, int]:
    """Return the last slot up to `bound_us`, and about how many lie before it from `slot_us` on."""
    slots = first_slots(after, slot_us, bound_us)
    if len(slots) <= _SLOTS_COUNTED:
        return slots[-1], len(slots) - 1
    # Bisect. Invariant: `low` is a slot, and none lies in (high, bound_us].
    low, high = slots[-1], bound_us
    while low < high:
        found = after(middle := (low + high) // 2)
        low, high = (low, middle) if found is None or found > bound_us else (found, high)
    return low, round((low - slot_us) * _SLOTS_COUNTED / (slots[-1] - slot_us))


def _walk(after: After, slot_us: int | None, bound_us: int) -> Iterator[int]:
    while slot_us is not None and slot_us <= bound_us:
        yield slot_us
        slot_us = after(slot_us)
