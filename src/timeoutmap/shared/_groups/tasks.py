"""Running a group's callback. This is the only part of a group that workers touch."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._core.logger import log
from ..._core.retry import Retry
from ..._runtime.listeners import Callback
from ..._runtime.runtime import Runtime
from ..._runtime.windows import Gathering
from ..._stores.log import Line
from .lease import Lease

Decode = Callable[[Line, Collection[Hashable]], list[Any]]
"""Returns a line's events of some topics: new objects, and always in the same order.

An event that this process skips is `None`, so that the others keep their indexes.
The events of all the lines with one key must share a lane of the runtime's delivery.
"""

ReadStanding = Callable[[], tuple[int, list[Line]]]
"""Returns the log's end, and lines that say what stands there, each with one event of one key."""

GAP_LINE = Line(None, "", "", 0, "")
"""Stands for the line of a `Gap`, which has none. No stored key is empty."""


class Handler(NamedTuple):
    """What a process brings to a group."""

    callback: Callback
    decode: Decode
    retry: Retry
    topics: frozenset[Hashable]  # the callback's, which may be a great many users
    standing: ReadStanding | None  # what the group begins with, when it is new and after a gap
    gathering: Gathering | None = None  # how a burst becomes one event, if the callback wants that


@dataclass(eq=False, slots=True)
class Task:
    """One attempt at one event."""

    line: Line
    index: int  # among the line's events
    event: Any  # `None` once nothing more is to be done about it
    failures: int = 0
    serial: int = 0  # its place among the tasks that came straight from the log, from 1
    finished: bool = False  # it has succeeded, or has used up its attempts
    failed: bool = False  # it is to be tried again
    lost: bool = False  # it has used up its attempts
    withdrawn: bool = False


class Runner:
    """Hands tasks to the workers, and gets each one back: finished, failed, or else skipped.

    The workers change only flags, a set and a deque, so nothing here needs a lock.
    """

    def __init__(self, runtime: Runtime[Any], lease: Lease, handler: Handler) -> None:
        self._runtime, self._lease = runtime, lease
        self._callback, self._attempts = handler.callback, handler.retry.attempts
        self.stopped = False  # once true, every task that has yet to begin is skipped
        self.outstanding = 0
        self.last_begun = 0  # about the highest serial that a worker has come to
        self._halted_keys: set[str] = set()
        self._returned: deque[Task] = deque()

    def issue(self, tasks: Sequence[Task]) -> None:
        events = [task.event for task in tasks]
        publish = self._runtime.delivery.publish
        self._runtime.lock.run(publish, iter(events), len(events), self._callbacks_for(tasks))

    def issue_fence(self, task: Task) -> None:
        publish = self._runtime.delivery.publish_fence
        self._runtime.lock.run(publish, task.event, self._callbacks_for([task]))

    def collect(self) -> Iterator[Task]:
        """Yield the tasks that have come back. Those of one key come in their order."""
        for _ in range(len(self._returned)):
            self.outstanding -= 1
            yield self._returned.popleft()

    def resume(self, key: str, behind: Collection[Task]) -> None:
        """Let a key run again after a failure, but not the tasks that were issued behind that."""
        for task in behind:
            task.withdrawn = True
        self._halted_keys.discard(key)

    def _callbacks_for(self, tasks: Sequence[Task]) -> tuple[Callback, ...]:
        self.outstanding += len(tasks)
        by_event = {id(task.event): task for task in tasks}
        return (Callback(lambda event: self._run(by_event.pop(id(event))), is_ours=True),)

    async def _run(self, task: Task) -> None:
        try:
            # Without the lease, someone else may be running this key's later events.
            if not (self._lease.is_safe and self._callback.active):
                self.stopped = True
            # `resume` withdraws tasks before it frees their key, so look in the opposite order.
            if self.stopped or task.line.key in self._halted_keys or task.withdrawn:
                return
            if task.serial > self.last_begun:
                self.last_begun = task.serial
            if (result := self._callback.function(task.event)) is not None:
                await self._runtime.caller.settle(result)
            task.finished = True
        except BaseException as error:
            self._note_failure(task, error)
            raise  # the delivery hands it to `on_error`
        finally:
            self._returned.append(task)

    def _note_failure(self, task: Task, error: BaseException) -> None:
        task.failures += 1
        if self._runtime.driver.calls.is_interruption(error):
            self.stopped = True  # it isn't the callback's fault, so it costs no attempt
        elif task.line is GAP_LINE:
            task.finished = True
        elif task.failures < self._attempts:
            task.failed = True
            self._halted_keys.add(task.line.key)
        else:
            task.finished = task.lost = True
            log.error(
                "the group %r has lost %s %s for the key %.80s: its callback failed %d time(s)",
                self._lease.group,
                type(task.event).__name__,
                task.line.id,
                task.line.key,
                task.failures,
            )
