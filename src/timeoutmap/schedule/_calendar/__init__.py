"""When jobs run: schedules, which are immutable values, and the three ways to make one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import islice, pairwise
from typing import Any

from ..._core.duration_text import parse_duration
from ..._core.durations import Duration, nanoseconds
from ..._core.errors import InvalidType, InvalidValue, whole_number
from .crontab import Cron, parse_cron, split_zone
from .timetable import Every, Moment, Recurrence, Timetable, say_span
from .walltime import (
    DAY_US,
    HOUR_US,
    SECOND_US,
    WEEK_US,
    find_zone,
    in_zone,
    instant_us,
    parse_days,
    parse_time,
    span_us,
    zone_of,
)

_UNITS = {
    "weeks": WEEK_US,
    "days": DAY_US,
    "hours": HOUR_US,
    "minutes": 60 * SECOND_US,
    "seconds": SECOND_US,
}
_SAMPLE = 500


@dataclass(frozen=True, slots=True, repr=False)
class Schedule:
    """When a job runs. Make one with `every`, `cron` or `once`, and join several with `|`.

    Each method returns a new schedule. `str()` says it in words.
    """

    _timetable: Timetable

    def at(self, time_of_day: str | time) -> "Schedule":
        """Run at this time of day, such as `"14:20"` or `"3 pm"`. The period must be whole days.

        Each call adds a time, so `every("day").at("9:30").at("17:30")` runs twice a day.
        """
        at = parse_time(time_of_day)

        def change(pattern: Every) -> Every:
            if pattern.period % DAY_US:
                raise InvalidValue(f"at({time_of_day!r}) needs a period of whole days, not {self}")
            return pattern._replace(at=at)

        added = self._with_period("at", change)
        rules = self._timetable.rules
        kept = [r for r in rules if isinstance(r.pattern, Every) and r.pattern.at is not None]
        return self._with_rules([*kept, *added])

    def plus(self, offset: Duration | None = None, /, **units: float) -> "Schedule":
        """Run this much after each slot. It takes the units of `every`."""
        span = _units_us("plus", offset, units, zero=True)
        moved = self._with_period("plus", lambda every: every._replace(plus=every.plus + span))
        return self._with_rules(moved)

    def repeating(
        self, gap: Duration | None = None, /, *, extra: int, **units: float
    ) -> "Schedule":
        """After each slot, run `extra` more times, a gap apart. It takes the units of `every`."""
        burst = _units_us("repeating", gap, units), whole_number("extra", extra)
        if burst[0] * burst[1] >= self._room_us():
            raise InvalidValue(
                f"{extra} more, {say_span(burst[0])} apart, reach the next of {self}"
            )
        return Schedule(self._timetable.with_each(burst=burst))

    def starting(self, when: Duration | datetime) -> "Schedule":
        """Begin after a delay, or at an aware datetime. A period then counts from there."""
        return Schedule(self._timetable.with_each(start=_moment("starting", when)))

    def until(self, when: Duration | datetime) -> "Schedule":
        """End at an aware datetime, or after a delay. A slot at that very moment still runs."""
        return Schedule(self._timetable.with_each(end=_moment("until", when)))

    def limit(self, runs: int) -> "Schedule":
        """End after this many runs."""
        return Schedule(self._timetable._replace(limit=whole_number("limit", runs)))

    def in_zone(self, zone: str | tzinfo) -> "Schedule":
        """Go by the clocks of this zone, such as `"Europe/Berlin"`."""
        return Schedule(self._timetable.with_each(zone=find_zone(zone)))

    def __or__(self, other: "Schedule") -> "Schedule":
        if not isinstance(other, Schedule):
            return NotImplemented
        ours, theirs = self._timetable, other._timetable
        if ours.limit or theirs.limit:
            raise InvalidValue("a limit counts the runs of the whole job: write (a | b).limit(n)")
        return self._with_rules([*ours.rules, *theirs.rules])

    def upcoming(self, after: datetime) -> Iterator[datetime]:
        """Yield the times strictly after `after`, in the schedule's zone or else in its own."""
        origin, zone = instant_us("after", after), zone_of(after)
        timetable = self._timetable
        slots = islice(timetable.slots_us(origin, zone, origin), timetable.limit)
        return (in_zone(slot, timetable.shown_in(zone)) for slot in slots)

    def __str__(self) -> str:
        return str(self._timetable)

    def __repr__(self) -> str:
        return f"<Schedule: {self}>"

    def _with_period(self, name: str, change: Callable[[Every], Every]) -> list[Recurrence]:
        rules = []
        for rule in self._timetable.rules:
            if not isinstance(rule.pattern, Every):
                raise InvalidValue(f"{name}() is for schedules made by every(), not for {rule}")
            pattern = change(rule.pattern)
            if pattern.plus >= pattern.room:
                raise InvalidValue(f"plus {say_span(pattern.plus)} reaches the next of {self}")
            rules.append(rule._replace(pattern=pattern))
        return rules

    def _with_rules(self, rules: list[Recurrence]) -> "Schedule":
        return Schedule(Timetable(tuple(dict.fromkeys(rules)), self._timetable.limit))

    def _room_us(self) -> float:
        """Return the least distance between slots. For cron and unions, a sample has to do."""
        rules = self._timetable.rules
        if len(rules) == 1 and isinstance(pattern := rules[0].pattern, Every):
            return pattern.room
        plain = Timetable(tuple(Recurrence(rule.pattern) for rule in rules))
        gaps = (b - a for a, b in pairwise(islice(plain.slots_us(0, UTC, 0), _SAMPLE)))
        return min(gaps, default=float("inf"))


def timetable_of(schedule: Schedule) -> Timetable:
    """Undo `Schedule(timetable)`. This is no method, since users would see one."""
    return schedule._timetable  # noqa: SLF001


def every(period: Duration | str | None = None, /, **units: float) -> Schedule:
    """Run each period, in step with the zone's clocks, or on days of the week.

    The period is seconds, a `timedelta`, or any of `seconds=`, `minutes=`, `hours=`, `days=` and
    `weeks=`. Days are like `"tue"`, `"mon-fri"`, `"sat,sun"` or `"weekday"`.
    """
    if isinstance(period, str) and not units:
        return _schedule_of(Every(WEEK_US, parse_days(period)))
    return _schedule_of(Every(_units_us("every", period, units)))


def cron(expression: str) -> Schedule:
    """Run as Debian's cron would. There are five fields, or six with seconds first.

    The line may name its zone, as in `"CRON_TZ=Asia/Tokyo 0 9 * * *"` or `"0 9 * * * Asia/Tokyo"`.
    """
    if not isinstance(expression, str):
        raise InvalidType(f"a cron expression must be a str, not {expression!r}")
    line, zone = split_zone(expression)
    word, _, period = line.partition(" ")
    if word.lower() == "@every":
        schedule = every(parse_duration("@every", period))
    else:
        schedule = _schedule_of(parse_cron(line))
    return schedule.in_zone(zone) if zone else schedule


def once(when: Duration | datetime) -> Schedule:
    """Run once, after a delay or at an aware datetime. If that is past, run at once."""
    return _schedule_of(_moment("once", when))


def _schedule_of(pattern: Every | Cron | Moment) -> Schedule:
    return Schedule(Timetable((Recurrence(pattern),)))


def _moment(name: str, when: Duration | datetime) -> Moment:
    if isinstance(when, datetime):
        return Moment(instant_us(name, when), False)
    if isinstance(when, str | date):
        raise InvalidType(f"{name} must be seconds, a timedelta or an aware datetime, not {when!r}")
    return Moment(span_us(name, when, zero=True), True)


def _units_us(name: str, given: Any, units: dict[str, float], zero: bool = False) -> int:
    if (given is None) == (not units) or not units.keys() <= _UNITS.keys():
        passed = list(units) if given is None else [repr(given), *units]
        raise InvalidType(
            f"{name}() takes one duration, or any of {', '.join(_UNITS)}; "
            f"not {', '.join(passed) or 'nothing'}"
        )
    if units:
        given = 0
        for unit, count in units.items():
            if isinstance(count, timedelta):
                raise InvalidType(f"{unit} must be a number, not {count!r}")
            nanoseconds(unit, count, zero or len(units) > 1)  # only to refuse a bad count
            given += count * (_UNITS[unit] // SECOND_US)
    return span_us(name, given, zero)
