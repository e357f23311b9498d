"""A job's state, and the rules that change it: the same in memory and in a store.

Each rule is given the time, and none reads a clock. The fields of `State`, `Attempt` and `Hold` are
stored by their position.
"""

import json
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from ..._core.errors import InvalidValue
from ..._core.masking import masked
from ..._core.retry import wait_us
from .._calendar.timetable import first_slots, last_slot
from .._calendar.walltime import DAY_US, HOUR_US, SECOND_US, zone_to_json
from .spec import Spec

STEP_BACK_US = SECOND_US
"""A clock that is further than this behind an earlier reading has been set back."""

_FAR_BACK_US = 3 * HOUR_US
"""A clock that goes back further than this was wrong before, and so were our plans."""

RERUNS = 3
"""How often a slot is run again after its process has died."""

_ATTEMPTS_KEPT = 20
_DEAD_HOLDS_KEPT = 5
_OVERLAPS = 1000
_MARKER_US = 30 * DAY_US
_DIED = "its process died or froze"


class Attempt(NamedTuple):
    """A slot that has been begun and isn't done."""

    slot_us: int
    number: int = 0
    failures: int = 0
    deaths: int = 0
    token: str = ""  # of the run that is under way, if one is
    until_us: int | None = None  # when its lease ends, or else when to try again
    claimed_us: int = 0
    request: int = 0  # which of the job's `run_now` requests this is, if it is one
    set_us: int = 0  # when `until_us` was set; formats 1 and 2 lack it

    def waiting(self, now_us: int, until_us: int | None) -> "Attempt":
        return self._replace(set_us=now_us, until_us=until_us)


class RunResult(NamedTuple):
    """How an attempt ended. Its times count from the claim, so that no two clocks are compared."""

    error: str | None
    started_after_us: int = 0
    finished_after_us: int = 0
    is_cut_short: bool = False  # it stopped for the loss of its lease, so the slot isn't done
    masked_error: str | None = None  # without the run's params, which the job may later lose

    def masking(self, params: object) -> "RunResult":
        return self._replace(masked_error=masked(self.error, params)) if self.error else self


class PastAttempt(NamedTuple):
    """An attempt that has ended."""

    slot_us: int
    number: int
    started_us: int
    finished_us: int
    error: str | None
    is_manual: bool


def with_attempt(history: str, attempt: Attempt, result: RunResult) -> str:
    """Return a history with one more attempt.

    A history is text, a line for each attempt and the newest first. A stored job is decoded and
    encoded twice for each run, and one string costs far less there than twenty records would.
    """
    if history.count("\n") >= _ATTEMPTS_KEPT:
        history = history[: history.rindex("\n", 0, -1) + 1]
    error, shown = result.error, result.masked_error
    errors = json.dumps([error, shown] if shown and shown != error else [error]) if error else ""
    claimed_us = attempt.claimed_us or attempt.slot_us  # format 1 didn't note it
    late_us = claimed_us + result.started_after_us - attempt.slot_us
    took_us = result.finished_after_us - result.started_after_us
    numbers = f"{attempt.slot_us} {attempt.number} {late_us} {took_us} {attempt.request}"
    return f"{numbers} {errors}\n{history}"


def past_attempts(history: str) -> Iterator[PastAttempt]:
    for line in history.splitlines():
        *numbers, errors = line.split(" ", 5)
        slot_us, number, late_us, took_us, request = map(int, numbers)
        times = slot_us + late_us, slot_us + late_us + took_us
        yield PastAttempt(
            slot_us, number, *times, json.loads(errors)[0] if errors else None, request > 0
        )


def masked_errors(last: str | None, history: str, params: object) -> tuple[str | None, str]:
    """Return a last error and a history that show neither these params nor their runs' own.

    A failed attempt's line ends in a JSON list. That has the error, and then, if it differs, the
    error as it was masked with the params of that run.
    """
    lines, shown = history.split("\n"), dict[str, str]()
    for at, line in enumerate(lines):
        numbers, bracket, rest = line.partition("[")
        if bracket:
            errors = json.loads(bracket + rest)
            shown[errors[0]] = masked(errors[-1], params)
            lines[at] = numbers + json.dumps([shown[errors[0]]])
    return last and (shown.get(last) or masked(last, params)), "\n".join(lines)


class Hold(NamedTuple):
    """A started process's claim that its declaration should stand. The greatest is the newest."""

    since_us: int
    holder: str
    joined: int  # the registry's serial when the holder was last entered there


IsLive: TypeAlias = Callable[[Hold], bool]


def without(holds: tuple[Hold, ...], holder: str) -> tuple[Hold, ...]:
    return tuple(each for each in holds if each.holder != holder)


def with_hold(holds: tuple[Hold, ...], hold: Hold, is_live: IsLive) -> tuple[Hold, ...]:
    # A process that was only frozen comes back. If its hold were gone, it would conclude that the
    # job had been removed. So the last few holds of those that seem dead are kept.
    others = without(holds, hold.holder)
    dropped = [each for each in others if not is_live(each)][:-_DEAD_HOLDS_KEPT]
    return tuple(sorted({hold, *others}.difference(dropped)))


def _earlier(one_us: int | None, other_us: int | None) -> int | None:
    if one_us is None or other_us is None:
        return other_us if one_us is None else one_us
    return min(one_us, other_us)


@dataclass(slots=True)
class State:
    spec: Spec
    declared: object  # the fingerprint of the last `add`; `spec` may have been edited since
    origin_us: int = 0  # what the schedule's delays count from
    planned_us: int = 0  # when `next_us` was worked out
    next_us: int | None = None
    paused: bool = False
    runs: int = 0
    missed: int = 0
    last_run_us: int | None = None
    last_error: str | None = None
    attempts: tuple[Attempt, ...] = ()
    requested_us: int | None = None  # when `run_now` asked for a run that has yet to begin
    requests: int = 0
    history: str = ""
    owed_us: tuple[int, ...] = ()  # the due slots that are still to run after a change of schedule
    standing: object = None  # that of the last `add` by a holder; any other is only an edit
    holds: tuple[Hold, ...] = ()  # oldest first

    @property
    def wake_us(self) -> int | None:
        """When `claim` next has something to do."""
        if not self.attempts and self.requested_us is None:
            if self.next_us is None:
                return self._marker_ends_us() if self.is_spent else None
            return None if self.paused else self.next_us
        wake_us = _earlier(self._next_slot_us(), self._next_request_us())
        for each in self.attempts:
            if each.until_us is not None and (each.token or self._may_repeat(each)):
                wake_us = _earlier(wake_us, each.until_us)
        return wake_us

    @property
    def is_spent(self) -> bool:
        """Whether the job has finished well, and is of the kind that users then no longer see."""
        if self.next_us is not None or self.attempts or self.requested_us is not None:
            return False
        return self.runs > 0 and self.last_error is None and not self.spec.is_function

    @property
    def deaths(self) -> int:
        """For a job that is due: how many processes have died with the slot that it runs next."""
        # A token is that of a process whose death `claim` has yet to note.
        counts = [each.deaths + bool(each.token) for each in self.attempts]
        return max((count for count in counts if count <= RERUNS), default=0)

    def is_gone(self, now_us: int) -> bool:
        """Whether it is spent, and isn't needed as a marker that its instant has been run."""
        return self.is_spent and (self._marker_ends_us() or now_us) <= now_us

    def _marker_ends_us(self) -> int | None:
        timetable = self.spec.timetable
        has_instant = timetable.is_once and not timetable.is_timer
        return self.planned_us + _MARKER_US + 1 if has_instant else None

    def copy(self) -> "State":
        return State(*fields_of(self))

    def mask_errors(self) -> "State":
        """Make this fit to be shown, and no longer fit to be stored."""
        params = self.spec.params
        self.last_error, self.history = masked_errors(self.last_error, self.history, params)
        return self

    # Editing.

    def hold(self, hold: Hold, spec: Spec, declared: object, is_live: IsLive, now_us: int) -> None:
        """Note a hold. If no live one is newer, its declaration comes to stand."""
        self.holds = with_hold(self.holds, hold, is_live)
        if declared != self.standing and not any(h > hold and is_live(h) for h in self.holds):
            if declared != self.declared:
                self.edit(spec, now_us)
            self.declared = self.standing = declared

    def edit(self, spec: Spec, now_us: int, anew: bool = False, needs_slot: bool = False) -> None:
        """Put a spec in force. If its schedule differs, plan the slots afresh from now.

        Args:
            anew: Plan afresh even for the same schedule, and keep no slot that was due.
            needs_slot: Refuse a schedule that has no time left.
        """
        if not (anew or self._moves_slots(spec)):
            self.spec = spec
            return
        first_us = spec.timetable.first_us(spec.zone, now_us)
        if first_us is None and needs_slot:
            raise InvalidValue(f"the schedule has no time left: {spec.timetable}")
        owed = [] if anew else self._due_under_both(spec, now_us)
        self.spec, self.owed_us, self.runs = spec, (), 0
        self.origin_us = self.planned_us = now_us
        if not spec.timetable.is_timer:
            first_us = self._pass_what_was_run(first_us, now_us)
        if owed:
            # The new schedule's first slot may be earlier still, if it is a `once` that is past.
            self.owed_us = tuple(sorted({*owed, min(first_us or owed[0], owed[0])}))
        self.next_us = self.owed_us[0] if owed else first_us

    def _moves_slots(self, spec: Spec) -> bool:
        # Compare them as they are stored, where equal zones have one spelling.
        old, new = self.spec.timetable, spec.timetable
        if old != new and old.to_json() != new.to_json():
            return True
        return new.needs_zone and zone_to_json(spec.zone) != zone_to_json(self.spec.zone)

    def _due_under_both(self, spec: Spec, now_us: int) -> list[int]:
        """Return the due slots that a new schedule has too: the first 1,000 or so, and the last."""
        if self.next_us is None or self.next_us > now_us:
            return []
        due = first_slots(self.slot_after, self.next_us, now_us)
        due.append(last_slot(self.slot_after, due[-1], now_us)[0])
        return [each for each in due if spec.timetable.next_us(each - 1, spec.zone, now_us) == each]

    def _pass_what_was_run(self, slot_us: int | None, now_us: int) -> int | None:
        """Return the first slot from `slot_us` on that can't have been run before."""
        while slot_us is not None and slot_us <= now_us:
            begun = (each.slot_us for each in past_attempts(self.history) if not each.is_manual)
            if slot_us == self.last_run_us or slot_us in begun:
                self.runs += self.spec.timetable.is_once
            elif slot_us < now_us - _MARKER_US:  # its marker would have gone by now
                self.missed += 1
            else:
                break
            slot_us = self.slot_after(slot_us)
        return slot_us

    def resume(self, now_us: int) -> None:
        # A `once` has no later slot to skip to, and would be lost.
        overdue = (
            self.next_us is not None and self.next_us < now_us and not self.spec.timetable.is_once
        )
        if self.paused and overdue:
            self._plan(now_us - 1, now_us)
        self.paused = False

    def request(self, now_us: int) -> None:
        if self.requested_us is None:
            self.requested_us, self.requests = now_us, self.requests + 1

    def check_clock(self, now_us: int) -> None:
        """If the clock has been set back, let no wait last longer than it was meant to.

        A lease, or the wait for a retry, begins afresh with its own length, so a holder that is
        alive loses nothing. Slots stay where they are, unless the clock has gone far back.
        """
        for old in self.attempts:
            set_us = old.set_us or self.planned_us
            if old.until_us is not None and set_us > now_us:
                self._swap(old, old.waiting(now_us, now_us + old.until_us - set_us))
        self.requested_us = self.requested_us and min(self.requested_us, now_us)
        if (back := self.planned_us - now_us) > _FAR_BACK_US:
            self.origin_us, self.planned_us, self.owed_us = self.origin_us - back, now_us, ()
            if self.next_us is not None:
                self._plan(now_us, now_us)

    # Running.

    def claim(self, now_us: int, token: str, until_us: int | None) -> Attempt | None:
        """Begin what is due, if anything is: a retry, a dead holder's slot, or a new run."""
        for old in self.attempts:
            if old.token and old.until_us is not None and old.until_us <= now_us:
                lasted_us = old.until_us - (old.claimed_us or old.slot_us)
                self._note_death(old, RunResult(_DIED, 0, lasted_us), now_us)
        for old in self.attempts:
            if not old.token and (old.until_us or 0) <= now_us and self._may_repeat(old):
                new = old._replace(number=old.number + 1, token=token, claimed_us=now_us)
                return self._swap(old, new.waiting(now_us, until_us))
        # The older of a slot and a request goes first, so that neither starves the other.
        slot_us, asked_us, request = self._next_slot_us(), self._next_request_us(), 0
        if slot_us is not None and slot_us <= now_us and (asked_us is None or slot_us <= asked_us):
            slot_us = self._choose_slot(slot_us, now_us)
        elif (slot_us := asked_us) is not None:
            self.requested_us, request = None, self.requests
        if slot_us is None:
            return None
        return self._swap(None, Attempt(slot_us, 1, 0, 0, token, until_us, now_us, request, now_us))

    def renew(self, token: str, now_us: int, until_us: int) -> bool:
        """Move the end of a lease. Return whether `token` still held it."""
        if old := self.held_by(token):
            self._swap(old, old.waiting(now_us, until_us))
        return bool(old)

    def finish(self, token: str, result: RunResult | None, now_us: int) -> bool:
        """Note the end of a run, or that it never began. Return whether `token` held its slot."""
        if not (old := self.held_by(token)):
            return False
        if result is None:
            self._swap(old, old._replace(number=old.number - 1, token="").waiting(now_us, now_us))
        elif result.is_cut_short:
            self._note_death(old, result, now_us)
        else:
            self.history = with_attempt(self.history, old, result)
            self.last_error, retry, failures = result.error, self.spec.retry, old.failures + 1
            again = None
            if result.error and retry and failures < retry.attempts:
                until_us = now_us + wait_us(retry, failures)
                again = old._replace(failures=failures, token="").waiting(now_us, until_us)
            self._swap(old, again)
        return True

    def held_by(self, token: str) -> Attempt | None:
        for attempt in self.attempts:
            if attempt.token == token:
                return attempt
        return None

    def _swap(self, old: Attempt | None, new: Attempt | None) -> Attempt | None:
        others = self.attempts
        if old:
            others = () if len(others) == 1 else tuple(each for each in others if each is not old)
        self.attempts = (*others, new) if new else others
        return new

    def _note_death(self, old: Attempt, result: RunResult, now_us: int) -> None:
        self.history = with_attempt(self.history, old, result)
        if (deaths := old.deaths + 1) > RERUNS:
            self.last_error = f"{_DIED} in {deaths} attempts at one slot"
            self._swap(old, None)
        else:
            self._swap(old, old._replace(deaths=deaths, token="").waiting(now_us, now_us))

    def _may_repeat(self, attempt: Attempt) -> bool:
        """Return whether an attempt that waits to be made again may begin once its time comes."""
        if self.paused and not attempt.request:
            return False
        return self.spec.overlap or not any(each.token for each in self.attempts)

    def _next_slot_us(self) -> int | None:
        if self.next_us is None or self.paused:
            return None
        # A slot waits for the retries of an earlier one, but not for those of a run by hand.
        ahead = self.attempts and [a for a in self.attempts if a.token or not a.request]
        return self.next_us if len(ahead) < (_OVERLAPS if self.spec.overlap else 1) else None

    def _next_request_us(self) -> int | None:
        # A request waits for the runs that are under way. With `overlap` there may always be some,
        # so it then waits only for those that began before it.
        if (asked_us := self.requested_us) is None:
            return None
        for each in self.attempts:
            if each.token and not (self.spec.overlap and each.claimed_us > asked_us):
                return None
        return asked_us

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
        following = self.slot_after(slot_us)
        if spec.catch_up == "latest" and following is not None and following <= now_us:
            following = self.slot_after(slot_us := self._skip(slot_us, now_us))
        self.planned_us, self.last_run_us = now_us, slot_us
        self.next_us = None if self.runs == spec.timetable.limit else following
        if self.owed_us and slot_us >= self.owed_us[-1]:
            self.owed_us = ()
        return slot_us

    def _skip(self, slot_us: int, bound_us: int) -> int:
        """Return the last slot up to `bound_us`. The others from `slot_us` on count as missed."""
        slot_us, skipped = last_slot(self.slot_after, slot_us, bound_us)
        self.missed += skipped
        return slot_us

    def slot_after(self, moment_us: int) -> int | None:
        """Return the first slot after a moment. The owed slots come before the schedule's own."""
        if owed := self.owed_us:
            if moment_us < owed[-1]:
                return owed[bisect(owed, moment_us)]
            moment_us = max(moment_us, self.origin_us)  # no slot before the change was due
        return self.spec.timetable.next_us(moment_us, self.spec.zone, self.origin_us)

    def _plan(self, after_us: int, now_us: int) -> None:
        self.planned_us, self.next_us = now_us, self.slot_after(after_us)


fields_of = attrgetter(*[field.name for field in fields(State)])


def declare(
    state: State | None,
    spec: Spec,
    declared: object,
    now_us: int,
    can_hold: bool = False,
    is_again: bool = False,
) -> State:
    """Return a job's state after `add`.

    Args:
        can_hold: Whether the caller has the task, and so may be a holder. If it declares what
            stands already, an edit by another's `add` stays in force.
        is_again: Whether the caller has declared the job before. Only then is a schedule that has
            ended surely a mistake, and not a program that starts after the end.
    """
    is_timer = spec.timetable.is_timer
    if state is None:
        state = State(spec, declared, standing=declared)
        state.edit(spec, now_us, anew=True)
    elif is_timer or not (declared == state.declared or (can_hold and declared == state.standing)):
        state.edit(spec, now_us, anew=is_timer, needs_slot=is_again)
        state.declared = declared
    state.check_clock(now_us)
    return state
