"""Reading a map's log, and taking a snapshot that fits a place in it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .protocols import BATCH, Entry, Keys


class Stretch(NamedTuple):
    """Entries that follow one another."""

    gap: bool  # whether something was missed before them
    entries: list[Entry]
    cursor: int  # where to go on
    end: int  # the log's last id


def read(keys: Keys, cursor: int) -> Stretch:
    end, entries = keys.log(cursor)
    if not entries:
        return Stretch(end != cursor, [], end, end)
    return Stretch(entries[0].previous != cursor, entries, entries[-1].last, end)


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


class Snapshot:
    """The keys as they stand at `cursor`, taken without holding the store up.

    A scan finds each key that is there throughout. A key that comes or goes meanwhile is in the
    log, which has the last word on it.
    """

    def __init__(self, keys: Keys, cursor: int, meanwhile: Callable[[], object]) -> None:
        self._keys, self.cursor = keys, cursor
        self.lines: dict[str, Line] = {}
        position = None
        while position != "":
            _, rows, position = keys.scan(position or "", BATCH)
            self.lines |= {
                row.key: Line(None, JOINED, row.key, row.seen, row.value) for row in rows
            }
            meanwhile()

    def catch_up(self) -> bool:
        """Move on to the log's end. Return `False` if that is out of reach."""
        end = None
        while end is None or self.cursor < end:
            gap, entries, self.cursor, last = read(self._keys, self.cursor)
            if gap:
                return False
            end = end or last
            for entry in entries:
                for line in lines(entry, ignore):
                    self._apply(line._replace(id=None))
        return True

    def _apply(self, line: Line) -> None:
        if line.kind == JOINED:
            self.lines.setdefault(line.key, line)  # the scan's is fresher, if it is of this stay
        elif line.kind == CHANGED:
            self.lines[line.key] = line
        else:
            self.lines.pop(line.key, None)
