"""What the scheduler needs of a place that holds jobs, and the claims that it gives out.

A job's `Spec` says what it is to do, and its `State` how far it has come. A `JobSource` claims a
slot that is due, `Runs` carries the claim out, and the source then notes the result in the state.
"""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from datetime import UTC
from typing import Protocol, TypeAlias

from ..._core.durations import MICROSECOND_NS, NEVER
from ..._runtime.waiting import Waiter
from .._calendar.walltime import in_zone
from .spec import Spec
from .state import Attempt, RunResult, State

OVERRAN, LEASE_LOST = "it ran for longer than its max_duration", "its lease was lost"

Edit: TypeAlias = Callable[[str, State | None, int], State]
"""Takes a job's id, its state if it has one, and the time in microseconds. Returns a new state."""

Changed: TypeAlias = tuple[State, int]
"""A job's state after a change, which no one else holds, and the time in microseconds."""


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
        is_cut_short = self.is_cut_short
        return RunResult(
            error or (LEASE_LOST if is_cut_short else None),
            (self.started_ns - self.claimed_ns) // MICROSECOND_NS,
            (self.clock_ns() - self.claimed_ns) // MICROSECOND_NS,
            is_cut_short,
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


@dataclass(slots=True)
class Tasks:
    """The functions that this process can run.

    As a collection, it has the tasks of the records that this process may claim. Those include "",
    since anyone may clear away the marker of a spent job.
    """

    by_name: dict[str, Callable[..., object]] = field(default_factory=dict)
    by_job: dict[str, Callable[..., object]] = field(default_factory=dict)  # given to `add`
    left_out: Set[str] = frozenset()  # of the collection

    def find(self, id: str, task: str) -> Callable[..., object] | None:
        own = task == id and self.by_job.get(id)
        return own or self.by_name.get(task) or self.by_job.get(task)

    def note_job(self, id: str, own_function: Callable[..., object] | None) -> None:
        if own_function:
            self.by_job[id] = own_function
        else:
            self.by_job.pop(id, None)

    def __contains__(self, task: object) -> bool:
        is_known = task in self.by_job or task in self.by_name or task == ""
        return is_known and task not in self.left_out

    def __iter__(self) -> Iterator[str]:
        return iter({"", *self.by_name.copy(), *self.by_job.copy()}.difference(self.left_out))

    def __len__(self) -> int:
        return max(1 + len(self.by_name) + len(self.by_job) - len(self.left_out), 0)


class JobSource(Protocol):
    """Jobs in memory, or stored. A state comes with its time in microseconds."""

    def get(self, id: str) -> tuple[State | None, int]: ...

    def all(self) -> Iterator[tuple[str, State, int]]: ...

    def change(self, id: str, edit: Edit) -> Changed | None:
        """Apply an edit, perhaps more than once. Return `None` if that had to be deferred."""

    def remove(self, id: str) -> bool:
        """Delete a job everywhere, and return whether there was one."""

    def unschedule(self, id: str) -> None:
        """Stop running a job in this process."""

    async def claim_due(self, waiter: Waiter, by_us: int | None) -> tuple[list[Claim], int | None]:
        """Claim some jobs that were due by a time on this source's clock, or by now.

        Return them, and the time to pass for more, or `None` if there are no more.
        """

    def is_wanted(self, claim: Claim) -> bool:
        """Return whether a run should begin. Its job may have been paused or removed meanwhile."""

    def settle(self, claim: Claim, result: RunResult | None) -> None:
        """A step: note that a run has ended, or that it will never begin."""

    def next_due_ns(self) -> int:
        """Return the reading of a manual clock before which nothing needs doing."""

    def after_fork(self) -> None: ...
