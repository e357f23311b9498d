"""This process's copy of all the keys, which follows the log."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from .._runtime.bus import Listener
from .._runtime.runtime import Runtime
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import Line, lines, take_snapshot
from .._stores.protocols import BATCH, REMEMBERED_MS, Entry
from ..shared._reader import LogReader
from ..shared._stored import StoredKeys
from . import Announcer, News, View
from .stored_rule import SEPARATOR, Change, Known, StoredRule, revision_for

_NO_COPY = 0  # as a cursor, it is before any log, so the first read finds a gap and makes a copy


def _apply(keys: dict[str, Known], key: str, change: Change) -> None:
    if not change.head:
        keys.pop(key, None)
        return
    known = keys.get(key) or keys.setdefault(key, Known())
    known.head = change.head
    for name, value in change.parts.items():
        if value:
            known.parts[name] = value
        else:
            known.parts.pop(name, None)


class Replica:
    """Each key's state, and the view, as of one place in the log.

    Only the link's user changes it, and does so under the lock, so that anyone may read it there.
    """

    def __init__(
        self, runtime: Runtime[Any], stored: StoredKeys, rule: StoredRule, view: Callable[[], View]
    ) -> None:
        self.announcer = Announcer(runtime, view())
        self.keys: dict[str, Known] = {}
        self.to_visit: dict[str, None] = {}  # the keys that the rule has asked to run for
        self.is_moving = False
        self.withheld: dict[int, News] = {}  # what the rule keeps from this process, by log id
        self._runtime, self._stored, self._rule, self._new_view = runtime, stored, rule, view
        self._reader = LogReader(stored)
        self._reader.cursor = _NO_COPY
        self._early: list[Listener] = []  # who want a snapshot, and came before there was a copy

    @property
    def cursor(self) -> int:
        return self._reader.cursor or _NO_COPY

    @property
    def exists(self) -> bool:
        return self._reader.cursor != _NO_COPY

    def admit(self, listener: Listener) -> None:
        """A step: add a listener to the bus."""
        if listener.initial and not self.exists:
            self._early.append(listener)
        view = self.announcer.view
        snapshot = view.describe(listener.topics, self._seen_ns) if listener.initial else None
        self._runtime.bus.add(listener, snapshot)

    def follow(self, end: int | None, meanwhile: Callable[[], object]) -> bool:
        """Move on by one stretch of the log, to `end` at most. Return whether there is more."""
        try:
            self.is_moving = True
            rebuild = partial(self._rebuild, meanwhile)
            if not self.exists:
                rebuild()
                return False
            return self._reader.follow(end, self._take_in, rebuild)
        finally:
            self.is_moving = False

    def report_loss(self, key: str, error: Exception) -> News:
        """Tell `on_error` that a key's state is lost. Return the news that takes it out of view."""
        self._stored.report_unreadable(key, error)
        with suppress(*UNREADABLE):
            return self._runtime.lock.run(self.announcer.view.correct, decode_key(key), []) or []
        return []

    def _seen_ns(self, key: Hashable) -> int:
        return self._rule.seen_ns(self.keys[encode_key(key)])

    def _take_in(self, entry: Entry) -> None:
        for line in lines(entry, self._stored.report_unreadable):
            try:
                self._runtime.lock.run(self._take, line, Change.decode(line.value))
            except Exception as error:
                self._stored.report_unreadable(line.id or line.key, error)
                self._runtime.lock.run(self._correct_view, line.key)

    def _correct_view(self, key: str) -> None:
        """A line's news was lost, so tell the listeners how the key's state differs from before."""
        history: list[Any] = []
        with suppress(*UNREADABLE):
            history = self._rule.history(decode_key(key), self.keys[key])
        with suppress(*UNREADABLE):  # a key that can't be decoded has never been in the view
            self.announcer.announce(self.announcer.view.correct(decode_key(key), history), False)
        self.to_visit[key] = None  # if its state is unreadable too, the writer gives it up

    def _take(self, line: Line, change: Change) -> None:
        _apply(self.keys, key := line.key, change)
        if change.note:
            logged, timed_out = self._rule.news(
                decode_key(key), change.note, self.keys.get(key), line.id
            )
            news, has_inputs = self._rule.observe(key, change, logged)
            if len(news) < len(logged):
                self._withhold(line.id or 0, [each for each in logged if each not in news])
            self.announcer.announce(news, timed_out)
            if has_inputs:
                self.to_visit[key] = None
        if key == self._rule.shared_key:
            self.to_visit |= dict.fromkeys(self._rule.affected(self.keys))

    def _withhold(self, id: int, news: News) -> None:
        """Keep news for the groups, which read the log after us. Ids follow the store's clock."""
        self.withheld[id] = news
        while (oldest := next(iter(self.withheld))) < id - REMEMBERED_MS * 1000:
            del self.withheld[oldest]

    def _rebuild(self, meanwhile: Callable[[], object]) -> bool:
        cursor, keys = self._snapshot(meanwhile)
        while self._upgrade(keys):
            cursor, keys = self._snapshot(meanwhile)
        view = self._new_view()
        for place, (key, known) in enumerate(list(keys.items())):
            try:
                for event in self._rule.history(decode_key(key), known) if known.head else ():
                    view.apply(event)
            except UNREADABLE as error:
                self._stored.report_unreadable(key, error)
                self.to_visit[key] = None  # the writer mends it, or gives it up
            if place % BATCH == 0:
                meanwhile()

        def replace() -> None:
            if self.exists:
                self.to_visit |= dict.fromkeys(self._rule.recover(self.keys))
            waiting = self._runtime.bus.announce_gap() if self.exists else self._early
            self.announcer.view, self.keys, self._reader.cursor = view, keys, cursor
            self.to_visit |= dict.fromkeys(self._rule.affected(keys))
            self._early = []
            for listener in waiting:
                self.admit(listener)

        self._runtime.lock.run(replace)
        return True

    def _snapshot(self, meanwhile: Callable[[], object]) -> tuple[int, dict[str, Known]]:
        def scan(position: str) -> str:
            rows, position = self._stored.keys.values(position)
            for row_key, value in rows:
                key, is_part, name = row_key.partition(SEPARATOR)
                known = keys.get(key) or keys.setdefault(key, Known())
                if is_part:
                    known.parts[name] = value
                else:
                    known.head = value
            return position

        def apply(line: Line) -> None:
            try:
                _apply(keys, line.key, Change.decode(line.value))
            except UNREADABLE as error:
                self._stored.report_unreadable(line.id or line.key, error)

        cursor = None
        while cursor is None:
            keys: dict[str, Known] = {}
            start = self._stored.steps.sweep().last
            cursor = take_snapshot(self._stored.keys, start, scan, apply, meanwhile)
        return cursor, keys

    def _upgrade(self, keys: dict[str, Known]) -> bool:
        """Rewrite the states of format 1, and return whether there were any."""
        revisions = []
        for key, known in list(keys.items()):
            if known.head.startswith("{"):
                try:
                    update = self._rule.upgrade(known.head)
                    revisions.append(
                        revision_for(self._rule, key, known.head, "", update, "upgraded")
                    )
                except UNREADABLE as error:
                    self._stored.report_unreadable(key, error)
        for start in range(0, len(revisions), BATCH // 10):
            self._stored.steps.revise(revisions[start : start + BATCH // 10])
        return bool(revisions)
