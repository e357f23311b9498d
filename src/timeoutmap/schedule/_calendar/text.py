"""Day names and times of day, as people write them."""

import re
from datetime import time

from ..._core.errors import InvalidType, InvalidValue, brief
from .walltime import SECOND_US, as_naive

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]

_GROUPS = {"weekday": "mon-fri", "weekend": "sat-sun", "day": "mon-sun"}
_TIME = re.compile(
    r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?:(?P<half>[ap])\.?m\.?)?",
    re.ASCII,
)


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
