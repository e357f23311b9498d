"""Jobs and runs, as users see them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..._core.errors import InvalidCall, TimeoutMapError
from ..._core.logger import masked_urls
from .._calendar import Schedule
from . import Claim
from .state import State, past_attempts

running = ContextVar["Run"]("timeoutmap_run")


class UnknownJob(TimeoutMapError, KeyError):
    """No job has this id."""

    def __str__(self) -> str:
        return masked_urls(f"there is no job {self.args[0]!r}")


@dataclass(frozen=True, slots=True)
class PastRun:
    """One attempt that has ended."""

    slot: datetime
    attempt: int
    started: datetime
    finished: datetime
    error: str | None
    """`None` after success."""
    manual: bool
    """Whether `run_now` asked for it."""


class Job:
    """A job as it stood when this was fetched. Call `Scheduler.get` again for news."""

    __slots__ = ("_id", "_now_us", "_state", "_unschedule")

    def __init__(
        self, id: str, state: State, now_us: int, unschedule: Callable[[str], bool]
    ) -> None:
        self._id, self._state, self._now_us, self._unschedule = id, state, now_us, unschedule

    @property
    def id(self) -> str:
        return self._id

    @property
    def schedule(self) -> Schedule:
        return Schedule(self._state.spec.timetable)

    @property
    def task(self) -> str:
        """The task's name. For a job that was given a function, that is the job's id."""
        return self._state.spec.task

    @property
    def params(self) -> dict[str, Any]:
        return deepcopy(dict(self._state.spec.params))

    @property
    def next_run(self) -> datetime | None:
        """The next slot, paused or not; `None` once the schedule has ended."""
        return self._time(self._state.next_us)

    @property
    def retry_at(self) -> datetime | None:
        """When a failed attempt is to be tried again, if one is."""
        waiting = (each for each in self._state.attempts if each.failures and not each.token)
        return self._time(min((each.until_us for each in waiting if each.until_us), default=None))

    @property
    def last_run(self) -> datetime | None:
        """The slot that was begun last."""
        return self._time(self._state.last_run_us)

    @property
    def last_error(self) -> str | None:
        """Why the last attempt failed; `None` if it didn't."""
        return self._state.last_error

    @property
    def paused(self) -> bool:
        return self._state.paused

    @property
    def running(self) -> bool:
        """Whether a live process has a run under way."""
        held = (each.until_us for each in self._state.attempts if each.token)
        return any(until_us is None or until_us > self._now_us for until_us in held)

    @property
    def overdue(self) -> float:
        """For how many seconds it has been due and unclaimed, as when no worker knows its task."""
        wake_us = self._state.wake_us
        return 0.0 if wake_us is None else max(self._now_us - wake_us, 0) / 1e6

    @property
    def runs(self) -> int:
        """How many slots have been begun under this schedule."""
        return self._state.runs

    @property
    def missed(self) -> int:
        """How many slots were dropped. Beyond 1,000 at a stretch, this is an estimate."""
        return self._state.missed

    @property
    def history(self) -> list[PastRun]:
        """The last 20 attempts that have ended, newest first."""
        at = self._state.spec.local_time
        return [
            PastRun(
                at(e.slot_us), e.number, at(e.started_us), at(e.finished_us), e.error, e.is_manual
            )
            for e in past_attempts(self._state.history)
        ]

    def unschedule(self) -> bool:
        """Stop running this job in this process. A stored job stays for the others."""
        return self._unschedule(self._id)

    def __repr__(self) -> str:
        return f"<Job {self._id!r}: {self.schedule}>"

    def _time(self, instant_us: int | None) -> datetime | None:
        return None if instant_us is None else self._state.spec.local_time(instant_us)


class Run:
    """What `current_run()` returns, and what `on_error` gets when a task fails."""

    __slots__ = ("_claim",)

    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    @property
    def job_id(self) -> str:
        return self._claim.job_id

    @property
    def slot(self) -> datetime:
        """The time for which this run was scheduled, or at which `run_now` asked for it."""
        return self._claim.spec.local_time(self._claim.attempt.slot_us)

    @property
    def key(self) -> str:
        """Names the job and the slot: the same on every attempt, and in every zone."""
        return self._claim.key

    @property
    def attempt(self) -> int:
        """1 at first, and one more for each retry or rerun."""
        return self._claim.attempt.number

    @property
    def headers(self) -> Mapping[str, Any]:
        return dict(self._claim.spec.headers)

    @property
    def cancelled(self) -> bool:
        """Whether the run should stop: it is past `max_duration`, or its lease is lost."""
        claim = self._claim
        claim.has_heard |= claim.check()
        return claim.has_heard

    def __repr__(self) -> str:
        return f"<Run {self.key!r}, attempt {self.attempt}>"


def current_run() -> Run:
    """Return the run that is under way. Only a task may call this."""
    if run := running.get(None):
        return run
    raise InvalidCall("current_run() was called outside a job's task")
