"""A map's log, read from its end."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from math import inf

from .._core.durations import MICROSECOND_NS, to_datetime
from .._core.masking import masked
from .._engine.stored_rule import Change
from .._stores.codec import UNREADABLE, decode_key
from .._stores.log import JOINED, REMOVED, TIMED_OUT, Line, ignore, lines
from .._stores.protocols import BATCH, Entry, Keys, Summary
from ..presence._stored.layout import Note, head_in
from ._keys import Search, as_time, read_numbers
from ._records import EventInfo, EventPage

_WORDS = {JOINED: "joined", TIMED_OUT: "timeout", REMOVED: "removed"}
_KINDS = {word: kind for kind, word in _WORDS.items()}
_FEED_WORDS = {"FeedLost": "feed_lost", "FeedRestored": "feed_restored"}
_MOST_STEPS = 100
_LINES = 64  # how many of an entry's lines are parsed at a time


def event_page(
    keys: Keys, summary: Summary, search: Search, event: str, position: str, limit: int
) -> EventPage:
    """A position is the id of the entry to go on from, and of the first of its lines to skip."""
    last, before = read_numbers(position) if position else (summary.last, summary.last + 1)
    is_plain = summary.terms.kind == "map"
    logged = {"joined": summary.joins, "timeout": summary.timeouts, "removed": summary.removals}
    # A plain map counts its events of each kind. Once we have found as many as it has ever had, the
    # rest of the log needn't be read.
    most = logged.get(event, 0) if is_plain and event else inf
    found: list[EventInfo] = []
    count = 1  # of entries; on a busy map, the last one alone fills a page
    for _ in range(_MOST_STEPS):
        if len(found) >= most or not (entries := keys.tail(count, last)):
            return EventPage(found, "")
        for entry in entries:
            for line in _lines_of(entry, _KINDS.get(event) if is_plain else None):
                if (line.id or 0) >= before or not search.matches(line.key):
                    continue
                if new := [e for e in _event_infos(entry, line, summary) if event in ("", e.event)]:
                    if len(found) >= limit:
                        return EventPage(found, f"{entry.last}.{(line.id or 0) + 1}")
                    found += new
        last, count = entries[-1].previous, min(max(4 * count, limit), BATCH)
    return EventPage(found, f"{last}.{last + 1}")


def _lines_of(entry: Entry, kind: str | None) -> Iterator[Line]:
    """Yield the newest first. An entry may have 1,000 lines, so parse only as far as is read."""
    if kind is None or entry.text.startswith(kind) or f"\n{kind}" in entry.text:
        texts = entry.text.split("\n")
        for end in range(len(texts), 0, -_LINES):
            text = "\n".join(texts[max(end - _LINES, 0) : end])
            part = entry._replace(last=entry.last - len(texts) + end, text=text)
            yield from reversed([line for line in lines(part, ignore) if kind in (None, line.kind)])


def _event_infos(entry: Entry, line: Line, summary: Summary) -> list[EventInfo]:
    time = to_datetime(entry.last * MICROSECOND_NS)  # ids start from the clock, in microseconds
    with suppress(*UNREADABLE):
        key = decode_key(line.key)
        events = _events_in(line, summary)
        return [EventInfo(word, key, time, seen, reason) for word, seen, reason in events]
    return []


def _events_in(line: Line, summary: Summary) -> list[tuple[str, datetime | None, str | None]]:
    """Return each event of a line as a word, the last heartbeat and a reason, newest first."""
    if line.kind in _WORDS:
        return [(_WORDS[line.kind], as_time(line.seen_ms), None)]
    if line.value.startswith("{"):  # a presence of format 1
        return [(head_in(line.value).status, None, None)]
    note = Change.decode(line.value).note
    if summary.terms.kind == "presence":
        changes = reversed(Note.decode(note).statuses())
        return [(status, as_time(seen) if seen else None, None) for status, seen in changes]
    return [
        (
            _FEED_WORDS.get(item["event"], item["event"].lower()),
            item["last_seen"] and to_datetime(item["last_seen"]),
            item.get("reason") and masked(item["reason"]),
        )
        for item in reversed(json.loads(note))
        if not item.get("group")  # format 2 logged an alarm again for each group that was new
    ]
