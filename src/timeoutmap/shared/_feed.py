"""How a stored map's log reaches its subscribers, streams and groups."""

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from itertools import groupby
from typing import Any
from weakref import WeakValueDictionary

from .._core.durations import MILLISECOND_NS
from .._core.errors import InvalidCall
from .._core.events import Joined, Removed, TimeOut
from .._core.retry import Retry
from .._runtime.listeners import Callback, Inbox, Listener, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import weakly
from .._runtime.windows import Gathering
from .._stores.codec import UNREADABLE, check_name, decode_key, decode_value
from .._stores.log import JOINED, REMOVED, TIMED_OUT, Line, lines, read, take_snapshot
from .._stores.protocols import BATCH, Entry
from ._groups import Groups
from ._groups.tasks import Decode, ReadStanding
from ._stored import StoredKeys

KINDS: dict[str, Any] = {JOINED: Joined, TIMED_OUT: TimeOut, REMOVED: Removed}


class Feed:
    """This process's place in a log, its groups, and the listeners who wait to be let in.

    It is the same for every kind of map. What the lines mean is the business of a `LogReader`,
    and of the `decode` that it gives for the groups. Any thread may `let_in` and `join_group`. The
    rest runs on the link.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        stored: StoredKeys,
        decode: Decode,
        lease_seconds: float,
        retry: Retry,
    ) -> None:
        self.cursor: int | None = None  # `None` while no one needs the log
        self.groups = Groups(runtime, stored, lease_seconds, decode, retry)
        self.lease_seconds = lease_seconds
        self.unserved: list[Listener] = []  # those who have had a gap, and wait for a snapshot
        self._runtime, self._stored = runtime, stored
        self._held: list[Listener] = []  # those who came on an event loop, and aren't in yet
        # A cancelled callback may hold the public object, which the link must never keep alive.
        self._members = WeakValueDictionary[str, Callback]()

    def follow(
        self, end: int | None, take_in: Callable[[Entry], object], on_gap: Callable[[], bool]
    ) -> bool:
        """Read one stretch of the log, to any `end` at most. Return whether there is more.

        `on_gap` deals with a hole in the log, and returns whether it has moved the cursor itself.
        """
        if self.cursor is None or self.cursor == end:
            return False
        gap, entries, cursor, end = read(self._stored.keys, self.cursor, end)
        if gap and on_gap():
            return False
        for entry in entries:
            if entry.last > end and not gap:
                return False
            take_in(entry)
            self.cursor = entry.last
        self.cursor = cursor
        return cursor < end

    def meanwhile(self) -> None:
        """Do what can't wait for the end of other long work: send heartbeats, and keep leases."""
        self._stored.send(is_nested=True)
        self.groups.keep_leases()

    def let_in(self, listener: Listener, admit: Callable[[], object]) -> None:
        """Have the link run `admit`, which must not hold the public object."""
        runtime, stored = self._runtime, self._stored
        if not runtime.driver.on_loop():
            stored.ask(admit)
            return
        # The loop can't wait for the store. Our later writes do, so that the listener hears them.
        self._held.append(listener)
        runtime.lock.run(partial(runtime.keep_alive, listened=True))
        stored.outbox.hold_for(partial(weakly(self._admit_held), listener, admit))
        stored.link.wake()

    def join_group(
        self,
        name: str,
        callback: Callback,
        standing: ReadStanding | None = None,
        gathering: Gathering | None = None,
    ) -> Subscription:
        runtime = self._runtime
        check_name("group", name)
        if (other := self._members.get(name)) and other.active:
            raise InvalidCall(f"the group {name!r} already has a callback in this process")
        if runtime.may_write():
            join = partial(weakly(self.groups.join), name, callback, standing, gathering)
            self.let_in(callback, join)
            self._members[name] = callback
            runtime.start_if_possible()
        return Subscription(runtime.canceller(callback))

    def end(self) -> None:
        """End the streams that will now never be let in."""
        for listener in [*self._held, *self.unserved]:
            if isinstance(listener, Inbox):
                listener.end()

    def _admit_held(self, listener: Listener, admit: Callable[[], object]) -> None:
        admit()
        self._held.remove(listener)
        listened = bool(self._held or any(each.active for each in list(self._members.values())))
        self._runtime.lock.run(partial(self._runtime.keep_alive, listened=listened))


def _decode(stored: StoredKeys, line: Line, kinds: Collection[Hashable]) -> list[Any]:
    if line.kind in KINDS and KINDS[line.kind] not in kinds:
        return []
    id, kind, key, seen_ms, value = line
    try:
        return [KINDS[kind](decode_key(key), decode_value(value), seen_ms * MILLISECOND_NS, id)]
    except UNREADABLE as error:
        stored.report_unreadable(id or key, error)
        return []


class MapLog:
    """The `LogReader` of a shared map. It keeps no copy, so each snapshot comes from the store."""

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, lease_seconds: float, retry: Retry
    ) -> None:
        self.feed = Feed(runtime, stored, partial(_decode, stored), lease_seconds, retry)
        self._runtime, self._bus, self._stored = runtime, runtime.bus, stored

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
            start = self._stored.sweep_all(self.feed.meanwhile)[1].last
            cursor = take_snapshot(self._stored.keys, start, scan, apply, self.feed.meanwhile)
        return cursor, self._as_events(present.values(), [Joined])

    # The `LogReader` protocol.

    def open(self) -> None:
        self._stored.log_end()

    def listen(self, listener: Listener) -> None:
        if isinstance(listener, Inbox) and listener.overrun and not self._runtime.closed:
            self.feed.unserved.insert(0, listener)  # its reader may be on an event loop
        else:
            self.feed.let_in(listener, partial(weakly(self._admit), listener))

    def follow(self, end: int) -> bool:
        return self.feed.follow(end, self._take_in, self._on_gap)

    def tend(self, end: int, eager: bool) -> bool:
        while self.feed.unserved:
            self._admit(self.feed.unserved[-1])
            self.feed.unserved.pop()
        if not self._bus.audiences:
            self.feed.cursor = None
        return self.feed.groups.tend(end, eager)

    def sweeps_owed(self) -> int:
        return 0

    def after_fork(self) -> None:
        self.feed.groups.after_fork()

    def _admit(self, listener: Listener) -> None:
        """Bring everyone to one place in the log, and let a listener in there."""
        # Without a snapshot there is no sweep, so that it hears what fell due while no one polled.
        end, joins = self.snapshot() if listener.initial else (self._stored.log_end()[0], [])
        while self._bus.audiences and self.follow(end):
            pass
        if self.feed.cursor is None or not self._bus.audiences:
            self.feed.cursor = end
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
            self.feed.unserved.append(callback)
