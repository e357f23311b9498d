"""Keys with deadlines and values.

There is no object per key, only entries in plain dicts. That keeps a key small, and leaves the
garbage collector nothing to walk.
"""

from collections import Counter
from typing import Any, Generic

from .events import K, V
from .index import NOWHERE, Bucket, Index

# Below this many entries, tidying up would cost more than it frees.
_SLACK = 1024


class KeyTable(Generic[K, V]):
    """Invariant: for each key, the index holds an entry that is due by the key's deadline.

    So anyone may move a deadline on, by writing to `deadlines`. Up to `vacancies` keys last seen
    since `door_opened` may be added that way too, if appended to `door`. All else takes a method.
    """

    __slots__ = (
        "_magnitudes",
        "_peak",
        "_stale",
        "deadlines",
        "departures",
        "door",
        "door_opened",
        "index",
        "inherited",
        "timeout",
        "timeouts",
        "vacancies",
        "values",
    )

    def __init__(self, timeout: int, index: Index[K]) -> None:
        self.timeout = timeout
        self.index = index
        self.deadlines: dict[K, int] = {}
        self.values: dict[K, V] = {}  # only the keys that were given one
        self.timeouts: dict[K, int] = {}  # only those that differ from `timeout`
        self.inherited: set[K] = set()  # the keys that a parent process will report
        self._magnitudes = Counter[int]()  # how many of `timeouts` have each bit length
        self._peak = 0
        self._stale = 0  # the index's entries beyond one a key
        self.departures = 0
        self.door: Bucket[K] = NOWHERE
        self.door_opened = self.vacancies = 0

    def shortest_timeout(self) -> int:
        """Return the shortest timeout in use, or up to half of it less."""
        return min([self.timeout, *(1 << bits - 1 for bits in self._magnitudes)])

    def add(self, key: K, deadline: int, now: int) -> Bucket[K]:
        """Add a key, or keep one that `due` returned. Return a bucket that can be the `door`."""
        bucket = self.index.file(key, deadline, now)
        self.deadlines[key] = deadline
        return bucket

    def set_deadline(self, key: K, deadline: int, now: int) -> None:
        """Move a key's deadline either way."""
        if deadline < self.deadlines[key]:
            self.add(key, deadline, now)
            self._stale += 1
            self.tidy(0)
        else:
            self.deadlines[key] = deadline

    def set_timeout(self, key: K, timeout: int) -> None:
        if old := self.timeouts.pop(key, 0):
            self._magnitudes[bits := old.bit_length()] -= 1
            if not self._magnitudes[bits]:
                del self._magnitudes[bits]
        if timeout != self.timeout:
            self.timeouts[key] = timeout
            self._magnitudes[timeout.bit_length()] += 1

    def last_seen(self, key: K) -> int:
        return self.deadlines[key] - self.timeouts.get(key, self.timeout)

    def pop(self, keys: list[K]) -> tuple[list[Any], list[int]]:
        """Remove keys; return their values and their last heartbeats. Call `tidy` afterwards."""
        values, seen = [], []
        for key in keys:
            # The deadline goes first: to a reader without the lock, it alone says who is present.
            deadline, timeout = self.deadlines.pop(key), self.timeout
            self.departures += 1
            if self.timeouts and key in self.timeouts:
                timeout = self.timeouts[key]
                self.set_timeout(key, self.timeout)
            values.append(self.values.pop(key, None) if self.values else None)
            seen.append(deadline - timeout)
        return values, seen

    def due(self, now: int, limit: int) -> list[K]:
        """Look at `limit` entries at most, and return the keys that are due, earliest first.

        They are no longer in the index: the caller must `pop` or `add` each.
        """
        deadline_of, file = self.deadlines.get, self.index.file
        due: dict[K, int] = {}
        self.door, self.vacancies = NOWHERE, 0
        for key in self.index.take(now, self.deadlines, limit):
            deadline = deadline_of(key)
            if deadline is None:
                self._stale -= 1
            elif deadline <= now:
                due[key] = deadline
            else:
                file(key, deadline, now)
        return sorted(due, key=due.__getitem__)

    def tidy(self, popped: int, filed: bool = False) -> None:
        """Give back the memory of keys that have left. The cost is constant, amortised.

        `filed` says that the `popped` keys still have entries in the index.
        """
        live = len(self.deadlines)
        if filed:
            self._stale += popped
        if self._stale > live + _SLACK:
            self.reindex()
        if live + popped > self._peak:
            self._peak = live + popped
        if self._peak > 8 * live + _SLACK:
            # A dict keeps its largest table for good; a copy has one that fits.
            self.deadlines, self.values = dict(self.deadlines), dict(self.values)
            self.timeouts, self.inherited = dict(self.timeouts), set(self.inherited)
            self._peak = live

    def reindex(self) -> None:
        """Start the index afresh. The work of filing is left to the next sweeps."""
        index = type(self.index)()
        index.restart(self.deadlines)
        self.index, self._stale = index, 0
        self.door, self.vacancies = NOWHERE, 0

    def copy(self) -> "KeyTable[K, V]":
        """Return a copy to read from, with an empty index."""
        twin = KeyTable[K, V](self.timeout, type(self.index)())
        twin.deadlines, twin.values = self.deadlines.copy(), self.values.copy()
        twin.timeouts = self.timeouts.copy()
        return twin
