"""Following a map's log."""

from collections.abc import Callable

from .._stores.log import read
from .._stores.protocols import Entry
from ._stored import StoredKeys


class LogReader:
    """A cursor in the log. Only the link's user may move it."""

    def __init__(self, stored: StoredKeys) -> None:
        self.cursor: int | None = None  # `None` while no one needs the log
        self._stored = stored

    def follow(
        self, end: int | None, take_in: Callable[[Entry], object], on_gap: Callable[[], bool]
    ) -> bool:
        """Read one stretch of the log, to any `end` at most. Return whether there is more.

        `on_gap` deals with a hole in the log, and returns whether it has moved the cursor itself.
        """
        if self.cursor is None or self.cursor == end:
            return False
        gap, entries, cursor, last = read(self._stored.keys, self.cursor)
        end = last if end is None else end
        if gap and on_gap():
            return False
        for entry in entries:
            if entry.last > end and not gap:
                return False
            take_in(entry)
            self.cursor = entry.last
        self.cursor = cursor
        return cursor < end
