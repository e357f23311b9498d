"""Reading a map's log, and taking a snapshot that fits a place in it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._core.errors import DataLost
from .._core.events import Gap
from .protocols import Entry, Keys


class Stretch(NamedTuple):
    """Entries that follow one another."""

    gap: bool  # whether something was missed before them
    entries: list[Entry]
    cursor: int  # where to go on
    end: int  # where to stop


def read(keys: Keys, cursor: int, end: int | None = None) -> Stretch:
    """Read on from `cursor`, for a caller who means to stop at `end`, or at the log's own."""
    last, entries = keys.log(cursor)
    # After a rollback the log may never reach the end that the caller saw before it.
    end = last if end is None else min(end, last)
    if not entries:
        return Stretch(last != cursor, [], last, end)
    return Stretch(entries[0].previous != cursor, entries, entries[-1].last, end)


def refuse_gaps(callback: Callable[[Any], object], event: object) -> object:
    """Call a callback that is for one kind of event. `on_error` hears if some were missed."""
    if isinstance(event, Gap):
        raise DataLost("timeouts may have been missed: the store lost its data, or outran us")
    return callback(event)


def is_lost(keys: Keys, cursor: int) -> bool:
    """Return whether the store has lost what it held at a place in its log.

    A reader who has only fallen behind finds that entries were trimmed between its place and the
    next that is kept. Any other gap is a loss: the log ends too soon, or it goes on from an
    earlier place, as after a rollback, or it has begun anew.
    """
    gap, entries, _, _ = read(keys, cursor)
    if not (gap and entries):
        return gap
    following = entries[0]
    is_first_ever = following.total == following.text.count("\n") + 1
    return following.previous < cursor or is_first_ever


class Line(NamedTuple):
    """A logged event, or a key in a snapshot. The key and the value are still encoded."""

    id: int | None
    kind: str
    key: str
    seen_ms: int
    value: str


JOINED, TIMED_OUT, REMOVED, CHANGED = "JTRC"


def as_text(kind: str, key: str, seen_ms: int, value: str) -> str:
    return f"{kind}\t{key}\t{seen_ms}\t{value}"


def lines(entry: Entry, on_unreadable: Callable[[int, Exception], object]) -> Iterator[Line]:
    """Yield an entry's events. This is the one place that reads the log's text."""
    texts = entry.text.split("\n")
    for id, text in enumerate(texts, entry.last - len(texts) + 1):
        try:
            kind, key, seen_ms, value = text.split("\t", 3)
            line = Line(id, kind, key, int(seen_ms), value)
        except ValueError as error:
            on_unreadable(id, error)
        else:
            yield line


def ignore(id: int, error: Exception) -> None:
    """An `on_unreadable` for those who only look, since the log's reader will report it."""


def take_snapshot(
    keys: Keys,
    cursor: int,
    scan: Callable[[str], str],
    apply: Callable[[Line], object],
    meanwhile: Callable[[], object],
) -> int | None:
    """Read all keys without holding the store up. Return the place in the log that they fit.

    `scan` takes in the keys at one position, and returns the next.
    A scan finds each key that is there throughout. A key that comes, changes or goes meanwhile is
    in the log after `cursor`, which has the last word on it. `None` says that the log had a gap.
    """
    position = end = None
    while position != "":
        position = scan(position or "")
        meanwhile()
    while end is None or cursor < end:
        gap, entries, cursor, last = read(keys, cursor)
        end = end or last
        if gap or last < end:
            return None
        for entry in entries:
            for line in lines(entry, ignore):
                apply(line)
    return cursor
