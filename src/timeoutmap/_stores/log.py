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


def lines(entry: Entry) -> Iterator[tuple[int, str]]:
    """Yield each event's id and line."""
    texts = entry.text.split("\n")
    return enumerate(texts, entry.last - len(texts) + 1)


class Snapshot:
    """The keys as they stand at `cursor`, taken without holding the store up.

    A scan finds each key that is there throughout. Every other key is in the log, which says last.
    """

    def __init__(self, keys: Keys, cursor: int, meanwhile: Callable[[], object]) -> None:
        self._keys, self.cursor = keys, cursor
        self.rows: dict[str, tuple[int | str, str]] = {}  # each key's `seen` and value
        position = None
        while position != "":
            _, rows, position = keys.scan(position or "", BATCH)
            self.rows |= {row.key: (row.seen, row.value) for row in rows}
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
                for line in entry.text.split("\n"):
                    self._apply(*line.split("\t", 3))
        return True

    def _apply(self, kind: str = "", key: str = "", seen: str = "", value: str = "") -> None:
        if kind == "J":
            # The scan's row is the fresher one, if it is of this stay.
            self.rows.setdefault(key, (seen, value))
        elif kind == "C":
            self.rows[key] = seen, value
        else:
            self.rows.pop(key, None)
