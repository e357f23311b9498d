"""A map's log, read from its end."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from math import inf
from typing import NamedTuple

from .._core.durations import MICROSECOND_NS, to_datetime
from .._core.masking import masked
from .._engine.stored_rule import Change
from .._stores.codec import UNREADABLE, decode_key, encode_key
from .._stores.log import JOINED, REMOVED, TIMED_OUT, Line, ignore, lines
from .._stores.protocols import BATCH, Entry, Keys, Summary
from ..presence._stored.layout import Note, head_in
from ._keys import Search, as_time, read_numbers
from ._records import EventInfo, EventPage

_WORDS = {JOINED: "joined", TIMED_OUT: "timeout", REMOVED: "removed"}
_KINDS = {word: kind for kind, word in _WORDS.items()}
_FEED_WORDS = {"FeedLost": "feed_lost", "FeedRestored": "feed_restored"}
_MOST_STEPS = 100
_KEYS_KEPT = 16
_LINES = 64  # how many of an entry's lines are parsed at a time


class Logged(NamedTuple):
    """A line, and the id of its entry."""

    entry_id: int
    line: Line

    @property
    def time(self) -> datetime:
        return to_datetime(self.entry_id * MICROSECOND_NS)  # ids start from the clock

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
    count = 1  # of entries; on a busy map, the last one alone fills a page
    for _ in range(_MOST_STEPS):
        if len(found) >= most or not (entries := keys.tail(count, last)):
            return EventPage(found, "")
        for entry in entries:
            for line in _lines_of(entry, _KINDS.get(event) if is_plain else None):
                if (line.id or 0) >= before or not search.matches(line.key):
                    continue
                logged = Logged(entry.last, line)
                if new := [e for e in _event_infos(logged, summary) if event in ("", e.event)]:
                    if len(found) >= limit:
                        return EventPage(found, logged.position)
                    found += new
        last, count = entries[-1].previous, min(max(4 * count, limit), BATCH)
    return EventPage(found, f"{last}.{last + 1}")


def mark_returns(keys: Keys, events: list[EventInfo]) -> list[EventInfo]:
    """Return the events, with each timeout saying whether its key is in the map again."""
    timed_out = {encode_key(each.key) for each in events if each.event == "timeout"}
    rows = keys.get(list(timed_out))[2] if timed_out else []
    back = {decode_key(row.key) for row in rows}
    return [replace(e, back=True) if e.event == "timeout" and e.key in back else e for e in events]


def own_page(own: list[Logged], summary: Summary, position: str, limit: int) -> EventPage:
    """Return a page of the events in one key's lines."""
    before = read_numbers(position)[1] if position else inf
    found: list[EventInfo] = []
    for logged in own:
        if (logged.line.id or 0) < before and (new := _event_infos(logged, summary)):
            if len(found) >= limit:
                return EventPage(found, logged.position)
            found += new
    return EventPage(found, "")


class KeyLines:
    """Finds one key's lines. That reads the whole log, and a page asks again every few seconds.

    So it keeps what it found for the last few keys, and reads back only to where it began then.
    No id is ever used twice, so a log that has been lost since is simply read to its start.
    """

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], tuple[int, list[Logged]]] = {}

    def read(self, name: str, keys: Keys, last: int, stored_key: str) -> list[Logged]:
        """Return the newest first."""
        read_to, earlier = self._found.get((name, stored_key), (None, []))
        own: list[Logged] = []
        for entry in entries_from(keys, last):
            if entry.last == read_to:
                own += earlier
                while own and not keys.tail(1, own[-1].entry_id):  # it has been trimmed since
                    own.pop()
                break
            own += lines_about(entry, stored_key)
        # Requests come on many threads, so the dict is replaced, and never changed.
        others = [item for item in self._found.items() if item[0] != (name, stored_key)]
        self._found = dict([*others[-_KEYS_KEPT:], ((name, stored_key), (last, own))])
        return own


def entries_from(keys: Keys, last: int) -> Iterator[Entry]:
    """Yield the entries back from an id, in steps that grow, since few may be wanted."""
    count = 1
    while entries := keys.tail(count, last):
        yield from entries
        last, count = entries[-1].previous, min(4 * count, BATCH)


def lines_about(entry: Entry, stored_key: str) -> list[Logged]:
    """Return an entry's lines that have a key, newest first."""
    if f"\t{stored_key}\t" not in entry.text:  # parsing costs far more than looking does
        return []
    return [Logged(entry.last, line) for line in _lines_of(entry, None) if line.key == stored_key]


def _lines_of(entry: Entry, kind: str | None) -> Iterator[Line]:
    """Yield the newest first. An entry may have 1,000 lines, so parse only as far as is read."""
    if kind is None or entry.text.startswith(kind) or f"\n{kind}" in entry.text:
        texts = entry.text.split("\n")
        for end in range(len(texts), 0, -_LINES):
            text = "\n".join(texts[max(end - _LINES, 0) : end])
            part = entry._replace(last=entry.last - len(texts) + end, text=text)
            yield from reversed([line for line in lines(part, ignore) if kind in (None, line.kind)])


def _event_infos(logged: Logged, summary: Summary) -> list[EventInfo]:
    """Return the events of a line, newest first, or none if it is unreadable."""
    with suppress(*UNREADABLE):
        return list(_events_in(logged.line, logged.time, summary))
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
