"""One attempt at one slot."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from .._core.durations import NEVER
from .._core.errors import InvalidCall
from ._spec import Spec
from ._state import Attempt
from ._walltime import in_zone

OVERRAN, LEASE_LOST = "it ran for longer than its max_duration", "its lease was lost"

running = ContextVar["Run"]("timeoutmap_run")


class Run:
    """What `current_run()` returns, and what `on_error` gets when a task fails."""

    __slots__ = (
        "_attempt",
        "_begun",
        "_clock",
        "_deadline",
        "_function",
        "_interrupt",
        "_job_id",
        "_lease_ends",
        "_reason",
        "_spec",
    )

    def __init__(
        self,
        job_id: str,
        spec: Spec,
        attempt: Attempt,
        function: Callable[..., object],
        clock: Callable[[], int],
    ) -> None:
        self._job_id, self._spec, self._attempt = job_id, spec, attempt
        self._function, self._clock = function, clock
        self._deadline = self._lease_ends = NEVER  # readings of `clock`
        self._begun = False
        self._reason: str | None = None
        self._interrupt: Callable[[], object] = int

    @property
    def job_id(self) -> str:
        return self._job_id

    @property
    def slot(self) -> datetime:
        """The time for which this run was scheduled."""
        return in_zone(self._attempt.slot, self._spec.schedule._shown_in(self._spec.zone))

    @property
    def key(self) -> str:
        """Names the job and the slot: the same on every attempt, and in every zone."""
        return f"{self._job_id}@{in_zone(self._attempt.slot, UTC).isoformat()}"

    @property
    def attempt(self) -> int:
        """1 at first, and one more for each retry or rerun."""
        return self._attempt.number

    @property
    def headers(self) -> Mapping[str, Any]:
        return dict(self._spec.headers)

    @property
    def cancelled(self) -> bool:
        """Whether the run should stop: it is past `max_duration`, or its lease is lost."""
        now = self._clock()
        if now >= self._lease_ends:
            self._cancel(LEASE_LOST)
        elif now >= self._deadline:
            self._cancel(OVERRAN)
        return self._reason is not None

    def _cancel(self, reason: str) -> None:
        if self._reason is None:
            self._reason = reason
            self._interrupt()

    def __repr__(self) -> str:
        return f"<Run {self.key!r}, attempt {self.attempt}>"


def current_run() -> Run:
    """Return the run that is under way. Only a task may call this."""
    if run := running.get(None):
        return run
    raise InvalidCall("current_run() was called outside a job's task")
