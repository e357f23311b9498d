"""Reading each kind of stored map: its counts, and a page of the keys that a search finds."""

import ast
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from .._core.durations import MILLISECOND_NS, SECOND_NS, to_datetime
from .._core.errors import InvalidValue, brief
from .._core.masking import masked
from .._display import key_text, masked_key
from .._engine.stored_rule import SEPARATOR, Known
from .._stores.codec import LONGEST_KEY, UNREADABLE, decode_key, encode_key
from .._stores.protocols import BATCH, Keys, Row, Summary
from ..presence._stored.layout import IDLE, device_names, head_in
from ..watchdog._settings import Options
from ..watchdog._stored import StoredWatchdog
from ..watchdog._stored.layout import FEED_KEY, decode
from ._records import OVERDUE_SECONDS, KeyInfo, KeyPage


class Search:
    """Finds the keys that contain a text, whatever its case, as they are or as they are shown."""

    def __init__(self, text: str) -> None:
        self.wanted = text.strip().casefold()
        self.exact = _stored_forms(text) if self.wanted else []
        """The stored keys that the whole text may stand for, which can be looked up at once."""

    def matches(self, stored: str) -> bool:
        if not self.wanted:
            return True
        # Most keys are numbers or plain strings. Not decoding those is several times as quick.
        if stored.isdigit():
            return self.wanted in stored
        if stored[:1] == '"' and "\\" not in stored and " " not in stored and "://" not in stored:
            return self.wanted in stored[1:-1].lower()
        with suppress(*UNREADABLE):
            key = masked_key(decode_key(stored))  # or searches could spell a password out
            return self.wanted in str(key).casefold() or self.wanted in key_text(key).casefold()
        return False


def readings_of(text: str) -> list[object]:
    """Return the keys that a text may stand for: itself, and what Python writes in that way."""
    if len(text) <= 4 * LONGEST_KEY and re.match(r"""[(]|b?['"]|-?[0-9]+$""", text):
        with suppress(*UNREADABLE, SyntaxError, MemoryError):
            if repr(key := ast.literal_eval(text)) == text:
                return [text, key]
    return [text]


def _stored_forms(text: str) -> list[str]:
    forms: dict[str, None] = {}
    for reading in text, *readings_of(text.strip()):
        with suppress(*UNREADABLE):  # no key can be a float, say
            forms[encode_key(reading)] = None
    return list(forms)


def read_numbers(position: str) -> tuple[int, int]:
    """Read a position that is two numbers with a dot between."""
    parts = position.split(".")
    if len(parts) != 2 or not all(p.isascii() and p.isdecimal() and len(p) < 19 for p in parts):
        raise bad_position(position)
    return int(parts[0]), int(parts[1])


def bad_position(position: str) -> InvalidValue:
    return InvalidValue(f"{brief(position)} is not a position; pass the `next` of a page")


# This counts only if the store has lost the watchdog's own options.
_STAND_IN = Options(timeout=3_600_000 * MILLISECOND_NS)
_MOST_JUDGED = 20_000


def as_time(wall_ms: int) -> datetime:
    return to_datetime(wall_ms * MILLISECOND_NS)


class MapReader:
    """Reads a plain map, as it stood at about the time of its summary. It serves one call."""

    statuses: tuple[str, ...] = ("present", "overdue")
    uncounted: tuple[str, ...] = ()  # further values of `status`, which only a scan can tell
    events: tuple[str, ...] = ("joined", "timeout", "removed")

    def __init__(self, keys: Keys, summary: Summary) -> None:
        self.keys, self.summary = keys, summary
        self._rows: dict[str, Row] = {}  # those of the last step

    def counts(self) -> dict[str, int]:
        return {"present": self.summary.live, "overdue": self.summary.overdue}

    def size(self) -> int:
        """Return what `stats()` calls the keys."""
        return self.summary.live

    def stopped_since(self) -> datetime | None:
        summary = self.summary
        is_idle = summary.wall - summary.horizon > OVERDUE_SECONDS * 1000
        return as_time(summary.horizon) if is_idle and summary.terms.pauses == "forgive" else None

    def overdue_since(self) -> datetime | None:
        summary = self.summary
        for row in self.keys.by_deadline(0, summary.now, 0, 1) if summary.overdue else ():
            # Even a map that is polled has keys that are overdue for a moment.
            if (late_ms := summary.now - row.deadline) > OVERDUE_SECONDS * 1000:
                return as_time(summary.wall - late_ms)
        return None

    def feed_lost_since(self) -> datetime | None:
        return None

    def settings(self, stored: str) -> dict[str, float]:
        return {}

    def step(self, status: str, position: str, size: int) -> tuple[list[str], str]:
        """Return about `size` stored keys that may have a status, and where to go on."""
        if status == "overdue":
            rows, position = self._overdue_rows(position, size)
        elif not self.summary.live:  # a scan would only pass over all the overdue keys
            rows, position = [], ""
        else:
            _, rows, position = self.keys.scan(position, size, values=False)
        self._rows = {row.key: row for row in rows}
        return [key for key in self._rows if SEPARATOR not in key], position

    def describe(self, stored: list[str], status: str) -> list[KeyInfo]:
        """Return those of some stored keys that are there, can be read, and have a status."""
        if absent := [key for key in stored if key not in self._rows]:
            self._rows |= {row.key: row for row in self.keys.get(absent)[2]}
        found = []
        for row in filter(None, map(self._rows.get, stored)):
            left = (row.deadline - self.summary.now) / 1000
            if (left < 0) == (status == "overdue"):
                with suppress(*UNREADABLE):
                    word = "overdue" if left < 0 else None
                    found.append(KeyInfo(decode_key(row.key), as_time(row.seen), left, word))
        return found

    def _overdue_rows(self, position: str, size: int) -> tuple[list[Row], str]:
        """A position is a deadline, and how many of the rows that share it have been given."""
        start, skip = read_numbers(position or "0.0")
        rows = self.keys.by_deadline(start, self.summary.now, skip, size)
        if len(rows) < size:
            return rows, ""
        last = rows[-1].deadline
        given = sum(row.deadline == last for row in rows) + (skip if last == start else 0)
        return rows, f"{last}.{given}"


class _TaggedReader(MapReader):
    """Lists keys by their tags, in the order of `statuses`. A position is a tag and a key."""

    def counts(self) -> dict[str, int]:
        return {status: self.summary.tags.get(status, 0) for status in self.statuses}

    def step(self, status: str, position: str, size: int) -> tuple[list[str], str]:
        tags = self._tags_for(status)
        tag, _, after = (position or tags[0]).partition(" ")
        if tag not in tags:
            raise bad_position(position)
        stored, last = self._tagged(tag, after, size)
        if last:
            return stored, f"{tag} {last}"
        counts = self.counts()  # this tag is done, so go on with the next one that has any keys
        return stored, next((each for each in tags[tags.index(tag) + 1 :] if counts[each]), "")

    def _tags_for(self, status: str) -> tuple[str, ...]:
        return (status,) if status in self.statuses else self.statuses

    def _tagged(self, tag: str, after: str, size: int) -> tuple[list[str], str]:
        """Return a tag's next keys, and the one to go on from if there are more."""
        stored = self.keys.tagged(tag, after, size + 1)
        return stored[:size], stored[size - 1] if len(stored) > size else ""


class PresenceReader(_TaggedReader):
    statuses = events = "online", "away", "offline"

    def size(self) -> int:
        if not self.summary.tags:
            return self.summary.live
        return sum(count for status, count in self.counts().items() if status != "offline")

    def step(self, status: str, position: str, size: int) -> tuple[list[str], str]:
        if not self.summary.tags:  # format 1 has none, and looking doesn't upgrade it
            return MapReader.step(self, "", position, size)
        return super().step(status, position, size)

    def describe(self, stored: list[str], status: str) -> list[KeyInfo]:
        heads = {}
        for row in self.keys.get(stored)[2]:
            with suppress(*UNREADABLE):
                if (head := head_in(row.value)).seen is not None and status in ("", head.status):
                    heads[row.key] = decode_key(row.key), head
        # A heartbeat changes only its device's part, so the head's own time may be old.
        seen = {user: head.seen or 0 for user, (_, head) in heads.items()}
        parts = [
            user + SEPARATOR + name
            for user, (_, head) in heads.items()
            for name in (IDLE, *device_names(None), *head.devices)
        ]
        for row in self.keys.get(parts)[2] if parts else ():
            user = row.key.partition(SEPARATOR)[0]
            seen[user] = max(seen[user], row.seen)
        return [
            KeyInfo(heads[user][0], as_time(seen[user]), None, heads[user][1].status)
            for user in stored
            if user in heads
        ]


class WatchdogReader(_TaggedReader):
    """A tag is the health that was last announced, and nothing may be polling to announce more.

    So the keys whose timers have run out are judged here, and are counted and listed by the result.
    Only the first `_MOST_JUDGED` are, so that a page takes under a second however many there are.
    """

    statuses = "down", "late", "new", "up"
    uncounted = ("snoozed",)
    events = "late", "down", "recovered", "feed_lost", "feed_restored"

    def __init__(self, keys: Keys, summary: Summary) -> None:
        super().__init__(keys, summary)
        self._rule = StoredWatchdog(_STAND_IN)

    def counts(self) -> dict[str, int]:
        counts = super().counts()
        for announced, health in self._unannounced.values():
            counts[announced] = max(counts[announced] - 1, 0)
            counts[health] += 1
        return counts

    def size(self) -> int:
        return sum(self.summary.tags.values())

    def feed_lost_since(self) -> datetime | None:
        with suppress(*UNREADABLE):
            return self._rule.feed_lost_since(self.keys)
        return None

    def settings(self, stored: str) -> dict[str, float]:
        for row in self.keys.get([stored])[2]:
            with suppress(*UNREADABLE):
                own = decode(Known(row.value).state).settings
                spans = {"late_after": own.late_after, "max_duration": own.max_duration}
                return {name: span / SECOND_NS for name, span in spans.items() if span}
        return {}

    def describe(self, stored: list[str], status: str) -> list[KeyInfo]:
        judged = self._judge(stored).values()
        if status == "snoozed":
            return [each for each in judged if each.snoozed_until]
        return [each for each in judged if status in ("", each.status)]

    def _tags_for(self, status: str) -> tuple[str, ...]:
        if status in ("down", "late") and self.summary.overdue > _MOST_JUDGED:
            # Keys that haven't been judged may be as bad as this, under any better tag.
            return self.statuses[self.statuses.index(status) :]
        return super()._tags_for(status)

    def _tagged(self, tag: str, after: str, size: int) -> tuple[list[str], str]:
        stored, last = super()._tagged(tag, after, size)
        # Take out the keys that have left this tag, and put in those that have come to it and sort
        # within this step. The last step has no upper bound.
        moved = self._unannounced
        stayed = [key for key in stored if key not in moved]
        came = [key for key, (_, health) in moved.items() if health == tag and key > after]
        stored = sorted({*stayed, *(key for key in came if not last or key <= last)})
        return stored[:size], stored[size - 1] if len(stored) > size else last

    @cached_property
    def _unannounced(self) -> dict[str, tuple[str, str]]:
        """The keys whose health isn't their tag, each with the tag and the health."""
        moved, position = {}, ""
        for _ in range(0, min(self.summary.overdue, _MOST_JUDGED), BATCH):
            rows, position = self._overdue_rows(position, BATCH)
            judged = self._judge(list({row.key.partition(SEPARATOR)[0] for row in rows}))
            for row in self.keys.get(list(judged))[2]:
                tag, health = self._rule.tag(Known(row.value).state), judged[row.key].status
                if health and health != tag:
                    moved[row.key] = tag, health
            if not position:
                break
        return moved

    def _judge(self, stored: list[str]) -> dict[str, KeyInfo]:
        """Return how some stored keys stand now, leaving out the feed and what is unreadable."""
        wanted: dict[str, Any] = {}
        for text in stored:
            if text != FEED_KEY:
                with suppress(*UNREADABLE):
                    wanted[text] = decode_key(text)
        watched = self._rule.describe(wanted, self.keys, copy={})
        return {
            text: KeyInfo(
                key,
                each.last_seen,
                None,
                each.health.value,
                each.since,
                each.timeout,
                each.deadline,
                each.snoozed_until,
                each.reason and masked(each.reason),
                each.started,
                str(each.schedule) if each.schedule else None,
            )
            for text, key in wanted.items()
            if (each := watched.get(key))
        }


def reader_for(keys: Keys, summary: Summary) -> MapReader:
    readers = {"presence": PresenceReader, "watchdog": WatchdogReader}
    return readers.get(summary.terms.kind, MapReader)(keys, summary)


_MOST_SEARCHED = 100_000


def key_page(reader: MapReader, search: Search, status: str, position: str, limit: int) -> KeyPage:
    """Take steps until the page is full. A step is given whole or not at all, so none repeats."""
    found: list[KeyInfo] = []
    # An exact match leads the first page, wherever it is, and so is left out when it is reached.
    if search.exact and not position:
        found += reader.describe(search.exact, status)
    given = set(search.exact)  # a scan of Redis may also repeat a key
    looked, size = 0, min(limit, BATCH)
    while True:
        room = max(limit - len(found), 1)
        stored, following = reader.step(status, position, size)
        matches = [key for key in stored if search.matches(key) and key not in given]
        described = reader.describe(matches, status) if matches else []
        if described and len(found) >= limit and looked:
            # Only a further key shows that there is a next page, and that it won't be empty.
            return KeyPage(found, position)
        if len(described) > room and size > room:
            # Redis can't resume in the middle of a step, so take a shorter one from the same place.
            size = max(size * room // len(described), room)
            continue
        found += described
        given.update(matches)
        looked, position, size = looked + size, following, min(2 * size, BATCH)
        if not position or looked >= _MOST_SEARCHED:
            return KeyPage(found, position)
