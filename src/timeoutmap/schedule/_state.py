"""A job's state, and the rules that change it: the same in memory and in a store.

Each rule is given the time, and none reads a clock. The fields are stored by their position.
"""

from dataclasses import dataclass, fields
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from .._core.errors import InvalidValue
from .._core.retry import wait_us
from ._spec import Spec
from ._walltime import HOUR_US, zone_to_json

STEP_BACK_US = 3 * HOUR_US
"""A clock that goes back further than this was wrong before, and so were our plans."""

_RERUNS = 3
_OVERLAPS = 1000
_COUNTED = 1000


class Attempt(NamedTuple):
    """A slot that has been begun and isn't done."""

    slot_us: int
    number: int = 0
    failures: int = 0
    deaths: int = 0
    token: str = ""  # of the run that is under way, if one is
    until_us: int | None = None  # when its lease ends, or else when to try again


@dataclass(slots=True)
class State:
    spec: Spec
    declared: object  # stands for the last declaration; `spec` may have been edited since
    origin_us: int = 0  # what the schedule's delays count from
    planned_us: int = 0  # when `next_us` was worked out
    next_us: int | None = None
    paused: bool = False
    runs: int = 0
    missed: int = 0
    last_run_us: int | None = None
    last_error: str | None = None
    attempts: tuple[Attempt, ...] = ()

    @property
    def wake_us(self) -> int | None:
        """When `claim` next has something to do."""
        if not self.attempts:
            return None if self.paused else self.next_us
        times = [each.until_us for each in self.attempts if each.token or not self.paused]
        times.append(self.next_us if self._may_begin() else None)
        return min((time for time in times if time is not None), default=None)

    @property
    def is_spent(self) -> bool:
        """Whether the job has finished well, and is of the kind that then goes."""
        ended = self.next_us is None and not self.attempts and self.runs > 0
        return ended and self.last_error is None and not self.spec.is_function

    def copy(self) -> "State":
        return State(*fields_of(self))

    # Editing.

    def redeclare(self, spec: Spec, declared: object, now_us: int) -> None:
        if spec.timetable.is_timer or declared != self.declared:
            self.edit(spec, now_us, anew=spec.timetable.is_timer)
            self.declared = declared
        self.check_clock(now_us)

    def edit(self, spec: Spec, now_us: int, anew: bool = False) -> None:
        if anew or spec.timetable != self.spec.timetable or self._moves_zone(spec):
            first = spec.timetable.first_us(spec.zone, now_us)
            if first is None:
                raise InvalidValue(f"the schedule has no time left: {spec.timetable}")
            self.origin_us, self.planned_us, self.next_us, self.runs = now_us, now_us, first, 0
        self.spec = spec

    def _moves_zone(self, spec: Spec) -> bool:
        same = zone_to_json(spec.zone) == zone_to_json(self.spec.zone)
        return not same and spec.timetable.needs_zone

    def resume(self, now_us: int) -> None:
        # A `once` has no later slot to skip to, and would be lost.
        overdue = (
            self.next_us is not None and self.next_us < now_us and not self.spec.timetable.is_once
        )
        if self.paused and overdue:
            self._plan(now_us - 1, now_us)
        self.paused = False

    def check_clock(self, now_us: int) -> None:
        if (back := self.planned_us - now_us) > STEP_BACK_US:
            self.origin_us, self.planned_us = self.origin_us - back, now_us
            self.attempts = tuple(
                a._replace(until_us=a.until_us and a.until_us - back) for a in self.attempts
            )
            if self.next_us is not None:
                self._plan(now_us, now_us)

    # Running.

    def claim(self, now_us: int, token: str, until_us: int | None) -> Attempt | None:
        """Begin what is due, if anything is: a retry, a dead holder's slot, or a new slot."""
        for old in self.attempts:
            if (
                old.until_us is not None
                and old.until_us <= now_us
                and (old.token or not self.paused)
            ):
                deaths = old.deaths + bool(old.token)
                if deaths > _RERUNS:
                    self.last_error = f"its process died or froze in {deaths} attempts at one slot"
                    self._swap(old, None)
                elif self.paused:
                    self._swap(old, old._replace(deaths=deaths, token=""))
                else:
                    new = Attempt(
                        old.slot_us, old.number + 1, old.failures, deaths, token, until_us
                    )
                    return self._swap(old, new)
        if self.next_us is None or self.next_us > now_us or not self._may_begin():
            return None
        slot_us = self._choose_slot(self.next_us, now_us)
        return (
            None
            if slot_us is None
            else self._swap(None, Attempt(slot_us, 1, 0, 0, token, until_us))
        )

    def renew(self, token: str, until_us: int) -> bool:
        """Move the end of a lease. Return whether `token` still held it."""
        if old := self.held_by(token):
            self._swap(old, old._replace(until_us=until_us))
        return bool(old)

    def finish(self, token: str, error: str | None, now_us: int) -> bool:
        """Note the end of a run. Return whether `token` still held its slot."""
        if old := self.held_by(token):
            self.last_error, retry, failures = error, self.spec.retry, old.failures + 1
            again = None
            if error and retry and failures < retry.attempts:
                until_us = now_us + wait_us(retry, failures)
                again = old._replace(failures=failures, token="", until_us=until_us)
            self._swap(old, again)
        return bool(old)

    def held_by(self, token: str) -> Attempt | None:
        for attempt in self.attempts:
            if attempt.token == token:
                return attempt
        return None

    def _swap(self, old: Attempt | None, new: Attempt | None) -> Attempt | None:
        others = [each for each in self.attempts if each is not old]
        self.attempts = (*others, new) if new else tuple(others)
        return new

    def _may_begin(self) -> bool:
        return not self.paused and len(self.attempts) < (_OVERLAPS if self.spec.overlap else 1)

    def _choose_slot(self, slot_us: int, now_us: int) -> int | None:
        """Move `next_us` past the slot that should run now, if any should, and return that."""
        spec = self.spec
        if spec.grace_us is not None and slot_us < now_us - spec.grace_us:
            self._plan(self._skip(slot_us, now_us - spec.grace_us - 1), now_us)
            self.missed += 1
            if self.next_us is None or self.next_us > now_us:
                return None
            slot_us = self.next_us
        self.runs += 1
        following = self._after(slot_us)
        if spec.catch_up == "latest" and following is not None and following <= now_us:
            following = self._after(slot_us := self._skip(slot_us, now_us))
        self.planned_us, self.last_run_us = now_us, slot_us
        self.next_us = None if self.runs == spec.timetable.limit else following
        return slot_us

    def _skip(self, slot_us: int, bound_us: int) -> int:
        """Return the last slot up to `bound_us`. The others from `slot_us` on count as missed."""
        spec, first = self.spec, slot_us
        for later in islice(spec.timetable.slots_us(slot_us, spec.zone, self.origin_us), _COUNTED):
            if later > bound_us:
                return slot_us
            slot_us, self.missed = later, self.missed + 1
        # Bisect. Invariant: `slot_us` is a slot, and none lies in (high, bound_us].
        counted, high = slot_us, bound_us
        while slot_us < high:
            middle = (slot_us + high) // 2
            found = self._after(middle)
            slot_us, high = (
                (slot_us, middle) if found is None or found > bound_us else (found, high)
            )
        self.missed += round((slot_us - counted) * _COUNTED / max(counted - first, 1))
        return slot_us

    def _after(self, moment_us: int) -> int | None:
        return self.spec.timetable.next_us(moment_us, self.spec.zone, self.origin_us)

    def _plan(self, after_us: int, now_us: int) -> None:
        self.planned_us, self.next_us = now_us, self._after(after_us)


fields_of = attrgetter(*[field.name for field in fields(State)])


def declare(old: State | None, spec: Spec, declared: object, now_us: int) -> State:
    """Return a job's state after `add`."""
    if old is None:
        old = State(spec, declared)
        old.edit(spec, now_us, anew=True)
    else:
        old.redeclare(spec, declared, now_us)
    return old
