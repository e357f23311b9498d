"""Durations as people write them."""

import re
from datetime import timedelta

from .durations import LONGEST_NS, MICROSECOND_NS, MILLISECOND_NS, SECOND_NS
from .errors import InvalidValue, brief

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
