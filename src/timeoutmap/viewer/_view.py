"""The view itself: it checks what is asked, and finds the map or the jobs that are meant."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Self

from .._core.errors import DataLost, InvalidValue, brief, one_of
from .._core.logger import log
from .._stores import StoreAddress, open_store
from .._stores.codec import UNREADABLE, check_name, decode_key, encode_key
from .._stores.protocols import NoSuchFile, Record, Records, Store, StoreMissing, Summary
from ..schedule import Job
from ..schedule._stored.records import SPACE
from ..shared._groups import group_space, read_progress, retrying_keys
from ._jobs import FoundJob, find_jobs, ids_by_state, job_page
from ._keys import MapReader, Search, as_time, bad_position, key_page, reader_for
from ._log import LogSifter, event_page, mark_returns, own_page
from ._outages import find_outages
from ._records import (
    JOB_STATES,
    LONG_CALL_SECONDS,
    TROUBLE_KINDS,
    EventInfo,
    EventPage,
    GroupInfo,
    JobInfo,
    JobPage,
    JobSetInfo,
    KeyPage,
    KeyStory,
    MapInfo,
    OutageInfo,
    Overview,
    Trouble,
)


class StoreView:
    """A read-only view of a store, given as for `SharedTimeoutMap` or `Scheduler`.

    Each call takes short steps, and raises `StoreUnavailable` in an outage. So it does for a SQLite
    file, until that exists. A `search` finds what contains it, whatever its case. A `position` is
    the `next` of the page before, which had the same other arguments.
    """

    def __init__(self, store: StoreAddress) -> None:
        self._opened: Store | None = None
        self._sifter = LogSifter()
        self.label: str
        """Names the store, without any password."""
        try:
            self._opened = open_store(store, create=False)
            self.label = self._opened.label
        except NoSuchFile as error:
            self.label = error.label

    def overview(self) -> Overview:
        """Return the trouble in the whole store, and the counts of each map and set of jobs."""
        overview = Overview(datetime.now(UTC), [], [], [])
        for name in self.map_names():
            if reader := self._find(name):
                overview.maps.append(info := self._map_info(name, reader))
                overview.trouble.extend(_map_trouble(self._store, info, reader))
        for name in self.job_sets():
            found = find_jobs(self._job_records(name))
            ids = ids_by_state(found)
            counts = {state: len(ids[state]) for state in ids}
            overview.job_sets.append(JobSetInfo(name, len(found), counts))
            overview.trouble.extend(_job_trouble(name, ids))
        overview.trouble.sort(key=_urgency)
        return overview

    # Maps, presences and watchdogs.

    def map_names(self) -> list[str]:
        """Return the names of the maps, presences and watchdogs included."""
        return sorted(self._store.names()[0])

    def map(self, name: str) -> MapInfo | None:
        """Return a map's settings, counts and groups, or `None` if there is no such map."""
        reader = self._find(name)
        return self._map_info(name, reader) if reader else None

    def maps(self) -> list[MapInfo]:
        """Return what `map` does, for each."""
        return [found for name in self.map_names() if (found := self.map(name))]

    def trouble(self, name: str) -> list[Trouble]:
        """Return one map's part of the overview's trouble, without reading the rest."""
        reader = self._reader(name)
        trouble = _map_trouble(self._store, self._map_info(name, reader), reader)
        return sorted(trouble, key=_urgency)

    def keys(
        self, name: str, search: str = "", position: str = "", limit: int = 50, *, status: str = ""
    ) -> KeyPage:
        """Return about `limit` keys. `status` is one of the names in the map's `counts`.

        Without it, this gives a map's present keys; a presence's users, the offline last; or a
        watchdog's keys, the worst first. One call looks at 100,000 keys at most, so a page may be
        short and still not the last. A key that equals `search` leads the first.
        """
        reader = self._reader(name)
        status = status and one_of("status", status, reader.statuses + reader.uncounted)
        _check_page(position, limit)
        return key_page(reader, Search(search), status, position, limit)

    def log(
        self, name: str, search: str = "", position: str = "", limit: int = 50, *, event: str = ""
    ) -> EventPage:
        """Return about `limit` events, newest first, as far back as the log goes.

        `event="timeout"` gives the keys that have timed out of a map. As with `keys`, a page may be
        short and still not the last.
        """
        reader = self._reader(name)
        event = event and one_of("event", event, reader.events)
        _check_page(position, limit)
        page = event_page(reader.keys, reader.summary, Search(search), event, position, limit)
        return EventPage(mark_returns(reader.keys, page.events), page.next)

    def events(self, name: str, limit: int = 10) -> list[EventInfo]:
        """Return a map's latest events, newest first."""
        return self.log(name, limit=limit).events[:limit] if limit and self._find(name) else []

    def outages(self, name: str, key: object, limit: int | None = None) -> list[OutageInfo]:
        """Return the outages of a watchdog's key, newest first, as far back as the log goes."""
        reader = self._reader(name)
        if (kind := reader.summary.terms.kind) != "watchdog":
            raise InvalidValue(f"{name!r} is a {kind}, and only a watchdog's keys have outages")
        own = self._sifter.of_key(name, reader, stored := encode_key(key))
        return list(islice(find_outages(reader, stored, own), limit))

    def story(self, name: str, key: object, position: str = "", limit: int = 50) -> KeyStory:
        """Return how one key stands, about `limit` of its events, and its latest outages."""
        reader, stored = self._reader(name), encode_key(key)
        _check_page(position, limit)
        states = reader.describe([stored], "") or reader.describe([stored], "overdue")
        own = self._sifter.of_key(name, reader, stored)
        page = own_page(own, reader.summary, position, limit)
        is_watched = reader.summary.terms.kind == "watchdog"
        outages = list(islice(find_outages(reader, stored, own), 100)) if is_watched else []
        state, events = next(iter(states), None), mark_returns(reader.keys, page.events)
        return KeyStory(key, state, events, page.next, outages, reader.settings(stored))

    # Jobs.

    def job_sets(self) -> list[str]:
        """Return the `name` of each scheduler that has used the store."""
        spaces = self._store.names()[1]
        return [space.removeprefix(SPACE) for space in spaces if space.startswith(SPACE)]

    def job_page(
        self,
        name: str = "default",
        search: str = "",
        position: str = "",
        limit: int = 50,
        *,
        state: str = "",
    ) -> JobPage:
        """Return a set's jobs whose id or task contains `search`, and that are in `state`."""
        state = state and one_of("state", state, JOB_STATES)
        _check_page(position, limit)
        return job_page(find_jobs(self._job_records(name), search), state, position, limit)

    def job(self, name: str, id: str) -> JobInfo | None:
        """Return one job of a set, or `None` if there is no such job."""
        now_ms, found = self._job_records(name).get([check_name("id", id)])
        return FoundJob(found[0], now_ms * 1000).info() if found else None

    def jobs(self, name: str = "default", search: str = "", limit: int | None = None) -> list[Job]:
        """Return the readable jobs as a scheduler would, but with their errors masked."""
        jobs = []
        for found in find_jobs(self._job_records(name), search)[:limit]:
            try:
                jobs.append(found.masked_job())
            except DataLost as error:
                log.warning("%s", error)
        return jobs

    def close(self) -> None:
        """Let go of the connections."""
        if self._opened:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def _store(self) -> Store:
        if self._opened is None:
            try:
                self._opened = open_store(self.label, create=False)
            except NoSuchFile as error:
                raise StoreMissing(str(error)) from None
        return self._opened

    def _job_records(self, name: str) -> Records:
        return self._store.records(SPACE + check_name("name", name))

    def _find(self, name: str) -> MapReader | None:
        keys = self._store.keys(check_name("name", name), None)
        summary = keys.summary()
        return reader_for(keys, summary) if summary else None

    def _reader(self, name: str) -> MapReader:
        if reader := self._find(name):
            return reader
        raise no_such_map(self, name)

    def _map_info(self, name: str, reader: MapReader) -> MapInfo:
        summary = reader.summary
        return MapInfo(
            name,
            summary.terms.kind,
            summary.terms.pauses,
            reader.size(),
            summary.joins,
            summary.timeouts,
            summary.removals,
            summary.stalls,
            self._groups(name, summary),
            reader.counts(),
            reader.stopped_since(),
            reader.overdue_since(),
            reader.feed_lost_since(),
        )

    def _groups(self, name: str, summary: Summary) -> tuple[GroupInfo, ...]:
        records = self._store.records(group_space(name))
        by_name: dict[str, Record] = {}
        position = None
        while position != "":
            groups, position = records.scan(position or "")
            by_name |= {each.id: each for each in groups}  # Redis may repeat one
        return tuple(_group_info(by_name[group], summary) for group in sorted(by_name))


# The command and the page share the next four. They are no methods, since users would see those.


def no_such_map(view: StoreView, name: str, wanted: str = "map") -> InvalidValue:
    """Return the error for a name that isn't stored. It lists some that are."""
    others = filter(None, map(view.map, view.map_names()[:10]))
    listed = ", ".join(f"the {each.kind} {each.name!r}" for each in others) or "none"
    return InvalidValue(f"{view.label} has no {wanted} {name!r}; it has {listed}")


def check_job_set(view: StoreView, name: str) -> None:
    """Refuse a name that no scheduler has used, which the view itself takes for an empty set."""
    names = view.job_sets()
    if name not in (*names, "default"):
        listed = ", ".join(map(repr, names[:10])) or "none"
        raise InvalidValue(f"{view.label} has no set of jobs {brief(name)}; it has {listed}")


def jobs_with_params(view: StoreView, name: str) -> list[tuple[JobInfo, object]]:
    """Return all of a set's jobs, each with its masked params, which a `JobInfo` never holds."""
    found = find_jobs(view._job_records(name))  # noqa: SLF001
    return [(job.info(), job.masked_params()) for job in found]


def still_gone(view: StoreView, name: str, search: str, limit: int) -> list[EventInfo]:
    """Return the latest timeouts of a map's keys that haven't been back since."""
    reader = view._reader(name)  # noqa: SLF001
    gone = view._sifter.still_gone(name, reader, Search(search))  # noqa: SLF001
    return own_page(gone, reader.summary, "", limit).events


def _group_info(record: Record, summary: Summary) -> GroupInfo:
    progress, now_ms = read_progress(record), summary.wall
    active, lost = (record.wake or 0) > now_ms, progress.recently_lost(now_ms)
    is_slow = active and 0 < progress.slow_since_ms < now_ms - LONG_CALL_SECONDS * 1000
    return GroupInfo(
        record.id,
        max(summary.total - progress.place.total, 0) + progress.parked,
        active,
        progress.retrying,
        as_time(progress.slow_since_ms) if is_slow else None,
        lost,
        as_time(progress.last_lost_ms) if lost else None,
    )


def _urgency(trouble: Trouble) -> int:
    return TROUBLE_KINDS.index(trouble.kind)


def _check_page(position: str, limit: int) -> None:
    if limit < 1:
        raise InvalidValue(f"limit must be at least 1, not {limit}")
    # A database's driver would refuse these with an error of its own.
    if any(each == "\0" or "\ud800" <= each <= "\udfff" for each in position):
        raise bad_position(position)


# What needs attention, and the words for it.

_EXAMPLES = 5
_JOB_WORDS = {
    "stuck": "stuck in a run",
    "failing": "failing",
    "overdue": "overdue, unclaimed",
    "unreadable": "unreadable",
}


def _are(count: int, noun: str) -> str:
    return f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"


def _examples(reader: MapReader, status: str) -> tuple[Any, ...]:
    return tuple(each.key for each in key_page(reader, Search(""), status, "", _EXAMPLES).keys)


def _map_trouble(store: Store, info: MapInfo, reader: MapReader) -> Iterator[Trouble]:
    name = info.name
    if info.feed_lost_since:
        message = "The feed is lost: no key at all is heard"
        yield Trouble("feed_lost", name, message, 1, since=info.feed_lost_since)
    for status in "down", "late":
        if count := info.counts.get(status):
            message = f"{_are(count, 'key')} {status}"
            yield Trouble(status, name, message, count, _examples(reader, status))
    if (since := info.overdue_since) and (count := info.counts.get("overdue")):
        message = f"{_are(count, 'key')} overdue, as nothing polls"
        yield Trouble("overdue", name, message, count, _examples(reader, "overdue"), since)
    # Without keys, nothing that is shown could be out of date.
    if info.stopped_since and info.keys:
        message = f"Nothing polls this {info.kind}, so its time has stopped"
        yield Trouble("stopped", name, message, info.keys, since=info.stopped_since)
    elif info.overdue_since and info.keys and "overdue" not in info.counts:
        message = f"Nothing polls this {info.kind}, so its events aren't issued"
        yield Trouble("unpolled", name, message, info.keys, since=info.overdue_since)
    if reader.summary.is_pausing and info.keys:
        message = f"The time of this {info.kind} keeps stopping, so its alarms come late"
        yield Trouble("pausing", name, message, info.keys)
    for group in info.groups:
        yield from _group_trouble(store, name, group)


def _group_trouble(store: Store, name: str, group: GroupInfo) -> Iterator[Trouble]:
    if group.lost:
        message = f"{_are(group.lost, 'event')} lost, and won't be tried again"
        yield Trouble("lost", name, message, group.lost, (), group.last_lost, group.name)
    if not group.active:
        message = (
            f"No process handles this group, and {_are(group.lag, 'event')} waiting. "
            "If it is retired, delete it with `timeoutmap groups remove`"
        )
        yield Trouble("no_handler", name, message, group.lag, group=group.name)
    if group.retrying:
        message = f"{_are(group.retrying, 'event')} waiting for a retry"
        examples: tuple[Any, ...] = ()
        with suppress(*UNREADABLE):
            examples = tuple(map(decode_key, retrying_keys(store, name, group.name)[:_EXAMPLES]))
        yield Trouble("retrying", name, message, group.retrying, examples, group=group.name)
    if group.slow_since:
        message = f"The callback is slow or hangs, and {_are(group.lag, 'event')} waiting"
        yield Trouble("slow", name, message, group.lag, (), group.slow_since, group.name)


def _job_trouble(name: str, ids_by_state: dict[str, list[str]]) -> Iterator[Trouble]:
    for state, words in _JOB_WORDS.items():
        if ids := ids_by_state[state]:
            message = f"{_are(len(ids), 'job')} {words}"
            yield Trouble(f"jobs_{state}", name, message, len(ids), tuple(ids[:_EXAMPLES]))
