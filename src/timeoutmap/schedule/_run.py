"""One attempt at one slot: as the scheduler holds it, and as a task sees it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from .._core.durations import NEVER
from .._core.errors import InvalidCall
from ._spec import Spec
from ._state import Attempt
from ._walltime import in_zone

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
    lease_ends_ns: int = NEVER  # this and the next are readings of `clock_ns`
    deadline_ns: int = NEVER
    begun: bool = False
    reason: str | None = None  # why it was cancelled
    interrupt: Callable[[], object] = int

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
        """The time for which this run was scheduled."""
        spec = self._claim.spec
        return in_zone(self._claim.attempt.slot_us, spec.timetable.shown_in(spec.zone))

    @property
    def key(self) -> str:
        """Names the job and the slot: the same on every attempt, and in every zone."""
        return f"{self.job_id}@{in_zone(self._claim.attempt.slot_us, UTC).isoformat()}"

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
        return self._claim.check()

    def __repr__(self) -> str:
        return f"<Run {self.key!r}, attempt {self.attempt}>"


def current_run() -> Run:
    """Return the run that is under way. Only a task may call this."""
    if run := running.get(None):
        return run
    raise InvalidCall("current_run() was called outside a job's task")
