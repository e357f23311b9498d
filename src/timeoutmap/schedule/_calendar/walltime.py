"""Wall times: how people write them, and the one place where they become instants.

An instant is microseconds since the Unix epoch, and a wall time those since 1970-01-01 00:00 on
the zone's clocks. The rule at a change of offset is that of Debian's cron.
"""

import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from functools import cache
from io import BytesIO
from zoneinfo import ZoneInfo, available_timezones

import tzlocal

from ..._core.durations import MICROSECOND_NS, Duration, nanoseconds, timestamp
from ..._core.errors import InvalidType, InvalidValue, brief

SECOND_US = 1_000_000
HOUR_US = 3600 * SECOND_US
DAY_US = 24 * HOUR_US
WEEK_US = 7 * DAY_US

_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_TICK = timedelta(microseconds=1)
_STANDARD = ZoneInfo, timezone  # the zones that we can trust to follow PEP 495
_UTC_NAMES = ("UTC", "Etc/UTC")

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]

_GROUPS = {"weekday": "mon-fri", "weekend": "sat-sun", "day": "mon-sun"}
_TIME = re.compile(
    r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?:(?P<half>[ap])\.?m\.?)?",
    re.ASCII,
)


def span_us(name: str, duration: Duration, zero: bool = False) -> int:
    return -(-nanoseconds(name, duration, zero) // MICROSECOND_NS)


def instant_us(name: str, moment: datetime) -> int:
    return timestamp(name, moment) // MICROSECOND_NS


def in_zone(instant: int, zone: tzinfo) -> datetime:
    utc = _UTC_EPOCH + timedelta(0, 0, instant)
    local = utc.astimezone(zone)
    if isinstance(zone, _STANDARD) or local - utc == timedelta(0):
        return local
    # A zone that ignores `fold` can show only one pass of a repeated hour, and this is the other.
    return utc.astimezone(timezone(local.replace(tzinfo=UTC) - utc))


def as_naive(wall: int) -> datetime:
    return _EPOCH + timedelta(0, 0, wall)


def offset_at(instant: int, zone: tzinfo) -> int:
    return _microseconds(in_zone(instant, zone).utcoffset())


def next_instant(
    next_wall: Callable[[int], int | None], fixed: bool, zone: tzinfo, after: int
) -> int | None:
    """Return the first instant after `after` at which one of a pattern's wall times comes.

    A `fixed` pattern runs at the end of a gap, and in the first pass of a repeated hour. Any other
    follows the clock: nothing in the gap, and both passes.
    """
    if type(zone) is timezone:
        offset = _microseconds(zone.utcoffset(None))
        return None if (wall := next_wall(after + offset)) is None else wall - offset
    offset = offset_at(after, zone)
    wall = next_wall(after + offset)
    early, late = _offsets(after + offset, zone)
    if early > late:  # `after` lies in a repeated hour
        change = _change_between(after + offset - early, after + offset - late, zone)
        if fixed and offset == late:
            # This is the second pass, whose times have all been run. Go on from its end.
            wall = next_wall(change + early - 1)
        elif not fixed and offset == early and (wall is None or wall - early >= change):
            # The first pass has no time left, so go on from the start of the second.
            wall = next_wall(change + late - 1)
            after = change - 1
    while wall is not None:
        early, late = _offsets(wall, zone)
        if early >= late:  # the wall time comes once or twice, so take the first that is ahead
            return wall - early if wall - early > after else wall - late
        # The clocks skip this wall time.
        change = _change_between(wall - late, wall - early, zone)
        if fixed:
            return change
        wall = next_wall(change + late - 1)
    return None


def _offsets(wall: int, zone: tzinfo) -> tuple[int, int]:
    """Return the offsets before and after the change that `wall` lies in; else the same twice."""
    if not isinstance(zone, _STANDARD):
        return _offsets_by_instants(wall, zone)
    naive = as_naive(wall)
    early, late = zone.utcoffset(naive), zone.utcoffset(naive.replace(fold=1))
    return (offset := _microseconds(early)), offset if late == early else _microseconds(late)


def _offsets_by_instants(wall: int, zone: tzinfo) -> tuple[int, int]:
    # Other libraries disagree on the offset of a wall time that is skipped or repeated, so ask
    # only about instants. No offset reaches a day, so these two lie on either side of `wall`.
    early, late = offset_at(wall - DAY_US, zone), offset_at(wall + DAY_US, zone)
    if early != late:
        change = _change_between(wall - DAY_US, wall + DAY_US, zone)
        if wall < change + min(early, late):
            return early, early
        if wall >= change + max(early, late):
            return late, late
    return early, late


def _change_between(low: int, high: int, zone: tzinfo) -> int:
    """Return the first instant after `low` that has another offset. Changes fall on seconds."""
    before, low, high = offset_at(low, zone), low // SECOND_US, high // SECOND_US + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (
            (middle, high) if offset_at(middle * SECOND_US, zone) == before else (low, middle)
        )
    return high * SECOND_US


def _microseconds(offset: timedelta | None) -> int:
    return (offset.days * 86_400 + offset.seconds) * SECOND_US if offset else 0


def find_zone(zone: str | tzinfo) -> tzinfo:
    """Return a zone, from its name or from an object, just as it would come back from a store.

    Zones take part in comparing schedules. If one came back as an unequal object, the same
    declaration would pass for a new schedule, and the job would start again.
    """
    if isinstance(zone, timezone):
        return timezone(zone.utcoffset(None))  # its name isn't stored
    if isinstance(zone, ZoneInfo) and zone.key:
        key: str | None = zone.key
        name: object = key
    else:
        name = getattr(zone, "zone", zone)  # pytz
        if not isinstance(name, str):
            raise InvalidType(f"a zone must be a name or a ZoneInfo, not {zone!r}")
        key = _zone_names().get(name.strip().replace(" ", "_").lower())
    if key:
        with suppress(LookupError, ValueError):  # a zone that was read from a file has any key
            return UTC if key in _UTC_NAMES else ZoneInfo(key)
    raise InvalidValue(f"unknown time zone {brief(name)}; use a name such as 'Europe/Berlin'")


def is_zone_name(name: str) -> bool:
    return name.lower() in _zone_names()


def zone_of(moment: datetime) -> tzinfo:
    """Return the zone in which to go on from an aware datetime."""
    zone = moment.tzinfo
    assert zone
    if hasattr(zone, "localize") and getattr(zone, "zone", None):
        return find_zone(zone)  # pytz, whose datetimes each hold one offset of their zone
    try:
        moment.astimezone(UTC).astimezone(zone)
    except (ValueError, NotImplementedError) as error:
        raise InvalidValue(f"the zone {zone!r} can't convert from UTC; use a ZoneInfo") from error
    except OverflowError:  # the end of the calendar, which is no fault of the zone
        pass
    return zone


def local_zone() -> tzinfo:
    try:
        return tzlocal.get_localzone()
    except (LookupError, ValueError, OSError) as error:
        setting = os.environ.get("TZ")
        with suppress(ValueError):
            return _posix_zone((setting or "").removeprefix(":"))
        raise InvalidValue(
            f"the local time zone is unknown (TZ is {setting!r}); name a zone"
        ) from error


@cache
def _posix_zone(rule: str) -> tzinfo:
    """Read a zone that is spelt out, such as `UTC0` or `CET-1CEST,M3.5.0,M10.5.0/3`."""
    if not re.fullmatch(r"([A-Za-z]{3,}|<[\w+-]+>)[+-]?\d[!-~]*", rule):
        raise ValueError(rule)
    # `ZoneInfo` reads such a rule only at the end of a zone file (RFC 8536), so make the smallest
    # one: two equal blocks, each with no transitions, one type of time, and an empty name.
    block = struct.pack(">5s15x6l7x", b"TZif2", 0, 0, 0, 0, 1, 1)
    zone = ZoneInfo.from_file(BytesIO(block * 2 + f"\n{rule}\n".encode()))
    offset = zone.utcoffset(None)
    return zone if offset is None else timezone(offset)


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def zone_to_json(zone: tzinfo | None) -> str | int | None:
    if zone is None:
        return None
    if isinstance(zone, ZoneInfo) and zone.key in (None, "local", *_UTC_NAMES):
        return 0  # Only a job that needs no zone is stored with one that tzlocal couldn't name.
    return zone.key if isinstance(zone, ZoneInfo) else _microseconds(zone.utcoffset(None))


def zone_from_json(data: str | int | None) -> tzinfo | None:
    if data is None:
        return None
    return ZoneInfo(data) if isinstance(data, str) else timezone(data * _TICK)


def parse_days(text: str) -> tuple[int, ...]:
    """Return the days that `text` names. Monday is 0."""
    days: set[int] = set()
    for part in text.lower().split(","):
        part = _GROUPS.get(part.strip().removesuffix("s"), part)
        ends = [_find_day(name.strip(), text) for name in re.split("[-\u2013]", part, maxsplit=1)]
        days |= {(ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1)}
    return tuple(sorted(days))


def _find_day(name: str, text: str) -> int:
    for number, day in enumerate(DAYS):
        if len(name) >= 3 and f"{day.lower()}s".startswith(name):
            return number
    raise InvalidValue(
        f"days must be like 'tue', 'mon-fri' or 'sat,sun', not {brief(text)}; "
        "write a period as every(minutes=5), and a month as cron('@monthly')"
    )


def parse_time(given: str | time) -> int:
    """Return the microseconds since midnight."""
    if isinstance(given, time):
        if given.tzinfo:
            raise InvalidValue(
                f"the time of day {brief(given)} must be naive; use in_zone for the zone"
            )
        seconds = (given.hour * 60 + given.minute) * 60 + given.second
        return seconds * SECOND_US + given.microsecond
    if not isinstance(given, str):
        raise InvalidType(f"a time of day must be a str or a datetime.time, not {brief(given)}")
    text = " ".join(given.lower().split())
    found = _TIME.fullmatch({"noon": "12:00", "midnight": "0:00"}.get(text, text))
    # A bare "3" could be either half of the day, so it needs minutes, or else am or pm.
    if found and (found["minute"] or found["half"]):
        hour, minute, second = (int(part or 0) for part in found.group("hour", "minute", "second"))
        half = found["half"]
        if (1 <= hour <= 12 if half else hour < 24) and minute < 60 and second < 60:
            hour = hour % 12 + 12 * (half == "p") if half else hour
            return parse_time(time(hour, minute, second))
    raise InvalidValue(
        f"a time of day must be like '15:00', '15:00:30' or '3 pm', not {brief(given)}"
    )


def say_time(since_midnight: int) -> str:
    return as_naive(since_midnight).time().isoformat().removesuffix(":00")


def say_days(days: tuple[int, ...]) -> str:
    if known := {(0, 1, 2, 3, 4): "weekday", tuple(range(7)): "day"}.get(days):
        return known
    *first, last = (DAYS[day] for day in days)
    return f"{', '.join(first)} and {last}" if first else last
