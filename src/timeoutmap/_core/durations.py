"""Callers' durations and datetimes, to and from whole nanoseconds."""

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
    try:
        since = moment - _EPOCH
    except TypeError:
        raise InvalidValue(
            f"{name} must have a time zone, such as tzinfo=UTC, not {moment!r}"
        ) from None
    return (since.days * 86_400 + since.seconds) * SECOND_NS + since.microseconds * MICROSECOND_NS


def to_datetime(stamp: int) -> datetime:
    return _EPOCH + timedelta(0, 0, stamp // MICROSECOND_NS)
