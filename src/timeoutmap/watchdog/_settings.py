"""What callers say about how to watch: the watchdog's options, and a key's own settings."""

from datetime import UTC, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

from .._core.duration_text import in_words
from .._core.durations import MICROSECOND_NS, SECOND_NS, Duration, nanoseconds
from .._core.errors import InvalidType, InvalidValue, brief, one_of
from .._map.mapping import KEEP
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
    pauses: str = "forgive"  # empty in format 2, where only the store's map had it

    @property
    def shortest(self) -> int:
        return min(span for span in (self.timeout, self.late_after, self.feed_timeout) if span)


class Slots(NamedTuple):
    """The wall times at which a key should report. `zone` is for the rules that name none."""

    timetable: Timetable
    zone: tzinfo

    def awaited(self, seen: int | None, may_be_early: bool, origin: int) -> int | None:
        """Return the first slot that the heartbeat at `seen` doesn't count for.

        `origin` is when the key got this schedule. No slot before that is awaited.
        """
        slot = self.after(origin if seen is None else max(seen, origin), origin)
        if seen is None or slot is None or not may_be_early or slot - seen > _EARLY_NS:
            return slot
        # Two hosts' clocks differ a little, so a quick job may report just before its slot.
        following = self.after(slot, origin)
        return following if following is None or (slot - seen) * 10 <= following - slot else slot

    def after(self, wall: int, origin: int) -> int | None:
        slot_us = self.timetable.next_us(
            wall // MICROSECOND_NS, self.zone, origin // MICROSECOND_NS
        )
        return None if slot_us is None else slot_us * MICROSECOND_NS


class Settings(NamedTuple):
    """A key's own. Zero leaves a span to the watchdog."""

    timeout: int = 0
    late_after: int = 0
    slots: Slots | None = None
    max_duration: int = 0


USUAL = Settings()

shared_settings = lru_cache(256)(Settings)
"""Keys with equal settings share one object."""


class IfNew(NamedTuple):
    """An option that is only for a watchdog that has yet to be created. Commands need that."""

    value: Any


def check_changes(given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a caller hasn't left out, as `Options` has them."""
    changes = {n: v.value if type(v) is IfNew else v for n, v in given.items() if v is not KEEP}
    for name, value in changes.items():
        if name == "learn":
            if not isinstance(value, bool | None):
                raise InvalidType(f"learn must be True or False, not {brief(value)}")
            changes[name] = bool(value)
        elif name == "pauses":
            changes[name] = one_of(name, value, ("forgive", "count"))
        else:
            changes[name] = nanoseconds(name, value) if name == "timeout" else _span(name, value)
    return changes


def check_options(options: Options) -> Options:
    _check_order(options.late_after, options.timeout)
    return options


def as_said(value: int | str) -> str:
    """Return an option's value as a person would say it."""
    if isinstance(value, str):
        return value or "unset"
    if isinstance(value, bool) or not value:
        return "on" if value else "off"
    return in_words(value)


def say_changes(old: Options, new: Options) -> str:
    return ", ".join(
        f"{name} from {as_said(was)} to {as_said(getattr(new, name))}"
        for name, was in old._asdict().items()
        if was != getattr(new, name)
    )


def check_settings(
    timeout: Duration | None,
    late_after: Duration | None,
    schedule: Schedule | None,
    max_duration: Duration | None,
    options: Options,
    is_stored: bool,
) -> Settings:
    timeout_ns, late_ns = _span("timeout", timeout), _span("late_after", late_after)
    _check_order(late_ns, timeout_ns or options.timeout)
    slots = None if schedule is None else _slots(schedule, is_stored)
    return shared_settings(timeout_ns, late_ns, slots, _span("max_duration", max_duration))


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
