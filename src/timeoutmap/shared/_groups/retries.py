"""When parked events run."""

from collections import deque
from heapq import heappop, heappush

from ..._core.retry import wait_us
from ..._stores.log import Line
from ..._stores.protocols import BATCH, BATCH_BYTES
from .lease import Lease
from .parked import ParkedEvents, Queue
from .tasks import GAP_LINE, Handler, Runner, Task

_MOST_PER_KEY = 100
_MOST_KEYS = 10_000


class Retries:
    """Issues the front of each parked queue, and moves the queue on as its tasks come back.

    A queue whose first event has failed sleeps until its time, and then that event is issued alone.
    Any other queue has several events issued at once, or it might never catch up with its key.
    A round looks only at queues that have woken or changed, so sleeping ones cost nothing.
    """

    def __init__(
        self, parked: ParkedEvents, runner: Runner, lease: Lease, handler: Handler
    ) -> None:
        self._parked, self._runner, self._lease, self._handler = parked, runner, lease, handler
        self._issued: dict[Queue, deque[Task]] = {}  # the tasks of each queue's first events
        self._sleeping: list[tuple[int, str]] = []  # a heap of times and keys
        self._ready: dict[Queue, None] = {}  # those that may have events to issue, in order

    def adopt(self, queue: Queue) -> None:
        if queue.failures:
            heappush(self._sleeping, (queue.retry_at_ms, queue.key))
        else:
            self._ready[queue] = None

    def park(self, line: Line, index: int) -> None:
        """Park an event that has not been issued."""
        if not (queue := self._parked.add(line, index)).failures:
            self._ready[queue] = None

    def park_issued(self, task: Task) -> None:
        """Park an event that the workers have already. It keeps its place in their lane."""
        self._issued.setdefault(self._parked.add(task.line, task.index), deque()).append(task)

    def on_finished(self, task: Task) -> None:
        task.event = None
        self._move_on(self._parked.queues[task.line.key])

    def on_failed(self, task: Task) -> None:
        queue = self._parked.queues[task.line.key]
        self._runner.resume(queue.key, self._issued.pop(queue))
        self._ready.pop(queue, None)
        wait_ms = -(-wait_us(self._handler.retry, task.failures) // 1000)
        self._parked.postpone(queue, task.failures, self._lease.now_ms() + wait_ms)
        self.adopt(queue)

    def issue_some(self, eager: bool, closing: bool) -> bool:
        """Issue one read's worth of the events that may run. Return whether there are more."""
        if not closing:
            self._wake_some()
        if eager:  # a flush waits for the events behind a callback that is only slow
            self._ready |= {queue: None for queue in self._issued if self._unissued(queue, eager)}
        wanted, served = self._choose(eager)
        tasks = list(map(self._as_task, self._parked.read(wanted)))
        for queue in served:
            del self._ready[queue]
        for (queue, _), task in zip(wanted, tasks, strict=True):
            task.failures = queue.failures
            self._issued.setdefault(queue, deque()).append(task)
        self._runner.issue([task for task in tasks if task.event is not None])
        for queue in dict(wanted):
            self._move_on(queue)
        return bool(wanted and self._ready)

    def _wake_some(self) -> None:
        now_ms, sleeping = self._lease.now_ms(), self._sleeping
        while sleeping and sleeping[0][0] <= now_ms and len(self._ready) < BATCH:
            self._ready[self._parked.queues[heappop(sleeping)[1]]] = None

    def _choose(self, eager: bool) -> tuple[list[tuple[Queue, int]], list[Queue]]:
        """Return the events to read next, and the queues that then have no more to issue."""
        wanted: list[tuple[Queue, int]] = []
        served: list[Queue] = []
        size = 0
        if eager or len(self._issued) < _MOST_KEYS:
            for queue in self._ready:
                for number in self._unissued(queue, eager):
                    if len(wanted) == BATCH or size >= BATCH_BYTES:
                        return wanted, served
                    wanted.append((queue, number))
                    size += queue.largest
                served.append(queue)
        return wanted, served

    def _unissued(self, queue: Queue, eager: bool) -> range:
        """Return the numbers of the events that a queue may issue now."""
        if queue.failures:
            most = 1
        elif eager:
            most = len(queue)
        else:
            most = min(BATCH_BYTES // queue.largest + 1, _MOST_PER_KEY, len(queue))
        return range(queue.first + len(self._issued.get(queue, ())), queue.first + most)

    def _as_task(self, found: tuple[Line, int] | None) -> Task:
        """An event that is lost, or that this callback doesn't hear, gives an empty task."""
        if found is None:
            return Task(GAP_LINE, 0, None)
        line, index = found
        events = self._handler.decode(line, self._handler.topics)
        return Task(line, index, events[index] if index < len(events) else None)

    def _move_on(self, queue: Queue) -> None:
        tasks = self._issued[queue]
        while tasks and tasks[0].event is None:
            tasks.popleft()
            self._parked.finish_first(queue)
            self._ready[queue] = None
        if not tasks:
            del self._issued[queue]
        if not queue:
            del self._ready[queue]
