"""A map's log, read from its end."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from math import inf
from typing import NamedTuple

from .._core.durations import MICROSECOND_NS, MILLISECOND_NS, to_datetime
from .._core.masking import masked
from .._engine.stored_rule import Change
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import CHANGED, JOINED, REMOVED, TIMED_OUT, Line, ignore, lines
from .._stores.protocols import BATCH, Entry, Keys, Summary
from ..presence._stored.layout import Note, head_in
from ._keys import MapReader, Search, as_time, read_numbers
from ._records import EventInfo, EventPage

_WORDS = {JOINED: "joined", TIMED_OUT: "timeout", REMOVED: "removed"}
_KINDS = {word: kind for kind, word in _WORDS.items()}
_FEED_WORDS = {"FeedLost": "feed_lost", "FeedRestored": "feed_restored"}
_MOST_ENTRIES = 100_000
_ANSWERS_KEPT = 16
_MOST_GONE = 1000


class Logged(NamedTuple):
    """A line, and the id of its entry."""

    entry_id: int
    line: Line

    def time(self, summary: Summary) -> datetime:
        if self.line.kind == CHANGED:
            return to_datetime(self.line.seen_ms * MILLISECOND_NS)
        # A map's line has only its key's last heartbeat. But ids start from the map's clock, which
        # is the wall clock unless that was set back.
        ahead_ms = summary.clock_us // 1000 - summary.wall
        return to_datetime((self.entry_id - ahead_ms * 1000) * MICROSECOND_NS)

    @property
    def position(self) -> str:
        """Where a page that begins with this line starts."""
        return f"{self.entry_id}.{(self.line.id or 0) + 1}"


def event_page(
    keys: Keys, summary: Summary, search: Search, event: str, position: str, limit: int
) -> EventPage:
    """A position is the id of the entry to go on from, and of the first of its lines to skip."""
    last, before = read_numbers(position) if position else (summary.last, summary.last + 1)
    is_plain = summary.terms.kind == "map"
    counts = {"joined": summary.joins, "timeout": summary.timeouts, "removed": summary.removals}
    # A plain map counts its events of each kind. Once we have found as many as it has ever had, the
    # rest of the log needn't be read.
    most = counts.get(event, 0) if is_plain and event else inf
    found: list[EventInfo] = []
    for number, entry in enumerate(_entries_from(keys, last)):
        if len(found) >= most:
            break
        if number == _MOST_ENTRIES:
            return EventPage(found, f"{entry.last}.{entry.last + 1}")
        for logged in _lines_of(entry, _KINDS.get(event, "") if is_plain else ""):
            if (logged.line.id or 0) >= before or not search.matches(logged.line.key):
                continue
            if new := [e for e in _event_infos(logged, summary) if event in ("", e.event)]:
                if len(found) >= limit:
                    return EventPage(found, logged.position)
                found += new
    return EventPage(found, "")


def mark_returns(keys: Keys, events: list[EventInfo]) -> list[EventInfo]:
    """Return the events, with each timeout saying whether its key is in the map again."""
    timed_out = {encode_key(each.key) for each in events if each.event == "timeout"}
    rows = keys.get(list(timed_out))[2] if timed_out else []
    back = {decode_key(row.key) for row in rows}
    return [replace(e, back=True) if e.event == "timeout" and e.key in back else e for e in events]


def own_page(own: list[Logged], summary: Summary, position: str, limit: int) -> EventPage:
    """Return a page of the events in some lines that a `LogSifter` has found."""
    before = read_numbers(position)[1] if position else inf
    found: list[EventInfo] = []
    for logged in own:
        if (logged.line.id or 0) < before and (new := _event_infos(logged, summary)):
            if len(found) >= limit:
                return EventPage(found, logged.position)
            found += new
    return EventPage(found, "")


class LogSifter:
    """Answers the questions that may take the whole log, which a page asks every few seconds.

    So it keeps the lines that it found for the last few, and reads back only to where it began
    then. No id is ever used twice, so a log that has been lost since is simply read to its start.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[int, list[Logged]]] = {}

    def of_key(self, name: str, reader: MapReader, stored_key: str) -> list[Logged]:
        """Return one key's lines, newest first."""
        question = "key", name, stored_key
        own = list(self._read(question, reader, lambda entry: lines_about(entry, stored_key)))
        self._keep(question, reader, own)
        return own

    def still_gone(self, name: str, reader: MapReader, search: Search) -> list[Logged]:
        """Return the latest timeouts of the keys that have had no event since, newest first."""
        question = "gone", name, search.wanted
        latest = _first_of_each_key(self._read(question, reader, _lines_of))
        matches = (e for e in latest if e.line.kind == TIMED_OUT and search.matches(e.line.key))
        gone = list(islice(matches, _MOST_GONE))
        if len(gone) < _MOST_GONE:  # if we stopped short, these can't stand in for the log
            self._keep(question, reader, gone)
        return gone

    def _read(
        self, question: Hashable, reader: MapReader, lines_in: Callable[[Entry], Iterable[Logged]]
    ) -> Iterator[Logged]:
        """Yield the lines that are new, and then those that were kept, if the log has them yet."""
        read_to, kept = self._kept.get(question, (None, []))
        for entry in _entries_from(reader.keys, reader.summary.last):
            if entry.last == read_to:
                while kept and not reader.keys.tail(1, kept[-1].entry_id):  # it has been trimmed
                    kept = kept[:-1]
                yield from kept
                return
            yield from lines_in(entry)

    def _keep(self, question: Hashable, reader: MapReader, found: list[Logged]) -> None:
        # Requests come on many threads, so the dict is replaced, and never changed.
        others = [item for item in self._kept.items() if item[0] != question]
        self._kept = dict([*others[-_ANSWERS_KEPT:], (question, (reader.summary.last, found))])


def _first_of_each_key(newest_first: Iterable[Logged]) -> Iterator[Logged]:
    seen = set()
    for logged in newest_first:
        if logged.line.key not in seen:
            seen.add(logged.line.key)
            yield logged


def _entries_from(keys: Keys, last: int) -> Iterator[Entry]:
    """Yield the entries back from an id, in steps that grow, since few may be wanted."""
    count = 1
    while entries := keys.tail(count, last):
        yield from entries
        last, count = entries[-1].previous, min(4 * count, BATCH)


def lines_about(entry: Entry, stored_key: str) -> list[Logged]:
    """Return an entry's lines that have a key, newest first."""
    if f"\t{stored_key}\t" not in entry.text:  # parsing costs far more than looking does
        return []
    return [logged for logged in _lines_of(entry) if logged.line.key == stored_key]


def _lines_of(entry: Entry, kind: str = "") -> Iterator[Logged]:
    """Yield an entry's lines, or those of one kind, newest first."""
    if entry.text.startswith(kind) or f"\n{kind}" in entry.text:
        for line in reversed(list(lines(entry, ignore))):
            if kind in ("", line.kind):
                yield Logged(entry.last, line)


def _event_infos(logged: Logged, summary: Summary) -> list[EventInfo]:
    """Return the events of a line, newest first, or none if it is unreadable."""
    with suppress(*UNREADABLE):
        return list(_events_in(logged.line, logged.time(summary), summary))
    return []


def _events_in(line: Line, time: datetime, summary: Summary) -> Iterator[EventInfo]:
    key = decode_key(line.key)
    if line.kind in _WORDS:
        yield EventInfo(_WORDS[line.kind], key, time, as_time(line.seen_ms))
    elif line.value.startswith("{"):  # a presence of format 1
        yield EventInfo(head_in(line.value).status, key, time)
    elif summary.terms.kind == "presence":
        for status, seen in reversed(Note.decode(Change.decode(line.value).note).statuses()):
            yield EventInfo(status, key, time, as_time(seen) if seen else None)
    else:
        for item in reversed(json.loads(Change.decode(line.value).note)):
            if not item.get("group"):  # format 2 logged an alarm again for each group that was new
                word = _FEED_WORDS.get(item["event"], item["event"].lower())
                last_seen = item["last_seen"] and to_datetime(item["last_seen"])
                reason = item.get("reason") and masked(item["reason"])
                yield EventInfo(word, key, time, last_seen, reason, item.get("reminder", 0))
