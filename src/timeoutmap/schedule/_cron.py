"""Cron expressions. cronsim parses and walks them; this adds the spellings that it lacks."""

import re
from copy import copy
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from .._core.errors import InvalidValue
from ._text import DAYS
from ._walltime import as_naive, from_naive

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
_LONGEST = 1000
_LONG_AGO = datetime(2000, 1, 1)  # noqa: DTZ001


class Cron(NamedTuple):
    text: str
    """Five or six fields, as cronsim reads them."""

    @property
    def fixed(self) -> bool:
        minute, hour = self.text.split()[-5:-3]
        return not minute.startswith("*") and not hour.startswith("*")

    @property
    def needs_zone(self) -> bool:
        return self.text.split()[-4:] != ["*"] * 4

    def next_wall(self, after: int) -> int | None:
        # cronsim gets naive times only: its own handling of zones goes back in a repeated hour.
        walk = copy(_parsed(self.text))
        walk.dt = as_naive(after).replace(microsecond=0)
        found = next(walk, None)
        return None if found is None else from_naive(found)

    def __str__(self) -> str:
        words = _parsed(self.text).explain()
        # cronsim writes "31th".
        for wrong, right in ("1th", "1st"), ("2th", "2nd"), ("3th", "3rd"):
            words = re.sub(f"(?<=[2-5]){wrong}", right, words)
        return words[0].lower() + words[1:]


@lru_cache(maxsize=4096)
def _parsed(text: str) -> CronSim:
    return CronSim(text, _LONG_AGO)


def parse_cron(given: str) -> Cron:
    if len(given) > _LONGEST:
        raise InvalidValue(f"a cron expression is limited to {_LONGEST:,} characters")
    text = re.sub(r" ?([,-]) ?", r"\1", " ".join(given.upper().split()))
    fields = _SHORTHANDS.get(text, text).split()
    if len(fields) not in (5, 6):
        raise InvalidValue(
            f"a cron expression has five fields, or six with seconds first, or is one of "
            f"{', '.join(_SHORTHANDS).lower()} and '@every 5m'; not {given!r}"
        )
    named = dict(zip(list(_FIELDS)[-len(fields) :], fields, strict=True))
    if len(fields) == 6 and "?" in text and re.search(r"(?<![#/\d])\d", fields[-1]):
        raise InvalidValue(
            f"the day-of-week {fields[-1]!r} in {given!r} is ambiguous, since Quartz counts from "
            "Sunday = 1 and cron from Sunday = 0; use a name such as MON"
        )
    cron = Cron(" ".join(_translate(name, field) for name, field in named.items()))
    try:
        matches = cron.next_wall(from_naive(_LONG_AGO)) is not None
    except CronSimError as error:
        name = str(error).removeprefix("Bad ")
        raise InvalidValue(f"bad or impossible {name} {named[name]!r} in {given!r}") from None
    if not matches:
        raise InvalidValue(f"no date ever matches {given!r}")
    return cron


def _translate(name: str, field: str) -> str:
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
