"""Look into a store. Looking creates nothing, runs no job, and moves no map's time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, Self

from ._core.durations import MILLISECOND_NS, to_datetime
from ._core.errors import DataLost, InvalidValue
from ._core.logger import log
from ._core.stats import Stats
from ._runner.stored.protocols import SEPARATOR, Change, Known
from ._sharing.groups import count_parked, group_space, read_place
from ._stores import StoreAddress, open_store
from ._stores.codec import UNREADABLE, check_name, decode_key, encode_key
from ._stores.log import JOINED, REMOVED, TIMED_OUT, ignore, lines
from ._stores.protocols import BATCH, Keys, Row, Summary
from .presence._stored.layout import head_in
from .schedule import Job
from .schedule._stored import SPACE, StoredJobs, decode
from .watchdog._stored import layout as watchdog_layout

__all__ = ["EventInfo", "GroupInfo", "KeyInfo", "KeyPage", "MapInfo", "StoreView"]

_MOST_SEARCHED = 10_000
_EVENTS = {JOINED: "joined", TIMED_OUT: "timeout", REMOVED: "removed"}


@dataclass(frozen=True, slots=True)
class GroupInfo:
    """A named group of a shared map."""

    name: str
    lag: int
    """How many logged events it has yet to finish, including those that wait for a retry."""
    active: bool
    """Whether a process holds its lease."""


@dataclass(frozen=True, slots=True)
class MapInfo:
    """A stored map. For the `kind` "presence", the keys are the users who are remembered."""

    name: str
    kind: str
    pauses: str
    keys: int
    joins: int
    timeouts: int
    removals: int
    stalls: int
    groups: tuple[GroupInfo, ...]

    def stats(self) -> Stats:
        """Return the counts, with the greatest lag of a group as the backlog."""
        lag = max((group.lag for group in self.groups), default=0)
        return Stats(self.keys, self.joins, self.timeouts, self.removals, lag, 0, self.stalls)


@dataclass(frozen=True, slots=True)
class KeyInfo:
    """A present key. A user of a presence has a `status` in place of the seconds `remaining`."""

    key: Any
    last_seen: datetime
    remaining: float | None
    status: str | None = None


@dataclass(frozen=True, slots=True)
class KeyPage:
    """Some keys. Pass `next` as the `position` for more; it is "" after the last page."""

    keys: list[KeyInfo]
    next: str


@dataclass(frozen=True, slots=True)
class EventInfo:
    """A logged event, without its value."""

    event: str
    key: Any
    time: datetime


class StoreView:
    """A read-only view of a store, given as for `SharedTimeoutMap` or `Scheduler`.

    Each call takes a few short round trips, and raises `StoreUnavailable` in an outage.
    """

    def __init__(self, store: StoreAddress) -> None:
        self._store = open_store(store, create=False)
        self.label = self._store.label
        """Names the store, without any password."""

    def map_names(self) -> list[str]:
        """Return the names of the maps, presences included."""
        return self._store.names()[0]

    def map(self, name: str) -> MapInfo | None:
        """Return a map's settings, counts and groups, or `None` if there is no such map."""
        if (found := self._keys(name).summary()) is None:
            return None
        records = self._store.records(group_space(name))
        groups = tuple(
            GroupInfo(
                each.id,
                max(found.total - read_place(each).total, 0) + count_parked(each),
                (each.wake or 0) > found.wall,
            )
            for each in sorted(records.scan("")[0])
        )
        counts = (
            sum(found.tags.values()) if found.tags else found.live,
            found.joins,
            found.timeouts,
            found.removals,
            found.stalls,
        )
        return MapInfo(name, *found.terms, *counts, groups)

    def maps(self) -> list[MapInfo]:
        """Return what `map` does, for each."""
        return [found for name in self.map_names() if (found := self.map(name))]

    def keys(self, name: str, search: str = "", position: str = "", limit: int = 50) -> KeyPage:
        """Return about `limit` present keys that contain `search`, whatever its case.

        One call looks at 10,000 keys at most, so a page may be short and still not the last.
        A key that equals `search` is always on the first.
        """
        keys = self._keys(name)
        summary, wanted, found = self._summary(keys, name), search.strip(), {}
        if wanted and not position:
            with suppress(InvalidValue):
                as_number = [wanted] * wanted.removeprefix("-").isdecimal() * wanted.isascii()
                found = {row.key: row for row in keys.get([encode_key(wanted), *as_number])[2]}
        looked, size = 0, limit
        while True:
            _, rows, position = keys.scan(position, size)
            found |= {
                row.key: row
                for row in rows
                if SEPARATOR not in row.key
                and row.deadline >= summary.now
                and wanted.casefold() in _searched(row.key)
            }
            looked, size = looked + size, min(2 * size, BATCH)
            if not position or len(found) >= limit or looked >= _MOST_SEARCHED:
                break
        shown = (_key_info(row, summary) for row in found.values() if row.deadline >= summary.now)
        return KeyPage([each for each in shown if each], position)

    def events(self, name: str, limit: int = 10) -> list[EventInfo]:
        """Return a map's latest events, newest first."""
        return list(islice(self._events(self._keys(name), limit), limit))

    def job_sets(self) -> list[str]:
        """Return the `name` of each scheduler that has used the store."""
        spaces = self._store.names()[1]
        return [space.removeprefix(SPACE) for space in spaces if space.startswith(SPACE)]

    def jobs(self, name: str = "default", search: str = "", limit: int | None = None) -> list[Job]:
        """Return a set's jobs whose id or task contains `search`, in the order of their ids."""
        stored = StoredJobs(self._store.records(SPACE + check_name("name", name)), None)
        wanted, jobs = search.strip().casefold(), []
        found = {
            r.id: (now, r) for now, r in stored.scan() if wanted in f"{r.id}\0{r.task}".casefold()
        }
        for id in sorted(found)[:limit]:
            try:
                jobs.append(Job(id, decode(found[id][1]), found[id][0], lambda _: False))
            except DataLost as error:
                log.warning("%s", error)
        return jobs

    def job(self, id: str, name: str = "default") -> Job | None:
        """Return one job of a set, or `None`."""
        stored = StoredJobs(self._store.records(SPACE + check_name("name", name)), None)
        now_us, state = stored.get(check_name("id", id))
        return Job(id, state, now_us, lambda _: False) if state else None

    def close(self) -> None:
        """Let go of the connections."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _keys(self, name: str) -> Keys:
        return self._store.keys(check_name("name", name), None)

    def _summary(self, keys: Keys, name: str) -> Summary:
        if summary := keys.summary():
            return summary
        others = ", ".join(map(repr, self.map_names()[:10])) or "none"
        raise InvalidValue(f"{self.label} has no map {name!r}; it has {others}")

    def _events(self, keys: Keys, limit: int) -> Iterator[EventInfo]:
        for entry in keys.tail(limit):
            time = to_datetime(entry.last * 1000)  # ids start from the clock, in microseconds
            for _, kind, key, _, value in reversed(list(lines(entry, ignore))):
                with suppress(*UNREADABLE):
                    for word in [_EVENTS[kind]] if kind in _EVENTS else _statuses_logged(value):
                        yield EventInfo(word, decode_key(key), time)


def _statuses_logged(text: str) -> list[str]:
    if text.startswith("{"):
        return [head_in(text).status]
    note = json.loads(Change.decode(text).note or "[]")
    if note and isinstance(note[0], dict):  # a watchdog's
        return [item["event"].lower() for item in reversed(note) if item["group"] is None]
    return [item[1] for item in reversed(note[0] if note else []) if item[0] == "S"]


def _searched(key: str) -> str:
    with suppress(*UNREADABLE):
        return (str(decode_key(key)) if "\\" in key else key.replace('"', "")).casefold()
    return ""


def _key_info(row: Row, summary: Summary) -> KeyInfo | None:
    with suppress(*UNREADABLE):
        key = decode_key(row.key)
        if summary.terms.kind == "map":
            left = (row.deadline - summary.now) / 1000
            return KeyInfo(key, to_datetime(row.seen * MILLISECOND_NS), left)
        if summary.terms.kind == "watchdog":
            watch, _ = watchdog_layout.decode(Known(row.value).state)
            seen = to_datetime(watch.seen or watch.since)
            return None if key is None else KeyInfo(key, seen, None, watch.health)
        head = head_in(row.value)
        if head.seen is not None:
            return KeyInfo(key, to_datetime(head.seen * MILLISECOND_NS), None, head.status)
    return None
