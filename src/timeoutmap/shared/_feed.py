"""How a shared map's log reaches its subscribers, streams and groups."""

from collections.abc import Collection, Hashable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

from .._core.durations import MILLISECOND_NS
from .._core.events import Joined, Removed, TimeOut
from .._core.retry import Retry
from .._runtime.bus import Inbox, Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import weakly
from .._stores.codec import UNREADABLE, decode_key, decode_value
from .._stores.log import JOINED, REMOVED, TIMED_OUT, Line, lines, take_snapshot
from .._stores.protocols import BATCH, Entry
from ._admissions import Admissions
from ._groups import Groups
from ._reader import LogReader
from ._stored import StoredKeys

KINDS: dict[str, Any] = {JOINED: Joined, TIMED_OUT: TimeOut, REMOVED: Removed}


def _decode(stored: StoredKeys, line: Line, kinds: Collection[Hashable]) -> list[Any]:
    if line.kind in KINDS and KINDS[line.kind] not in kinds:
        return []
    id, kind, key, seen_ms, value = line
    try:
        return [KINDS[kind](decode_key(key), decode_value(value), seen_ms * MILLISECOND_NS, id)]
    except UNREADABLE as error:
        stored.report_unreadable(id or key, error)
        return []


class MapFeed:
    """It keeps no copy of the map, so a listener that wants a snapshot gets one from the store."""

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease_seconds: float, retry: Retry
    ) -> None:
        self._runtime, self._bus, self._stored = runtime, runtime.bus, stored
        self._reader = LogReader(stored)
        self._groups = Groups(runtime, stored, lease_seconds, partial(_decode, stored), retry)
        self._unserved: list[Listener] = []  # those who have had a gap, and wait for a snapshot
        self.admissions = Admissions(runtime, stored, self._groups)

    def snapshot(self) -> tuple[int, list[Any]]:
        """Return a place in the log, and a `Joined` for each key that is present there."""
        present: dict[str, Line] = {}

        def scan(position: str) -> str:
            _, rows, position = self._stored.keys.scan(position, BATCH)
            present.update(
                {row.key: Line(None, JOINED, row.key, row.seen, row.value) for row in rows}
            )
            return position

        def apply(line: Line) -> None:
            if line.kind == JOINED:  # the scan's row is the fresher one, if it is of this stay
                present.setdefault(line.key, line._replace(id=None))
            else:
                present.pop(line.key, None)

        cursor = None
        while cursor is None:
            present.clear()
            start = self._stored.sweep_all(self.meanwhile)[1]
            cursor = take_snapshot(self._stored.keys, start, scan, apply, self.meanwhile)
        return cursor, self._as_events(present.values(), [Joined])

    # The `Feed` protocol.

    def open(self) -> None:
        self._stored.log_end()

    def listen(self, listener: Listener) -> None:
        if isinstance(listener, Inbox) and listener.overrun and not self._runtime.closed:
            self._unserved.insert(0, listener)  # its reader may be on an event loop
        else:
            self.admissions.let_in(listener, partial(weakly(self._admit), listener))

    def follow(self, end: int) -> bool:
        return self._reader.follow(end, self._take_in, self._on_gap)

    def tend(self, end: int, eager: bool) -> bool:
        while self._unserved:
            self._admit(self._unserved[-1])
            self._unserved.pop()
        if not self._bus.audiences:
            self._reader.cursor = None
        return self._groups.tend(end, eager)

    def finish_sending(self) -> None:
        pass

    def has_work(self) -> bool:
        return False

    def meanwhile(self) -> None:
        self._stored.send(is_nested=True)
        self.keep_leases()

    def keep_leases(self) -> None:
        self._groups.keep_leases()

    def release(self) -> None:
        self._groups.release()

    def end(self) -> None:
        self.admissions.end()
        for listener in self._unserved:
            if isinstance(listener, Inbox):
                listener.end()

    def after_fork(self) -> None:
        self._groups.after_fork()

    def _admit(self, listener: Listener) -> None:
        """Bring everyone to one place in the log, and let a listener in there."""
        # Without a snapshot there is no sweep, so that it hears what fell due while no one polled.
        end, joins = self.snapshot() if listener.initial else (self._stored.log_end()[0], [])
        while self._bus.audiences and self.follow(end):
            pass
        if self._reader.cursor is None or not self._bus.audiences:
            self._reader.cursor = end
        self._runtime.lock.run(self._bus.add, listener, (iter(joins), len(joins)))

    def _take_in(self, entry: Entry) -> None:
        found = lines(entry, self._stored.report_unreadable)
        self._runtime.lock.run(self._issue, self._as_events(found, self._bus.audiences))

    def _as_events(self, found: Iterable[Line], kinds: Collection[Hashable]) -> list[Any]:
        return [event for line in found for event in _decode(self._stored, line, kinds)]

    def _issue(self, events: list[Any]) -> None:
        for kind, run in groupby(events, type):
            if audience := self._bus.audiences.get(kind):
                made = list(run)
                self._bus.publish(audience, iter(made), len(made))

    def _on_gap(self) -> bool:
        self._runtime.lock.run(self._announce_gap)
        return False

    def _announce_gap(self) -> None:
        for callback in self._bus.announce_gap():
            self._bus.discard(callback)
            self._unserved.append(callback)
