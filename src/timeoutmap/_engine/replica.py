"""This process's copy of all the keys, which follows the log."""

from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import partial
from math import ceil
from typing import Any

from .._core.durations import SECOND_NS, nanoseconds
from .._runtime.listeners import Listener
from .._runtime.runtime import Runtime
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import CHANGED, Line, is_lost, lines, take_snapshot
from .._stores.protocols import BATCH, REMEMBERED_MS, Entry, Keys
from ..shared._feed import Feed
from ..shared._stored import StoredKeys
from . import Announcer, News, Setup, View
from .stored_rule import SEPARATOR, Change, Known, StoredRule, revision_for


def _apply(keys: dict[str, Known], key: str, change: Change) -> dict[str, str]:
    """Return the parts that the change deletes."""
    if not change.head:
        return keys.pop(key, Known()).parts
    known, ended = keys.get(key) or keys.setdefault(key, Known()), {}
    known.head = change.head
    for name, value in change.parts.items():
        if value:
            known.parts[name] = value
        elif name in known.parts:
            ended[name] = known.parts.pop(name)
    return ended


KnownAt = Callable[[Line, Collection[Hashable], "Replica", Keys], Known | None]
"""Returns the state against which a group with some topics decodes a line, if not the copy's."""


class Replica:
    """The `LogReader` of a rule: each key's state, and the view, as of one place in the log.

    It changes only on the link and under the lock, so that anyone may read it under the lock.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        stored: StoredKeys,
        rule: StoredRule,
        make_view: Callable[[], View],
        setup: Setup,
        known_at: KnownAt | None,
    ) -> None:
        lease_seconds = nanoseconds("lease", setup.lease) / SECOND_NS
        self.feed = Feed(runtime, stored, self._events_for_group, lease_seconds, setup.retry)
        self.announcer = Announcer(runtime, make_view())
        self.keys: dict[str, Known] = {}
        self.to_run: dict[str, None] = {}  # the keys that need a run, though no timer is due
        self.affected: dict[str, None] = {}  # those for which any process's run will do
        self.is_moving = False  # then it may be halfway through an entry, and no run can rely on it
        self._runtime, self._stored, self._rule = runtime, stored, rule
        self._make_view, self._known_at = make_view, known_at
        self._withheld: dict[int, News] = {}  # what the rule keeps from this process, by log id
        self._unread: dict[str, str] = {}  # our own changes that we have yet to find in the log
        self._early: list[Listener] = []  # who want a snapshot, and came before there was a copy

    @property
    def cursor(self) -> int:
        return self.feed.cursor or 0

    @property
    def exists(self) -> bool:
        return bool(self.feed.cursor)

    def note_stored(self, key: str, line: str) -> None:
        """Hear that a run of the rule stands, and what it has logged, if anything."""
        self.to_run.pop(key, None)
        self.affected.pop(key, None)
        if line:
            self._unread[key] = line

    # The `LogReader` protocol.

    def open(self) -> None:
        if not self.exists:
            self.follow(None)
        self._stored.adopt_terms()

    def listen(self, listener: Listener) -> None:
        self._runtime.lock.run(self._admit, listener)

    def follow(self, end: int | None, *, is_sending: bool = False) -> bool:
        """Without an `end`, go as far as the log does. In the middle of a send, begin no other."""
        rebuild = partial(self._rebuild, (lambda: None) if is_sending else self.feed.meanwhile)
        try:
            self.is_moving = True
            if not self.exists:
                rebuild()
                return False
            if self.feed.follow(None if self._unread else end, self._take_in, rebuild):
                return True
            # A rollback to our very place leaves no gap. It shows only in that we have read the
            # whole log, and haven't found a change that the store had confirmed.
            if self._unread:
                rebuild(has_lost_data=True)
            return False
        finally:
            self.is_moving = False

    def tend(self, end: int, eager: bool) -> bool:
        # Only the copy finds out which events this process skips, so no group may pass it.
        return self.feed.groups.tend(min(end, self.cursor), eager)

    def sweeps_owed(self) -> int:
        # Other processes share the affected keys, so no caller need wait for them all.
        return ceil(len(self.to_run) / BATCH) or min(len(self.affected), 1)

    def after_fork(self) -> None:
        self.to_run.clear()
        self.affected.clear()
        self.is_moving = False
        self.feed.groups.after_fork()
        self._rule.after_fork()

    # Telling listeners.

    def _admit(self, listener: Listener) -> None:
        if listener.initial and not self.exists:
            self._early.append(listener)

        def detail_of(key: Hashable) -> Any:
            text = self._rule.shared_key if key is None else encode_key(key)
            return self._rule.snapshot_detail(key, self.keys[text])

        view = self.announcer.view
        snapshot = view.describe(listener.topics, detail_of) if listener.initial else None
        self._runtime.bus.add(listener, snapshot)

    def _events_for_group(self, line: Line, topics: Collection[Hashable]) -> list[Any]:
        """An event that is withheld leaves a `None`, so that the others keep their places."""
        try:
            if not (note := Change.decode(line.value).note):
                return []
            known = self.keys.get(line.key)
            if self._known_at:
                known = self._known_at(line, topics, self, self._stored.keys)
            news, _ = self._rule.news(decode_key(line.key), note, known, line.id)
        except UNREADABLE as error:
            self._stored.report_unreadable(line.id or line.key, error)
            return []
        withheld = self._withheld.get(line.id or 0, ())
        return [
            None if (event, heard) in withheld else event
            for event, heard in news
            if any(topic in topics for topic in heard)
        ]

    def standing(self, restate: Callable[[str, Known], str]) -> tuple[int, list[Line]]:
        """Return the log's end, and a line for each key of which `restate` has a note there."""
        while self.follow(None):
            self.feed.meanwhile()
        return self.cursor, [
            Line(self.cursor, CHANGED, key, 0, Change("", note, {}).encode())
            for key, known in self.keys.items()
            if (note := restate(key, known))
        ]

    def report_loss(self, key: str, error: Exception) -> News:
        """Tell `on_error` that a key's state is lost. Return the news that takes it out of view."""
        self._stored.report_unreadable(key, error)
        with suppress(*UNREADABLE):
            return self._runtime.lock.run(self.announcer.view.correct, decode_key(key), []) or []
        return []

    # Following the log.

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
        try:
            if known := self.keys.get(key):
                history = self._rule.history(decode_key(key), known)
        except UNREADABLE:
            self.to_run[key] = None  # the writer mends it, or gives it up
        with suppress(*UNREADABLE):  # a key that can't be decoded has never been in the view
            news = self.announcer.view.correct(decode_key(key), history)
            self.announcer.announce(news, timed_out=False)

    def _take(self, line: Line, change: Change) -> None:
        ended = _apply(self.keys, key := line.key, change)
        self._unread.pop(key, None)
        if change.note:
            logged, timed_out = self._rule.news(
                decode_key(key), change.note, self.keys.get(key), line.id
            )
            news, has_inputs = self._rule.observe(key, change, ended, logged)
            if len(news) < len(logged):
                self._withhold(line.id or 0, [each for each in logged if each not in news])
            self.announcer.announce(news, timed_out)
            self.affected.pop(key, None)  # if this run came too early, `has_inputs` says so
            if has_inputs:
                self.to_run[key] = None
        if key == self._rule.shared_key:
            self.affected |= dict.fromkeys(self._rule.affected(self.keys))

    def _withhold(self, id: int, news: News) -> None:
        """Keep news for the groups, which read the log after us. Ids follow the store's clock."""
        self._withheld[id] = news
        while (oldest := next(iter(self._withheld))) < id - REMEMBERED_MS * 1000:
            del self._withheld[oldest]

    # Making a copy.

    def _rebuild(self, meanwhile: Callable[[], object], has_lost_data: bool = False) -> bool:
        """Copy the store afresh. Return `True`, which tells the feed that its cursor has moved."""
        cursor, keys = self._snapshot(meanwhile)
        while self._upgrade(keys):
            cursor, keys = self._snapshot(meanwhile)
        view = self._make_view()
        for place, (key, known) in enumerate(list(keys.items())):
            try:
                for event in self._rule.history(decode_key(key), known) if known.head else ():
                    view.apply(event)
            except UNREADABLE as error:
                self._stored.report_unreadable(key, error)
                self.to_run[key] = None  # the writer mends it, or gives it up
            if place % BATCH == 0:
                meanwhile()
        has_lost_data |= self.exists and is_lost(self._stored.keys, self.cursor)

        def replace() -> None:
            waiting = self._early
            if self.exists:  # then the log had a gap
                while self._unread:
                    key, line = self._unread.popitem()
                    _apply(self.keys, key, Change.decode(line))
                self.to_run |= dict.fromkeys(self._rule.recover(self.keys, has_lost_data))
                waiting = [*self._runtime.bus.announce_gap()]
            self.announcer.view, self.keys, self.feed.cursor = view, keys, cursor
            self.affected |= dict.fromkeys(self._rule.affected(keys))
            self._early = []
            for listener in waiting:
                self._admit(listener)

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
            if known.is_of_format_1:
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
