"""The events that a group has set aside in the store: a queue for each key."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import compress
from operator import not_

from ..._stores.codec import UNREADABLE, dumps
from ..._stores.log import Line
from ..._stores.protocols import BATCH, BATCH_BYTES, Record, Records, Store, Swap
from .._stored import StoredKeys
from .lease import Lease, LeaseLost


@dataclass(eq=False, slots=True)
class Queue:
    """One key's parked events, which are numbered from `first` up to but not including `end`."""

    key: str
    token: str = field(default_factory=lambda: secrets.token_hex(8))  # begins its events' ids
    first: int = 0
    end: int = 0
    last_id: int = 0  # the log id and the index of the latest event to be added
    last_index: int = 0
    largest: int = 1  # the length of its longest event, so that reads can be kept small
    failures: int = 0  # of the first event
    retry_at_ms: int = 0

    def __len__(self) -> int:
        return self.end - self.first

    def event_id(self, number: int) -> str:
        return f"{self.token}:{number}"


class ParkedEvents:
    """Holds each queue's small record in memory. The events themselves are only in the store.

    Changes gather until `save`, which writes new events, then the queues that point to them, and
    then deletes finished events. So a crash leaves no queue with a hole. At worst it leaves events
    that no queue points to, and `delete_strays` finds those.

    A swap covers only one record, so it can't check the lease, and a former holder's write may
    land at any time. Epochs deal with that. Every record's `task` is its writer's epoch, and no one
    replaces a record of a later epoch. Before a new holder runs anything, it adopts the queues by
    writing each again, so that older swaps no longer fit. It then notes its epoch in the group's
    record. A queue of an earlier epoch that turns up after that is void: its writer couldn't move
    the cursor either, so the new holder had those events from the log.
    """

    def __init__(self, stored: StoredKeys, lease: Lease) -> None:
        self.queues: dict[str, Queue] = {}
        self.count = 0
        self.retrying = 0  # how many of those are in a queue whose first event has failed
        self.log_end = 0  # the log's last id, as of the last poll
        self._stored, self._lease, self._epoch = stored, lease, lease.progress.epoch
        spaces = parked_spaces(stored.name, lease.group)
        self._queue_records, self._event_records = map(stored.link.store.records, spaces)
        self._versions: dict[str, str] = {}  # of the stored queues, by key
        self._changed_keys: set[str] = set()
        self._new_bodies: dict[str, str] = {}  # by the event's id
        self._finished_ids: set[str] = set()
        self._read_versions: dict[str, str] = {}  # of the events that are being run
        self._adopt_from: str | None = ""  # the scans' positions, which are `None` at the end
        self._strays_from: str | None = ""

    @property
    def is_adopted(self) -> bool:
        return self._adopt_from is None

    @property
    def unsaved(self) -> int:
        """How many events have yet to reach the store."""
        return len(self._new_bodies)

    # Changes.

    def add(self, line: Line, index: int) -> Queue:
        """Put an event at the end of its key's queue, unless that has had it already."""
        assert line.id is not None
        if (queue := self.queues.get(line.key)) is None:
            queue = self.queues[line.key] = Queue(line.key)
        # After a crash, the log is read again from a place that may be before some parked events.
        # But an id beyond the log's end is from before a loss of data, and can't be compared.
        if (line.id, index) > (queue.last_id, queue.last_index) or queue.last_id > self.log_end:
            body = "\t".join(map(str, (index, *line)))
            self._new_bodies[queue.event_id(queue.end)] = body
            queue.end += 1
            queue.last_id, queue.last_index = line.id, index
            queue.largest = max(queue.largest, len(body))
            self.count += 1
            self.retrying += bool(queue.failures)
            self._changed_keys.add(line.key)
        return queue

    def finish_first(self, queue: Queue) -> None:
        self._new_bodies.pop(id := queue.event_id(queue.first), None)
        self._finished_ids.add(id)
        self.retrying -= len(queue) if queue.failures else 0
        queue.first += 1
        queue.failures = queue.retry_at_ms = 0
        self.count -= 1
        self._changed_keys.add(queue.key)
        if not queue:
            del self.queues[queue.key]

    def postpone(self, queue: Queue, failures: int, retry_at_ms: int) -> None:
        self.retrying += 0 if queue.failures else len(queue)
        queue.failures, queue.retry_at_ms = failures, retry_at_ms
        self._changed_keys.add(queue.key)

    # Round trips.

    def read(self, wanted: Sequence[tuple[Queue, int]]) -> list[tuple[Line, int] | None]:
        """Return the line and index of some numbered events. One that is lost is reported."""
        ids = [queue.event_id(number) for queue, number in wanted]
        bodies = {id: self._new_bodies[id] for id in ids if id in self._new_bodies}
        if others := [id for id in ids if id not in bodies]:
            for record in self._event_records.get(others)[1]:
                bodies[record.id], self._read_versions[record.id] = record.body, record.version
        if len(bodies) < len(ids):
            # A new holder may have finished them, which is no loss. If so, this raises.
            self._lease.save(self._lease.progress)
        found: list[tuple[Line, int] | None] = []
        for id, (queue, _) in zip(ids, wanted, strict=True):
            try:
                index, line_id, kind, key, seen_ms, value = bodies[id].split("\t", 5)
                found.append((Line(int(line_id), kind, key, int(seen_ms), value), int(index)))
            except UNREADABLE as error:
                self._stored.report_unreadable(queue.key, error)
                found.append(None)
        return found

    def save(self) -> bool:
        """Store the changes, and return whether the queues in the store are now as ours.

        If not, or if this raises, what is left of the changes waits for the next call.
        """
        # An epoch writes an event only once, so the epoch can be the event's version as well.
        epoch = str(self._epoch)
        bodies = self._new_bodies.items()
        added = [Swap(id, "", Record(id, epoch, None, epoch, body)) for id, body in bodies]
        for swap in self._write(self._event_records, added):
            del self._new_bodies[swap.id]
        if self._new_bodies:
            return False
        keys = {_digest(key): key for key in self._changed_keys}
        changed = [
            Swap(id, self._versions.get(key, ""), self._as_record(self.queues.get(key)))
            for id, key in keys.items()
        ]
        for id, _, record in self._write(self._queue_records, changed):
            self._changed_keys.remove(keys[id])
            if record:
                self._versions[keys[id]] = record.version
            else:
                self._versions.pop(keys[id], None)
        if self._changed_keys:
            return False
        finished = [Swap(id, self._read_versions.get(id, epoch), None) for id in self._finished_ids]
        for swap in self._write(self._event_records, finished):
            self._finished_ids.remove(swap.id)
            self._read_versions.pop(swap.id, None)
        return True

    def adopt_some(self) -> list[Queue]:
        """Take over a page of the stored queues, and return those."""
        assert self._adopt_from is not None
        records, position = self._queue_records.scan(self._adopt_from)
        # A scan may give a record twice.
        found = {record.id: (record, self._as_queue(record)) for record in records}.values()
        swaps = [Swap(old.id, old.version, self._as_record(queue)) for old, queue in found]
        if swaps and not all(self._queue_records.swap(swaps)):
            raise LeaseLost  # or a former holder's write has landed; either way, begin again
        adopted = []
        for (_, queue), (_, _, record) in zip(found, swaps, strict=True):
            if queue and record:
                self._versions[queue.key] = record.version
                if self.queues.setdefault(queue.key, queue) is queue:
                    self.count += len(queue)
                    self.retrying += len(queue) if queue.failures else 0
                    adopted.append(queue)
        self._adopt_from = position or None
        return adopted

    def delete_strays(self) -> None:
        """Delete a page of what crashes left behind. With no queue stored, that is every event."""
        if self._strays_from is not None and not (self.queues or self._changed_keys):
            records, position = self._event_records.scan(self._strays_from)
            if swaps := [Swap(r.id, r.version, None) for r in records if _epoch(r) < self._epoch]:
                self._event_records.swap(swaps)
            self._strays_from = position or None

    def _write(self, records: Records, swaps: Iterable[Swap]) -> Iterator[Swap]:
        """Yield the swaps that take effect. Raise `LeaseLost` if a later epoch is in the way."""
        for batch in _batches(swaps):
            self._lease.renew_if_due()
            done = records.swap(batch)
            yield from compress(batch, done)
            # What is in the way may be a former holder's, or ours from a call that raised. A record
            # that refuses the second swap too is locked, and waits for the next save.
            again = [
                swap._replace(expected=self._version_of(records, swap.id))
                for swap in compress(batch, map(not_, done))
            ]
            yield from compress(again, records.swap(again) if again else ())

    def _version_of(self, records: Records, id: str) -> str:
        self._lease.renew_if_due()
        found = records.get([id])[1]
        if found and _epoch(found[0]) > self._epoch:
            raise LeaseLost
        return found[0].version if found else ""

    def _as_record(self, queue: Queue | None) -> Record | None:
        if queue is None:
            return None
        body = dumps([getattr(queue, each.name) for each in fields(queue)])
        return Record(_digest(queue.key), secrets.token_hex(8), None, str(self._epoch), body)

    def _as_queue(self, record: Record) -> Queue | None:
        """Return a stored queue, or `None` if it is void or unreadable."""
        if _epoch(record) > self._epoch:
            raise LeaseLost
        try:
            queue = Queue(*json.loads(record.body))
            return queue if queue and _epoch(record) >= self._lease.progress.adopted_epoch else None
        except UNREADABLE as error:
            self._stored.report_unreadable(record.id, error)
            return None


def retrying_keys(store: Store, name: str, group: str) -> list[str]:
    """Return some of the keys that a group is to try again, still encoded."""
    records, _ = store.records(parked_spaces(name, group)[0]).scan("")
    queues = (Queue(*json.loads(record.body)) for record in records)
    return sorted({queue.key for queue in queues if queue.failures})


def parked_spaces(name: str, group: str) -> tuple[str, str]:
    """Return the spaces of a group's queues, and of the events in them."""
    suffix = f"{name}:{_digest(group)}"
    return f"queues:{suffix}", f"parked:{suffix}"


def _epoch(record: Record) -> int:
    return int(record.task)


def _digest(text: str) -> str:
    """Shorten a key or a name, which may be too long for an id."""
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _batches(swaps: Iterable[Swap]) -> Iterator[list[Swap]]:
    batch: list[Swap] = []
    size = 0
    for swap in swaps:
        batch.append(swap)
        size += len(swap.new.body) if swap.new else 0
        if len(batch) == BATCH or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
