"""What callers say about how to watch: the watchdog's options, and a key's own settings."""

from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple

from .._core.duration_text import in_words
from .._core.durations import MICROSECOND_NS, SECOND_NS, Duration, nanoseconds
from .._core.errors import InvalidType, InvalidValue, brief
from ..schedule import Schedule
from ..schedule._calendar import timetable_of
from ..schedule._calendar.timetable import Timetable
from ..schedule._calendar.walltime import local_zone

_EARLY_NS = 60 * SECOND_NS


class Options(NamedTuple):
    """Spans are nanoseconds, and zero stands for none. The order is part of the stored format."""

    timeout: int
    late_after: int = 0
    learn: bool = False
    remind_every: int = 0
    feed_timeout: int = 0

    @property
    def shortest(self) -> int:
        return min(span for span in (self.timeout, self.late_after, self.feed_timeout) if span)


class Slots(NamedTuple):
    """The wall times at which a key should report. `zone` is for the rules that name none."""

    timetable: Timetable
    zone: tzinfo

    def awaited(self, seen: int | None, began: int) -> int | None:
        """Return the first slot that the heartbeat at `seen` doesn't count for."""
        slot = self._next(began if seen is None else seen, began)
        if seen is None or slot is None or slot - seen > _EARLY_NS:
            return slot
        # Two hosts' clocks differ a little, so a quick job may report just before its slot.
        following = self._next(slot, began)
        return following if following is None or (slot - seen) * 10 <= following - slot else slot

    def _next(self, after: int, began: int) -> int | None:
        slot_us = self.timetable.next_us(
            after // MICROSECOND_NS, self.zone, began // MICROSECOND_NS
        )
        return None if slot_us is None else slot_us * MICROSECOND_NS


class Settings(NamedTuple):
    """A key's own. Zero leaves a span to the watchdog."""

    timeout: int = 0
    late_after: int = 0
    slots: Slots | None = None


USUAL = Settings()

shared_settings = lru_cache(256)(Settings)
"""Keys with equal settings share one object."""


def check_options(
    timeout: Duration,
    late_after: Duration | None,
    learn: bool,
    remind_every: Duration | None,
    feed_timeout: Duration | None,
) -> Options:
    if not isinstance(learn, bool):
        raise InvalidType(f"learn must be True or False, not {brief(learn)}")
    options = Options(
        nanoseconds("timeout", timeout),
        _span("late_after", late_after),
        learn,
        _span("remind_every", remind_every),
        _span("feed_timeout", feed_timeout),
    )
    _check_order(options.late_after, options.timeout)
    return options


def check_settings(
    timeout: Duration | None,
    late_after: Duration | None,
    schedule: Schedule | None,
    options: Options,
    is_stored: bool,
) -> Settings:
    timeout_ns, late_ns = _span("timeout", timeout), _span("late_after", late_after)
    _check_order(late_ns, timeout_ns or options.timeout)
    slots = None if schedule is None else _slots(schedule, is_stored)
    return shared_settings(timeout_ns, late_ns, slots)


def _slots(schedule: Schedule, is_stored: bool) -> Slots:
    if not isinstance(schedule, Schedule):
        raise InvalidType(
            f"schedule must come from every, cron or once in timeoutmap.schedule, "
            f"not be {brief(schedule)}"
        )
    timetable = timetable_of(schedule)
    if timetable.limit:
        raise InvalidValue("a watchdog counts no runs, so end the schedule with until, not limit")
    if timetable.needs_zone and is_stored:
        raise InvalidValue(
            f"a stored key that reports {timetable} needs a zone, since hosts may differ: "
            "give it one with in_zone() or --tz"
        )
    return Slots(timetable, local_zone() if timetable.needs_zone else UTC)


def _span(name: str, duration: Duration | None) -> int:
    return 0 if duration is None else nanoseconds(name, duration)


def _check_order(late_ns: int, timeout_ns: int) -> None:
    if late_ns >= timeout_ns:
        raise InvalidValue(
            f"late_after must be less than the timeout of {in_words(timeout_ns)}, "
            f"not {in_words(late_ns)}"
        )
