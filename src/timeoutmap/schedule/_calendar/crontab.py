"""Cron expressions.

cronsim parses the fields, tests a date against them, and says them in words. This module adds the
spellings that it lacks, and finds the next time, since cronsim steps there minute by minute.
"""

import re
from bisect import bisect_left
from datetime import date, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from ..._core.errors import InvalidValue
from .walltime import DAY_US, DAYS, SECOND_US, find_zone, is_zone_name

_SHORTHANDS = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_FIELDS = {  # with cronsim's names for them
    "second": range(60),
    "minute": range(60),
    "hour": range(24),
    "day-of-month": range(1, 32),
    "month": range(1, 13),
    "day-of-week": range(7),
}
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_NAMES = {
    "month": dict(enumerate(_MONTHS.split(), 1)),
    "day-of-week": {(number + 1) % 7: day.upper() for number, day in enumerate(DAYS)},
}
_NEVER = {"NEVER", "@NEVER", "-"}  # how other schedulers turn a job off
_ZONE_SETTING = re.compile(r"""(?:^| )(?:CRON_)?TZ ?= ?(["']?)([^ "']*)\1(?= |$)""", re.IGNORECASE)
_LONGEST = 1000
_EPOCH = date(1970, 1, 1)
_DAY = timedelta(days=1)
_YEARS_SEARCHED = 50  # 29 February can take 40 years to fall on a given weekday again


class Cron(NamedTuple):
    text: str
    """Five or six fields, as cronsim reads them."""

    @property
    def fixed(self) -> bool:
        return _parsed(self.text).fixed

    @property
    def needs_zone(self) -> bool:
        return not _parsed(self.text).is_hourly or self.text.split()[-3:] != ["*"] * 3

    def next_wall(self, after: int) -> int | None:
        fields = _parsed(self.text)
        days, second = divmod(after // SECOND_US + 1, 86_400)
        today = _EPOCH + timedelta(days)
        day = fields.first_day_from(today)
        time = fields.first_time_from(second if day == today else 0)
        if time is None:  # today's last time is over
            day, time = fields.first_day_from(today + _DAY), fields.first_time
        return None if day is None else (day - _EPOCH).days * DAY_US + time * SECOND_US

    def __str__(self) -> str:
        words = _parsed(self.text).cronsim.explain()
        # cronsim writes "31th".
        for wrong, right in ("1th", "1st"), ("2th", "2nd"), ("3th", "3rd"):
            words = re.sub(f"(?<=[2-5]){wrong}", right, words)
        return words[0].lower() + words[1:]


class _Fields:
    """The values that an expression allows. Times of day are seconds since midnight."""

    def __init__(self, text: str) -> None:
        self.cronsim = parsed = CronSim(text, datetime.min)  # noqa: DTZ901
        self._hours, self._minutes = sorted(parsed.hours), sorted(parsed.minutes)
        self._seconds = sorted(parsed.seconds)
        self.first_time = self._hours[0] * 3600 + self._minutes[0] * 60 + self._seconds[0]
        self.is_hourly = len(self._hours) == 24
        # Debian looks only for the star. But `0/1` and `0-23` mean every hour too, and as fixed
        # times they would leave a gap of two hours when the clocks go back.
        minute, hour = text.split()[-5:-3]
        self.fixed = not (self.is_hourly or minute.startswith("*") or hour.startswith("*"))

    def first_day_from(self, day: date) -> date | None:
        months, matches = self.cronsim.months, self.cronsim.match_day
        last_year = day.year + _YEARS_SEARCHED
        while day.year <= last_year:
            if day.month not in months:
                day = (day.replace(day=28) + 4 * _DAY).replace(day=1)
            elif matches(day):
                return day
            else:
                day += _DAY
        return None

    def first_time_from(self, time: int) -> int | None:
        hours, minutes, seconds = self._hours, self._minutes, self._seconds
        hour, minute, second = time // 3600, time // 60 % 60, time % 60
        # Try the rest of this minute, then the rest of this hour, and then the later hours.
        if hour in self.cronsim.hours:
            if minute in self.cronsim.minutes and second <= seconds[-1]:
                return time - second + seconds[bisect_left(seconds, second)]
            if minute < minutes[-1]:
                return hour * 3600 + minutes[bisect_left(minutes, minute + 1)] * 60 + seconds[0]
        if hour < hours[-1]:
            return hours[bisect_left(hours, hour + 1)] * 3600 + minutes[0] * 60 + seconds[0]
        return None


_parsed = lru_cache(maxsize=4096)(_Fields)


def split_zone(given: str) -> tuple[str, tzinfo | None]:
    """Return a cron line without its zone, and the zone: `CRON_TZ=`, `TZ=` or a last word."""
    if len(given) > _LONGEST:
        raise InvalidValue(f"a cron expression is limited to {_LONGEST:,} characters")
    line = " ".join(given.split())
    names = [name for _, name in _ZONE_SETTING.findall(line)]
    line = _ZONE_SETTING.sub("", line).strip()
    rest, _, last = line.rpartition(" ")
    # Most lines end in a weekday, and needn't wait for the list of zones to be read from disk.
    may_be_zone = rest and last[0].isalpha() and not any(last[:3].title() == d[:3] for d in DAYS)
    if may_be_zone and (re.search("/[A-Za-z]", last) or is_zone_name(last)):
        line, names = rest, [*names, last]
    zones = set(map(find_zone, names))
    if len(zones) > 1:
        raise InvalidValue(f"{given!r} names more than one zone; keep one")
    return line, next(iter(zones), None)


def parse_cron(given: str) -> Cron:
    """Parse a line as `split_zone` returns it, with no zone and with single spaces."""
    text = re.sub(r" ?([,-]) ?", r"\1", given.upper())
    if text in _NEVER:
        raise _never(f"{given!r} names no time")
    fields = _SHORTHANDS.get(text, text).split()
    is_quartz = len(fields) == 7 or (len(fields) == 6 and "?" in text)
    fields = _without_year(fields, given)
    if len(fields) not in (5, 6):
        raise InvalidValue(
            f"a cron expression has five fields, or six with seconds first, or is one of "
            f"{', '.join(_SHORTHANDS).lower()} and '@every 5m'; not {given!r}"
        )
    named = dict(zip(list(_FIELDS)[-len(fields) :], fields, strict=True))
    if is_quartz and re.search(r"(?<![#/\d])\d", fields[-1]):
        raise InvalidValue(
            f"the day-of-week {fields[-1]!r} in {given!r} is ambiguous, since Quartz counts from "
            "Sunday = 1 and cron from Sunday = 0; use a name such as MON"
        )
    cron = Cron(" ".join(_translate(name, field) for name, field in named.items()))
    try:
        matches = cron.next_wall(0) is not None
    except CronSimError as error:
        raise _bad_field(str(error).removeprefix("Bad "), named, given) from None
    if not matches:
        raise _never(f"no date ever matches {given!r}")
    return cron


def _without_year(fields: list[str], given: str) -> list[str]:
    """Take off Quartz's seventh field, which may only allow every year."""
    # Amazon's form has six fields too, but they run from the minute to the year.
    if len(fields) == 6 and ("?" in (fields[2], fields[4]) or re.match(r"\d{4}", fields[5])):
        raise InvalidValue(
            f"{given!r} seems to end in a year, but six fields begin with the second and end with "
            "the day-of-week; leave the year out"
        )
    if len(fields) != 7:
        return fields
    if fields[6] in ("*", "?", "*/1"):
        return fields[:6]
    if re.fullmatch(r"[\d*/,-]+", fields[6]):
        raise InvalidValue(
            f"the year {fields[6]!r} in {given!r} is not supported; write * there, and use "
            "starting() and until() for certain years, or pause a job that should never run"
        )
    raise InvalidValue(
        f"{given!r} must end in * for the year, or in a zone such as Europe/Berlin, "
        f"not {fields[6]!r}"
    )


def _bad_field(name: str, named: dict[str, str], given: str) -> InvalidValue:
    field = named[name]
    if name == "day-of-month" and re.fullmatch(r"3[01]([,-]3[01])?", field):
        return _never(f"the day-of-month {field!r} is in none of the months of {given!r}")
    if name == "day-of-week" and len(named) == 6 and not field[0].isdigit():
        return InvalidValue(
            f"{field!r} in {given!r} is neither a day-of-week nor a zone such as Europe/Berlin"
        )
    return InvalidValue(f"bad or impossible {name} {field!r} in {given!r}")


def _never(cause: str) -> InvalidValue:
    return InvalidValue(f"{cause}, so it would never run; to turn a job off, pause or remove it")


def _translate(name: str, field: str) -> str:
    """Respell a field for cronsim: without `?`, names of months or days, or ranges that wrap."""
    if field == "?" and name.startswith("day"):
        return "*"
    for number, word in _NAMES.get(name, {}).items():
        spellings = "|".join(word[:length] for length in range(len(word), 2, -1))
        field = re.sub(rf"\b({spellings})(?=L?\b)", str(number), field)
    return ",".join(_unwrap(term, _FIELDS[name]) for term in field.split(","))


def _unwrap(term: str, values: range) -> str:
    """Spell out a range that wraps around, such as 22-2."""
    found = re.fullmatch(r"(\d\d?)-(\d\d?)(?:/(\d\d?))?", term, re.ASCII)
    if not found:
        return term
    first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
    if first <= last or step == 0 or last not in values:
        return term
    if first not in values and (first, len(values)) != (7, 7):  # Sunday is 7 as well as 0
        return term
    return ",".join(map(str, [*range(first, values.stop), *range(values.start, last + 1)][::step]))
