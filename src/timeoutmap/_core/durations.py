"""Callers' durations and datetimes, to and from whole nanoseconds."""

import re
from datetime import UTC, datetime, timedelta
from numbers import Real
from typing import TypeAlias

from .errors import InvalidType, InvalidValue, brief

Duration: TypeAlias = float | timedelta

MICROSECOND_NS = 1_000
MILLISECOND_NS = 1_000_000
SECOND_NS = 1_000_000_000
_LONGEST_SECONDS = 36_525 * 86_400
LONGEST_NS = _LONGEST_SECONDS * SECOND_NS
NEVER = 1 << 80

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_RESOLUTION = timedelta(microseconds=1)


def nanoseconds(name: str, duration: Duration, zero: bool = False) -> int:
    """Check the duration given for the parameter `name`; `zero` allows one of no length."""
    span: float
    if type(duration) is int and 0 < duration <= _LONGEST_SECONDS:
        return duration * SECOND_NS
    if type(duration) is float and 1e-9 <= duration <= 1e6:  # exact enough to skip `round`
        return int(duration * 1e9 + 0.5)
    if type(duration) is float or type(duration) is int:
        span = duration * SECOND_NS
    elif isinstance(duration, timedelta):
        span = duration // _RESOLUTION * MICROSECOND_NS
    elif isinstance(duration, Real) and not isinstance(duration, bool):
        span = float(min(max(duration, -1), LONGEST_NS)) * SECOND_NS  # `float` has a limit
    else:
        raise InvalidType(f"{name} must be seconds or a timedelta, not {brief(duration)}")
    if 0 < span <= LONGEST_NS:
        return round(span) or 1
    if zero and span == 0:
        return 0
    least = "zero or more" if zero else "more than zero"
    raise InvalidValue(f"{name} must be {least}, and 100 years at most, not {brief(duration)}")


def timestamp(name: str, moment: datetime) -> int:
    """Check the datetime given for the parameter `name`, and count it from the Unix epoch."""
    if not isinstance(moment, datetime):
        raise InvalidType(f"{name} must be an aware datetime, not {moment!r}")
    if moment.utcoffset() is None:
        raise InvalidValue(f"{name} must have a time zone, such as tzinfo=UTC, not {moment!r}")
    return (moment - _EPOCH) // _RESOLUTION * MICROSECOND_NS


def to_datetime(stamp: int) -> datetime:
    return _EPOCH + timedelta(0, 0, stamp // MICROSECOND_NS)


_UNITS = {
    "weeks w wk wks": 7 * 86_400 * SECOND_NS,
    "days d": 86_400 * SECOND_NS,
    "hours h hr hrs": 3600 * SECOND_NS,
    "minutes m min mins": 60 * SECOND_NS,
    "seconds s sec secs": SECOND_NS,
    "milliseconds ms": MILLISECOND_NS,
    "microseconds us": MICROSECOND_NS,
}
_SPELLINGS = {
    spelling: span
    for names, span in _UNITS.items()
    for spelling in (*names.split(), names.split()[0].removesuffix("s"))
}


def parse_duration(name: str, text: str) -> timedelta:
    """Read `30`, `30s`, `300ms`, `1h30m` or `5 minutes`."""
    number = r"(\d+(?:\.\d*)?|\.\d+)"
    plain = text.strip().lower()[:100]
    plain += "s" if re.fullmatch(number, plain) else ""
    parts = re.findall(rf"{number}\s*([a-z]+)", plain)
    rest = re.sub(rf"{number}\s*[a-z]+|\s", "", plain)
    if rest or not parts or len(text) > 100 or any(unit not in _SPELLINGS for _, unit in parts):
        raise InvalidValue(f"{name} must be a duration such as 30s, 5m or 1h30m, not {brief(text)}")
    # In many programs a capital M is months. Next to hours or seconds it can only be minutes.
    units = re.findall("[A-Za-z]+", text)
    spans = [None, *(_SPELLINGS.get(unit.lower()) for unit in units), None]
    for before, unit, after in zip(spans, units, spans[2:], strict=False):
        if unit == "M" and before != _SPELLINGS["h"] and after != SECOND_NS:
            raise InvalidValue(
                f"{name} is ambiguous, since the M in {text!r} may be minutes or months; "
                "write m for minutes, and for months use days or a cron expression"
            )
    span = sum(float(count) * _SPELLINGS[unit] for count, unit in parts)
    if not MICROSECOND_NS <= span <= LONGEST_NS:
        raise InvalidValue(f"{name} must be more than zero, and 100 years at most, not {text!r}")
    return timedelta(microseconds=span / MICROSECOND_NS)


def in_words(span: int) -> str:
    """Say a duration exactly, as in "1 hour 30 minutes"."""
    words = []
    for names, unit in _UNITS.items():
        count, span = divmod(span, unit)
        if count:
            words.append(f"{count} {names.split()[0].removesuffix('s' * (count == 1))}")
    return " ".join(words) or "0 seconds"
