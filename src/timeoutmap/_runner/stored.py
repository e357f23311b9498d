"""A rule's states in a store: inputs go there, and a local copy follows the log."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from .._core.durations import Duration
from .._core.errors import StoreUnavailable
from .._core.stats import Stats
from .._runtime import process
from .._runtime.bus import Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import Blocking, run_to_end
from .._sharing.reader import LogReader
from .._sharing.source import StoreSource
from .._sharing.stored import StoredKeys
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import lines
from .._stores.protocols import Entry, Terms
from .announcer import Announcer
from .protocols import Change, Input, StoredRule, View

R = TypeVar("R")

_NO_COPY = 0  # as a cursor, it is before any log, so the first read finds a gap and makes a copy


class Replica:
    """The view, and each key's details, as of a place in the log. It is a `Feed`."""

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, rule: StoredRule, view: Callable[[], View]
    ) -> None:
        self.announcer = Announcer(runtime, view())
        self.details: dict[Hashable, Any] = {}
        self._runtime, self._stored, self._rule, self._new_view = runtime, stored, rule, view
        self._reader = LogReader(stored)
        self._reader.cursor = _NO_COPY
        self._early: list[Listener] = []  # who want a snapshot, and came before there was a copy

    @property
    def exists(self) -> bool:
        return self._reader.cursor != _NO_COPY

    def open(self) -> None:
        if not self.exists:
            self._rebuild()

    def listen(self, listener: Listener) -> None:
        self._runtime.lock.run(self._admit, listener)

    def follow(self, end: int) -> bool:
        return self._reader.follow(end, self._take_in, self._rebuild)

    def tend(self, end: int, eager: bool) -> bool:
        return False

    def meanwhile(self) -> None:
        self._stored.send(is_nested=True)

    def keep_leases(self) -> None:
        pass

    def release(self) -> None:
        pass

    def end(self) -> None:
        pass

    def after_fork(self) -> None:
        pass

    def _admit(self, listener: Listener) -> None:
        if listener.initial and not self.exists:
            self._early.append(listener)
        snapshot = self.announcer.view.describe(listener.topics) if listener.initial else None
        self._runtime.bus.add(listener, snapshot)

    def _take_in(self, entry: Entry) -> None:
        for line in lines(entry, self._stored.report_unreadable):
            try:
                key = decode_key(line.key)
                self._runtime.lock.run(self._apply, key, self._rule.latest(key, line.value))
            except UNREADABLE as error:
                self._stored.report_unreadable(line.id or line.key, error)

    def _apply(self, key: Hashable, change: Change) -> None:
        if change.details:
            self.details[key] = change.details
        else:
            self.details.pop(key, None)
        self.announcer.announce(change.news, change.timed_out)

    def _rebuild(self) -> bool:
        snapshot, view, details = self._stored.snapshot(self.meanwhile), self._new_view(), {}
        for line in snapshot.lines.values():
            try:
                change = self._rule.history(key := decode_key(line.key), line.value)
            except UNREADABLE as error:
                self._stored.report_unreadable(line.key, error)
                continue
            if change.details:
                details[key] = change.details
            for event, _ in change.news:
                view.apply(event)

        def replace() -> None:
            waiting = self._runtime.bus.announce_gap() if self.exists else self._early
            self.announcer.view, self.details, self._reader.cursor = view, details, snapshot.cursor
            self._early = []
            for listener in waiting:
                self._admit(listener)

        self._runtime.lock.run(replace)
        return True


class StoredRunner:
    """Writes are buffered, and reads come from the replica."""

    def __init__(
        self,
        runtime: Runtime[Any],
        rule: StoredRule,
        view: Callable[[], View],
        *,
        store: object,
        name: str,
        terms: Terms,
        key_name: str,
        shortest_ns: int,
        frequency: Duration | None,
        max_keys: int,
    ) -> None:
        self._runtime, self._rule, self._key_name = runtime, rule, key_name
        self._stored = StoredKeys(runtime, store, name, terms, shortest_ns, max_keys, rule.writes)
        self._replica = Replica(runtime, self._stored, rule, view)
        self._source = StoreSource(runtime, self._stored, self._replica, frequency)
        self._stored.link.start()  # a process that only reads needs a current copy too

    @property
    def view(self) -> View:
        return self._replica.announcer.view

    def write(self, key: Hashable, input: Input) -> None:
        text, write = encode_key(key, self._key_name), self._rule.encode_input(input)
        if self._runtime.prepare_write():
            self._stored.outbox.add(text, write)

    heartbeat = write

    def read(self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        runtime, link = self._runtime, self._stored.link
        process.notice_fork()
        if not (runtime.closed or link.is_started):  # in a forked child
            link.start()
            if runtime.driver_name != "asyncio":  # a loop can't wait, and has the copy in a moment
                with suppress(StoreUnavailable):
                    run_to_end(self._source.catch_up(Blocking()))
        if not self._replica.exists:
            raise StoreUnavailable(f"{link.store.label} has not answered yet")
        return runtime.lock.read(answer)

    def read_details(self, key: Hashable, answer: Callable[[Any], R]) -> R:
        return self.read(None, lambda: answer(self._replica.details.get(key)))

    def fetch(self, key: Hashable) -> str | None:
        """Return a key's state from the store itself."""
        _, _, rows = self._stored.ask(self._stored.keys.get, [encode_key(key, self._key_name)])
        return rows[0].value if rows else None

    def sweep(self) -> int:
        before = self._replica.announcer.timeouts
        self._runtime.sweep()
        return self._replica.announcer.timeouts - before

    def stats(self) -> Stats:
        return self.read(None, lambda: self._replica.announcer.stats(stalls=0))
