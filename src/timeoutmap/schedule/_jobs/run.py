"""One attempt at one slot: as the scheduler holds it, and as a task sees it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ..._core.durations import MICROSECOND_NS, NEVER
from ..._core.errors import InvalidCall
from .._calendar.walltime import in_zone
from .attempt import Attempt, RunResult
from .spec import Spec

OVERRAN, LEASE_LOST = "it ran for longer than its max_duration", "its lease was lost"

running = ContextVar["Run"]("timeoutmap_run")


@dataclass(eq=False, slots=True)
class Claim:
    """An attempt that this process has taken on."""

    job_id: str
    spec: Spec
    attempt: Attempt
    function: Callable[..., object]
    clock_ns: Callable[[], int]
    claimed_ns: int  # this and the next three are readings of `clock_ns`
    lease_ends_ns: int = NEVER
    deadline_ns: int = NEVER
    started_ns: int | None = None
    reason: str | None = None  # why it was cancelled
    has_heard: bool = False  # whether the task was told that, or was interrupted
    interrupt: Callable[[], object] = lambda: None  # cancels the task, if it is a coroutine

    @property
    def key(self) -> str:
        key = f"{self.job_id}@{in_zone(self.attempt.slot_us, UTC).isoformat()}"
        return f"{key}/manual-{self.attempt.request}" if self.attempt.request else key

    @property
    def is_cut_short(self) -> bool:
        """A task that never knew that its lease had lapsed has done its work all the same."""
        return self.has_heard and self.reason == LEASE_LOST

    @property
    def begun(self) -> bool:
        return self.started_ns is not None

    def result(self, error: str | None) -> RunResult | None:
        """Return what to note of a run that ends now, or `None` if it never began."""
        if self.started_ns is None:
            return None
        return RunResult(
            error or (LEASE_LOST if self.is_cut_short else None),
            (self.started_ns - self.claimed_ns) // MICROSECOND_NS,
            (self.clock_ns() - self.claimed_ns) // MICROSECOND_NS,
            self.is_cut_short,
        )

    @property
    def limit_ns(self) -> int:
        """The reading at which `check` cancels it, as things stand."""
        return min(self.lease_ends_ns, self.deadline_ns)

    def check(self) -> bool:
        """Cancel it if its time or its lease has run out. Return whether it is cancelled."""
        now_ns = self.clock_ns()
        if now_ns >= self.lease_ends_ns:
            self.cancel(LEASE_LOST)
        elif now_ns >= self.deadline_ns:
            self.cancel(OVERRAN)
        return self.reason is not None

    def extend(self, lease_ends_ns: int) -> None:
        """The store has renewed the lease. So if that had lapsed, no one else took the slot."""
        self.lease_ends_ns = lease_ends_ns
        if self.reason == LEASE_LOST and self.begun and not self.has_heard:
            self.reason = None

    def cut_short(self) -> None:
        """Have the slot run again, as if this process had died."""
        self.cancel(LEASE_LOST)
        self.has_heard, self.reason = True, LEASE_LOST

    def cancel(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            self.interrupt()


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
