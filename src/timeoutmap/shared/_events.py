"""How a shared map's log reaches its subscribers, streams and groups."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from .._core.durations import MILLISECOND
from .._core.errors import DataLost, InvalidCall
from .._core.events import Event, Gap, Joined, K, Removed, TimeOut, V
from .._runtime.listeners import Batch, Inbox, Listener, Subscription
from .._stores.codec import UNREADABLE, check_name, decode_key, decode_value
from .._stores.log import lines
from .._stores.protocols import Entry
from ._groups import Group, group_space
from ._service import SharedService

KINDS: dict[str, Any] = {"J": Joined, "T": TimeOut, "R": Removed}


def decode_event(id: int | None, line: str) -> Any:
    kind, key, seen, value = line.split("\t", 3)
    return KINDS[kind](decode_key(key), decode_value(value), int(seen) * MILLISECOND, id)


def refuse_gaps(callback: Callable[[Any], object], event: object) -> object:
    if isinstance(event, Gap):
        raise DataLost("timeouts may have been missed: the store lost its data, or outran us")
    return callback(event)


class SharedEvents(SharedService[Event[K, V]]):
    _lease: float
    _groups: dict[str, Group]
    _unserved: list[Listener]  # those who have had a gap, and wait for a snapshot
    _joins: list[Joined[K, V]]  # the snapshot that is being served

    def _decode(self, kinds: Collection[Any], entry: Entry) -> list[Any]:
        events = []
        unwanted = {letter for letter, kind in KINDS.items() if kind not in kinds}
        for id, line in lines(entry):
            try:
                if line[:1] not in unwanted:
                    events.append(decode_event(id, line))
            except UNREADABLE as error:
                self._report(f"can't read event {id}", error)
        return events

    def _take_in(self, entry: Entry) -> None:
        self._step(self._issue, (self._decode(self._audiences, entry),))

    def _issue(self, events: list[Any]) -> None:
        for kind, run in groupby(events, type):
            if audience := self._audiences.get(kind):
                made = list(run)
                self._publish(audience, iter(made), len(made))

    def _on_gap(self) -> bool:
        def announce() -> None:
            for subscription in self._announce_gap():
                self._dismiss(subscription)
                self._unserved.append(subscription)

        self._step(announce)
        return False

    def _tend(self, end: int, eager: bool) -> bool:
        while self._unserved:
            self._with_snapshot(self._unserved[-1], self._readmit)
            self._unserved.pop()
        if not self._audiences:
            self._cursor = None
        more = False
        for name, group in list(self._groups.items()):
            group.keep_lease(may_claim=not self._closed, eager=eager)
            decode = partial(self._decode, group.subscription._topics)
            more |= group.fetch(end, eager, decode, self._issue_to)
            if group.is_over:
                del self._groups[name]
        return more

    def _issue_to(self, events: list[Any], subscriptions: tuple[Subscription, ...]) -> None:
        if events == [Gap()]:
            self._step(self._delivery.publish_alone, (Gap(), subscriptions))
        else:
            self._step(self._delivery.publish, (iter(events), len(events), subscriptions))

    def _keep_leases(self) -> None:
        for group in self._groups.values():
            group.keep_lease(may_claim=False)

    def _let_go(self) -> None:
        for group in self._groups.values():
            group.release()

    # Listening.

    def _listen(self, listener: Listener) -> None:
        if self._may_write():
            with self._turn():
                self._send()
                self._with_snapshot(listener, self._admit)
            self._start_if_possible()

    def _with_snapshot(self, listener: Listener, admit: Callable[[Listener], None]) -> None:
        """In a turn: bring everyone to one place in the log, and let `listener` in there."""
        self._joins = []
        if listener._describe:
            snapshot = self._snapshot()
            end, self._joins = snapshot.cursor, list(self._as_joins(snapshot.rows))
        else:
            # Without a sweep, so that a new listener hears what fell due while no one polled.
            end = (self._keys.summary() or self._sweep_store()).last
        while not self._finished and self._follow(end):
            pass
        if self._cursor is None:
            self._cursor = end
        self._step(admit, (listener,))
        self._joins = []

    def _as_joins(self, rows: dict[str, tuple[int | str, str]]) -> Iterator[Joined[K, V]]:
        for key, (seen, value) in rows.items():
            try:
                yield decode_event(None, f"J\t{key}\t{seen}\t{value}")
            except UNREADABLE as error:
                self._report(f"can't read the key {key[:80]!r}", error)

    def _describe(self) -> Batch[Joined[K, V]]:
        return iter(self._joins), len(self._joins)

    def _readmit(self, listener: Listener) -> None:
        self._send_snapshot(listener)
        if listener._active and isinstance(listener, Subscription):
            self._include(listener)

    def _resume(self, inbox: Inbox[Any]) -> None:
        if not inbox._describe:
            super()._resume(inbox)
        elif self._closed:
            with self._turn():
                self._with_snapshot(inbox, self._readmit)
        else:  # the reader may be on an event loop
            self._unserved.insert(0, inbox)

    def _join_group(self, name: str, subscription: Subscription) -> None:
        check_name("group", name)
        if not self._may_write():
            return
        with self._turn():
            if (other := self._groups.get(name)) and other.subscription._active:
                raise InvalidCall(f"the group {name!r} already has a callback in this process")
            if other:
                other.release()
            self._send()
            if not (summary := self._keys.summary()):
                self._sweep_store()  # which creates the map
                summary = self._keys.summary()
            place = (summary.last, summary.total) if summary else (0, 0)
            records = self._store.records(group_space(self._name))
            group = Group(name, subscription, records, self._keys, self._lease, place)
            # This stores a new group's place, so that it misses nothing from now on.
            group.keep_lease(may_claim=True)
            if not self._driver.can_start():
                group.release()
            self._groups[name] = group
        self._start_if_possible()

    def _after_fork(self) -> None:
        super()._after_fork()
        for group in self._groups.values():
            group.forget()
