"""A group's work during one unbroken hold on its lease: reading the log, and running retries."""

from collections import deque
from collections.abc import Collection
from heapq import heappop, heappush
from itertools import count, takewhile
from typing import Any

from ..._core.durations import MILLISECOND_NS, NEVER, SECOND_NS
from ..._core.events import Gap
from ..._core.logger import log
from ..._core.retry import wait_us
from ..._runtime.runtime import Runtime
from ..._stores.log import Line, ignore, lines, read
from ..._stores.protocols import BATCH, BATCH_BYTES, Entry, StoreFull
from .._stored import StoredKeys
from .lease import Lease, Place, Progress
from .parked import ParkedEvents, Queue
from .tasks import GAP_LINE, Handler, ReadStanding, Runner, Task

_READ_AHEAD = 10_000
_SLOW_NS = SECOND_NS


class Tenure:
    """Invariant: the stored place passes an event only once that is finished, or parked.

    Most events go from the log straight to the workers, and cost no write of their own. Such an
    event is "loose" until it has finished, and the place stays before the oldest loose one.

    If an event's callback fails, or is slow, all the loose events of its key are parked: they are
    copied to a queue in the store, so that the place can move on. While a key has a queue, its
    later events go there too, which keeps them in order. The queues are always saved before the
    place, so after a crash each unfinished event is in a queue, or still ahead in the log, or both.

    A handler may ask to begin with what stands, such as the alarms of the keys that are down, when
    its group is new and after a gap. Those events are parked, so they too outlast a crash.

    Any method that takes a round trip may raise `LeaseLost`, which ends the tenure.
    """

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease: Lease, handler: Handler
    ) -> None:
        self._stored, self._lease, self._handler = stored, lease, handler
        self.runner = Runner(runtime, lease, handler)
        self._parked = ParkedEvents(stored, lease)
        self._retries = Retries(self._parked, self.runner, lease, handler)
        self._read_to = lease.progress.place
        self._loose: dict[Task, Entry] = {}  # in the log's order, each with its entry's numbers
        self._serials = count(1)
        self._slow_serial = 0  # the tasks up to this one are slow if they outlast the next check
        self._next_slow_check_ns = 0
        self._is_store_full = False
        self._unsaved_losses = 0
        self._is_new = not lease.progress.adopted_epoch  # no tenure has saved any progress yet

    def save(self, hold: bool = True) -> None:
        """Store what the workers have done, and renew the lease or give it up."""
        self._collect()
        if lost := self._unsaved_losses:  # first, so that no crash can drop an event unnoticed
            self._lease.save(self._lease.progress.with_loss(lost, self._lease.now_ms()))
            self._unsaved_losses = 0
        progress = self._progress() if self._save_parked() else self._lease.progress
        if progress != self._lease.progress or self._lease.is_due() or not hold:
            self._lease.save(progress, hold)

    @property
    def next_retry_ns(self) -> int:
        return self._retries.next_wake_ns

    def advance(self, end: int, eager: bool, closing: bool) -> bool:
        """Issue some parked events and a stretch of the log. Return whether there is more."""
        self._parked.log_end = end
        if not self._parked.is_adopted:
            for queue in self._parked.adopt_some():
                self._retries.adopt(queue)
            if not self._parked.is_adopted:
                return True
        if self._is_new and (standing := self._handler.standing):
            found = standing_before(self._read_to, self._stored, self._handler, standing)
            self._park_standing(found)
        self._is_new = False
        if (progress := self._lease.progress).adopted_epoch != progress.epoch:
            self.save()
        self._parked.delete_strays()
        more = self._read_log(end, eager)
        return self._retries.issue_some(eager, closing) or more

    # Taking tasks back.

    def _collect(self) -> None:
        failed = []
        for task in self.runner.collect():
            self._unsaved_losses += task.lost
            if task.failed:
                failed.append(task)
            elif task.finished and self._loose.pop(task, None) is None:
                self._retries.on_finished(task)
        self._park({task.line.key for task in failed if task in self._loose} | self._slow_keys())
        for task in failed:
            self._retries.on_failed(task)

    def _slow_keys(self) -> set[str]:
        """Find the loose tasks that the workers had reached a while ago.

        Each is running, or waits for its lane. Tasks that only wait for a worker are left alone,
        or a long backlog would be copied to the store for nothing.
        """
        if (now_ns := self._lease.read_clock()) < self._next_slow_check_ns:
            return set()
        serial, self._slow_serial = self._slow_serial, self.runner.last_begun
        self._next_slow_check_ns = now_ns + _SLOW_NS
        slow = takewhile(lambda task: task.serial <= serial, self._loose)
        return {task.line.key for task in slow if task.line is not GAP_LINE}

    def _park(self, keys: Collection[str]) -> None:
        if keys:
            for task in [task for task in self._loose if task.line.key in keys]:
                del self._loose[task]
                self._retries.park_issued(task)

    # Saving.

    def _save_parked(self) -> bool:
        """Return whether that worked. If not, the work goes on from memory."""
        try:
            is_saved, self._is_store_full = self._parked.save(), False
        except StoreFull as error:
            if not self._is_store_full:
                log.warning("%s; the group %r can't save its progress", error, self._lease.group)
            is_saved, self._is_store_full = False, True
        return is_saved

    def _progress(self) -> Progress:
        saved = self._lease.progress
        if self._is_new or not self._parked.is_adopted:
            return saved
        parked, retrying = self._parked.count, self._parked.retrying
        progress = saved._replace(place=self._place(), parked=parked, adopted_epoch=saved.epoch)
        return progress.with_delays(retrying, parked > retrying, self._lease.now_ms())

    def _place(self) -> Place:
        for task, entry in self._loose.items():
            if task.line.id is None:
                return Place(entry.previous, entry.total)
            return Place.before(task.line.id, entry)
        return self._read_to

    # Reading the log.

    def _read_log(self, end: int, eager: bool) -> bool:
        is_far_ahead = len(self._loose) + self._parked.unsaved >= _READ_AHEAD and not eager
        if self._read_to.cursor == end or is_far_ahead or self._has_parked_too_many():
            return False
        gap, entries, cursor, end = read(self._stored.keys, self._read_to.cursor, end)
        if gap and self._handler.standing:
            self._skip_to(self._handler.standing)
            return True
        if gap:
            self._issue_gap(entries[0].previous if entries else cursor)
        for entry in entries:
            if self._has_parked_too_many() or (entry.last > end and not gap):
                return False
            self._issue(entry)
        return cursor < end

    def _has_parked_too_many(self) -> bool:
        return self._parked.count >= self._stored.max_keys

    def _issue_gap(self, cursor: int) -> None:
        task, before = Task(GAP_LINE, 0, Gap(), serial=next(self._serials)), self._read_to
        self._loose[task] = Entry(before.cursor, cursor, before.total, "")
        self._read_to = Place(cursor, before.total)
        self.runner.issue_fence(task)

    def _issue(self, entry: Entry) -> None:
        decode, topics = self._handler.decode, self._handler.topics
        queues, next_id, tasks = self._parked.queues, self._read_to.next_id, []
        for line in lines(entry, self._stored.report_unreadable):
            if (line.id or 0) >= next_id:
                for index, event in enumerate(decode(line, topics)):
                    if line.key in queues:
                        self._retries.park(line, index)
                    elif event is not None:
                        tasks.append(Task(line, index, event, 0, next(self._serials)))
        self._loose |= dict.fromkeys(tasks, entry._replace(text=""))
        self._read_to = Place(entry.last, entry.total)
        self.runner.issue(tasks)

    # Beginning with what stands.

    def _skip_to(self, standing: ReadStanding) -> None:
        place, found = standing_at_end(self._stored, standing)
        # A queue takes only rising ids, and a rollback may have taken the log's ids back.
        id = max(place.cursor, self._read_to.cursor + 1)
        self._issue_gap(place.cursor)
        self._read_to = place
        self._park_standing([line._replace(id=id) for line in found])

    def _park_standing(self, found: list[Line]) -> None:
        self._park({line.key for line in found})  # their keys' earlier events go first
        for line in found:
            self._retries.park(line, 0)


def standing_before(
    place: Place, stored: StoredKeys, handler: Handler, standing: ReadStanding
) -> list[Line]:
    """A new group misses nothing after its place, so leave out the keys that it finds there."""
    decode, topics = handler.decode, handler.topics
    end, found = standing()
    cursor, gap, ahead = place.cursor, False, set[str]()
    while found and cursor < end and not gap:
        gap, entries, cursor, end = read(stored.keys, cursor, end)
        for entry in entries:
            ahead.update(line.key for line in lines(entry, ignore) if decode(line, topics))
    return [line for line in found if line.key not in ahead]


def standing_at_end(stored: StoredKeys, standing: ReadStanding) -> tuple[Place, list[Line]]:
    """After a gap, what stands now replaces the rest of the log, most of which is stale."""
    end, found = standing()
    last = stored.keys.tail(1, end)
    return Place(end, last[0].total if last else 0), found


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
        self._sleeping: list[tuple[int, str]] = []  # a heap of our clock's readings, and keys
        self._ready: dict[Queue, None] = {}  # those that may have events to issue, in order

    @property
    def next_wake_ns(self) -> int:
        return self._sleeping[0][0] if self._sleeping else NEVER

    def adopt(self, queue: Queue) -> None:
        if queue.failures:
            # Never more than the whole wait, in case the store's clock has been set back.
            left_ms = min(queue.retry_at_ms - self._lease.now_ms(), self._wait_ms(queue.failures))
            wake_ns = self._lease.read_clock() + left_ms * MILLISECOND_NS
            heappush(self._sleeping, (wake_ns, queue.key))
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
        retry_at_ms = self._lease.now_ms() + self._wait_ms(task.failures)
        self._parked.postpone(queue, task.failures, retry_at_ms)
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

    def _wait_ms(self, failures: int) -> int:
        return -(-wait_us(self._handler.retry, failures) // 1000)

    def _wake_some(self) -> None:
        now_ns = self._lease.read_clock()
        while self.next_wake_ns <= now_ns and len(self._ready) < BATCH:
            self._ready[self._parked.queues[heappop(self._sleeping)[1]]] = None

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
