"""A job's state, and the rules that change it: the same in memory and in a store.

Each rule takes `now`, in microseconds. None reads a clock.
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

    slot: int
    number: int = 0
    failures: int = 0
    deaths: int = 0
    token: str = ""  # of the run that is under way, if one is
    until: int | None = None  # when its lease ends, or else when to try again


@dataclass(slots=True)
class State:
    spec: Spec
    declared: object  # stands for the last declaration; `spec` may have been edited since
    origin: int = 0  # what the schedule's delays count from
    planned: int = 0  # when `next` was worked out
    next: int | None = None
    paused: bool = False
    runs: int = 0
    missed: int = 0
    last_run: int | None = None
    last_error: str | None = None
    attempts: tuple[Attempt, ...] = ()

    @property
    def wake(self) -> int | None:
        """When `claim` next has something to do."""
        if not self.attempts:
            return None if self.paused else self.next
        times = [each.until for each in self.attempts if each.token or not self.paused]
        times.append(self.next if self._may_begin() else None)
        return min((time for time in times if time is not None), default=None)

    @property
    def is_spent(self) -> bool:
        """Whether the job has finished well, and is of the kind that then goes."""
        ended = self.next is None and not self.attempts and self.runs > 0
        return ended and self.last_error is None and not self.spec.is_function

    def copy(self) -> "State":
        return State(*fields_of(self))

    # Editing.

    def redeclare(self, spec: Spec, declared: object, now: int) -> None:
        if spec.schedule._is_timer or declared != self.declared:
            self.edit(spec, now, anew=spec.schedule._is_timer)
            self.declared = declared
        self.check_clock(now)

    def edit(self, spec: Spec, now: int, anew: bool = False) -> None:
        if anew or spec.schedule != self.spec.schedule or self._moves_zone(spec):
            first = spec.schedule._first(spec.zone, now)
            if first is None:
                raise InvalidValue(f"the schedule has no time left: {spec.schedule}")
            self.origin, self.planned, self.next, self.runs = now, now, first, 0
        self.spec = spec

    def _moves_zone(self, spec: Spec) -> bool:
        same = zone_to_json(spec.zone) == zone_to_json(self.spec.zone)
        return not same and spec.schedule._needs_zone

    def resume(self, now: int) -> None:
        # A `once` has no later slot to skip to, and would be lost.
        overdue = self.next is not None and self.next < now and not self.spec.schedule._is_once
        if self.paused and overdue:
            self._plan(now - 1, now)
        self.paused = False

    def check_clock(self, now: int) -> None:
        if (back := self.planned - now) > STEP_BACK_US:
            self.origin, self.planned = self.origin - back, now
            self.attempts = tuple(
                a._replace(until=a.until and a.until - back) for a in self.attempts
            )
            if self.next is not None:
                self._plan(now, now)

    # Running.

    def claim(self, now: int, token: str, until: int | None) -> Attempt | None:
        """Begin what is due, if anything is: a retry, a dead holder's slot, or a new slot."""
        for old in self.attempts:
            if old.until is not None and old.until <= now and (old.token or not self.paused):
                deaths = old.deaths + bool(old.token)
                if deaths > _RERUNS:
                    self.last_error = f"its process died or froze in {deaths} attempts at one slot"
                    self._swap(old, None)
                elif self.paused:
                    self._swap(old, old._replace(deaths=deaths, token=""))
                else:
                    new = Attempt(old.slot, old.number + 1, old.failures, deaths, token, until)
                    return self._swap(old, new)
        if self.next is None or self.next > now or not self._may_begin():
            return None
        slot = self._choose_slot(self.next, now)
        return None if slot is None else self._swap(None, Attempt(slot, 1, 0, 0, token, until))

    def renew(self, token: str, until: int) -> bool:
        """Move the end of a lease. Return whether `token` still held it."""
        if old := self.held_by(token):
            self._swap(old, old._replace(until=until))
        return bool(old)

    def finish(self, token: str, error: str | None, now: int) -> bool:
        """Note the end of a run. Return whether `token` still held its slot."""
        if old := self.held_by(token):
            self.last_error, retry, failures = error, self.spec.retry, old.failures + 1
            again = None
            if error and retry and failures < retry.attempts:
                again = old._replace(
                    failures=failures, token="", until=now + wait_us(retry, failures)
                )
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

    def _choose_slot(self, slot: int, now: int) -> int | None:
        """Move `next` past the slot that should run now, if any should, and return that."""
        spec = self.spec
        if spec.grace is not None and slot < now - spec.grace:
            self._plan(self._skip(slot, now - spec.grace - 1), now)
            self.missed += 1
            if self.next is None or self.next > now:
                return None
            slot = self.next
        self.runs += 1
        following = self._after(slot)
        if spec.catch_up == "latest" and following is not None and following <= now:
            following = self._after(slot := self._skip(slot, now))
        self.planned, self.last_run = now, slot
        self.next = None if self.runs == spec.schedule._limit else following
        return slot

    def _skip(self, slot: int, bound: int) -> int:
        """Return the last slot up to `bound`. Those from `slot` until then count as missed."""
        spec, first = self.spec, slot
        for later in islice(spec.schedule._slots(slot, spec.zone, self.origin), _COUNTED):
            if later > bound:
                return slot
            slot, self.missed = later, self.missed + 1
        # Bisect. Invariant: `slot` is a slot, and none lies in (high, bound].
        counted, high = slot, bound
        while slot < high:
            middle = (slot + high) // 2
            found = self._after(middle)
            slot, high = (slot, middle) if found is None or found > bound else (found, high)
        self.missed += round((slot - counted) * _COUNTED / max(counted - first, 1))
        return slot

    def _after(self, moment: int) -> int | None:
        return self.spec.schedule._next(moment, self.spec.zone, self.origin)

    def _plan(self, after: int, now: int) -> None:
        self.planned, self.next = now, self._after(after)


fields_of = attrgetter(*[field.name for field in fields(State)])


def declare(old: State | None, spec: Spec, declared: object, now: int) -> State:
    """Return a job's state after `add`."""
    if old is None:
        old = State(spec, declared)
        old.edit(spec, now, anew=True)
    else:
        old.redeclare(spec, declared, now)
    return old
