"""What a `Schedule` holds, and what the scheduler works with: rules, and the slots they give."""

from collections.abc import Iterator
from datetime import tzinfo
from typing import Any, NamedTuple

from .cron import Cron
from .rule import Every, Moment, Recurrence
from .walltime import zone_from_json, zone_to_json

_PATTERNS: dict[str, Any] = {"every": Every, "cron": Cron, "once": Moment}


class Timetable(NamedTuple):
    """The union of some rules. `zone` is for those that name none; delays count from the origin."""

    rules: tuple[Recurrence, ...]
    limit: int | None = None  # of runs, which only a job can count

    def next_us(self, after_us: int, zone: tzinfo, origin_us: int) -> int | None:
        """Return the first slot after `after_us`."""
        slots = (rule.next(after_us, zone, origin_us) for rule in self.rules)
        return min((slot for slot in slots if slot is not None), default=None)

    def slots_us(self, after_us: int, zone: tzinfo, origin_us: int) -> Iterator[int]:
        while (slot_us := self.next_us(after_us, zone, origin_us)) is not None:
            yield (after_us := slot_us)

    def first_us(self, zone: tzinfo, now_us: int) -> int | None:
        """Return a new job's first slot. A delay of zero counts, as does a `once` that is past."""
        slots = []
        for rule in self.rules:
            after_us = now_us - bool(rule.start)
            if isinstance(rule.pattern, Moment):
                after_us = min(now_us, rule.pattern.resolve(now_us) - 1)
            if (slot := rule.next(after_us, zone, now_us)) is not None:
                slots.append(slot)
        return min(slots, default=None)

    def shown_in(self, zone: tzinfo) -> tzinfo:
        """Return the zone in which users see the slots."""
        return self.rules[0].zone or zone

    @property
    def needs_zone(self) -> bool:
        return any(rule.needs_zone for rule in self.rules)

    @property
    def may_end(self) -> bool:
        return bool(self.limit) or any(rule.end for rule in self.rules)

    @property
    def is_once(self) -> bool:
        return all(isinstance(rule.pattern, Moment) for rule in self.rules)

    @property
    def is_timer(self) -> bool:
        """Whether it has only `once(delay)` rules, which each declaration arms anew."""
        return self.is_once and all(getattr(r.pattern, "is_delay", False) for r in self.rules)

    def with_each(self, **fields: Any) -> "Timetable":
        """Return a copy with some fields changed in every rule."""
        return Timetable(tuple(rule._replace(**fields) for rule in self.rules), self.limit)

    def to_json(self) -> list[Any]:
        rules = []
        for rule in self.rules:
            pattern = rule.pattern
            kind = "once" if isinstance(pattern, Moment) else type(pattern).__name__.lower()
            rules.append([kind, pattern, rule.burst, rule.start, rule.end, zone_to_json(rule.zone)])
        return [rules, self.limit]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Timetable":
        rules = []
        for kind, fields, burst, start, end, zone in data[0]:
            pattern = _PATTERNS[kind](*(tuple(f) if isinstance(f, list) else f for f in fields))
            start, end = (each and Moment(*each) for each in (start, end))
            rules.append(
                Recurrence(pattern, burst and tuple(burst), start, end, zone_from_json(zone))
            )
        return cls(tuple(rules), data[1])

    def __str__(self) -> str:
        limit = "" if not self.limit else f", {self.limit} time{'s' * (self.limit > 1)} at most"
        return "; and ".join(map(str, self.rules)) + limit
