"""What the scheduler needs of a place that holds jobs, and what such a place is given."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from ..._runtime.waiting import Waiter
from .attempt import RunResult
from .run import Claim
from .state import State

Edit: TypeAlias = Callable[[str, State | None, int], State]
"""Takes a job's id, its state if it has one, and the time in microseconds. Returns a new state."""

Changed: TypeAlias = tuple[State, int]
"""A job's state after a change, which no one else holds, and the time in microseconds."""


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


@dataclass(slots=True)
class Counts:
    runs: int = 0
    failures: int = 0
    missed: int = 0
    store_errors: int = 0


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
