"""Keys with deadlines and values.

There is no object per key, only entries in plain dicts. That keeps a key small, and leaves the
garbage collector nothing to walk.
"""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic

from .events import K, V
from .index import NOWHERE, Bucket, Index

# Below this many entries, tidying up would cost more than it frees.
_SLACK = 1024

# Equal timeouts share one object, which saves each key 32 bytes and a cache miss.
_shared: Callable[[int], int] = lru_cache(256)(int)


class KeyTable(Generic[K, V]):
    """A key's deadline is its stamp plus its timeout. A map's stamps are the last heartbeats; with
    a timeout of zero they are the deadlines themselves.

    Invariant: for each key, the index holds an entry that is due by the key's deadline. So anyone
    may move a stamp on, by writing to `stamps`. Up to `vacancies` keys may be added that way too,
    if they are appended to `door`. All else takes a method.
    """

    __slots__ = (
        "_magnitudes",
        "_peak",
        "_stale",
        "departures",
        "door",
        "index",
        "inherited",
        "stamps",
        "timeout",
        "timeouts",
        "vacancies",
        "values",
    )

    def __init__(self, timeout: int, index: Index[K]) -> None:
        self.timeout = timeout
        self.index = index
        self.stamps: dict[K, int] = {}
        self.values: dict[K, V] = {}  # only the keys that were given one
        self.timeouts: dict[K, int] = {}  # only those that differ from `timeout`
        self.inherited: set[K] = set()  # the keys that a parent process will report
        self._magnitudes = Counter[int]()  # how many of `timeouts` have each bit length
        self._peak = 0
        self._stale = 0  # the index's entries beyond one a key
        self.departures = 0
        self.door: Bucket[K] = NOWHERE
        self.vacancies = 0

    def timeout_of(self, key: K) -> int:
        return self.timeouts.get(key, self.timeout) if self.timeouts else self.timeout

    def value_of(self, key: K, default: Any) -> Any:
        return self.values.get(key) if key in self.stamps else default

    def shortest_timeout(self) -> int:
        """Return the shortest timeout in use, or up to half of it less."""
        return min([self.timeout, *(1 << bits - 1 for bits in self._magnitudes)])

    def add(self, key: K, stamp: int, now: int, timeout: int = 0) -> Bucket[K]:
        """Add a key, or keep one that `due` returned. Return a bucket that can be the `door`."""
        if timeout != self.timeout:
            self._set_timeout(key, timeout)
        bucket = self.index.file(key, stamp + timeout, now)
        self.stamps[key] = stamp
        return bucket

    def add_many(self, stamps: dict[K, int], now: int) -> None:
        """Add at least one key, each with the stamp `now` and the usual timeout."""
        keys, self.vacancies = iter(stamps), 0
        self.index.file(next(keys), now + self.timeout, now).extend(keys)
        self.stamps.update(stamps)

    def move(self, key: K, stamp: int, now: int, timeout: int = 0) -> None:
        """Move a key's deadline either way."""
        usual = self.timeout_of(key)
        if sooner := stamp + timeout < self.stamps[key] + usual:
            self.index.file(key, stamp + timeout, now)
            self._stale += 1
        if timeout != usual:
            self._set_timeout(key, timeout)
        self.stamps[key] = stamp
        if sooner:
            self.tidy(0)

    def _set_timeout(self, key: K, timeout: int) -> None:
        if old := self.timeouts.get(key):
            self._magnitudes[bits := old.bit_length()] -= 1
            if not self._magnitudes[bits]:
                del self._magnitudes[bits]
        if timeout != self.timeout:
            self.timeouts[key] = _shared(timeout)
            self._magnitudes[timeout.bit_length()] += 1
        elif old:
            del self.timeouts[key]

    def pop(self, keys: list[K]) -> tuple[list[Any], list[int]]:
        """Remove keys; return their values and their stamps. Call `tidy` afterwards."""
        values, stamps = [], []
        for key in keys:
            # A reader without the lock who misses the rest of a key has to see it among the
            # departures, and one who sees it there has to find the stamp gone.
            stamps.append(self.stamps.pop(key))
            self.departures += 1
            if self.timeouts:
                self._set_timeout(key, self.timeout)
            values.append(self.values.pop(key, None) if self.values else None)
        return values, stamps

    def due(self, now: int, limit: int) -> list[K]:
        """Look at `limit` entries at most, and return the keys that are due, earliest first.

        They are no longer in the index: the caller must `pop` or `add` each.
        """
        stamp_of, own, usual, file = self.stamps.get, self.timeouts, self.timeout, self.index.file
        due: dict[K, int] = {}
        self.door, self.vacancies = NOWHERE, 0
        for key in self.index.take(now, self.stamps, limit):
            if (stamp := stamp_of(key)) is None:
                self._stale -= 1
            elif (deadline := stamp + (own.get(key, usual) if own else usual)) <= now:
                due[key] = deadline
            else:
                file(key, deadline, now)
        return sorted(due, key=due.__getitem__)

    def tidy(self, popped: int, filed: bool = False) -> None:
        """Give back the memory of keys that have left. The cost is constant, amortised.

        `filed` says that the `popped` keys still have entries in the index.
        """
        live = len(self.stamps)
        if filed:
            self._stale += popped
        if self._stale > live + _SLACK:
            self.reindex()
        if live + popped > self._peak:
            self._peak = live + popped
        if self._peak > 8 * live + _SLACK:
            # A dict keeps its largest table for good; a copy has one that fits.
            self.stamps, self.values = dict(self.stamps), dict(self.values)
            self.timeouts, self.inherited = dict(self.timeouts), set(self.inherited)
            self._peak = live

    def reindex(self) -> None:
        """Start the index afresh. The work of filing is left to the next sweeps."""
        index = type(self.index)()
        index.restart(self.stamps)
        self.index, self._stale = index, 0
        self.door, self.vacancies = NOWHERE, 0

    def copy(self) -> "KeyTable[K, V]":
        """Return a copy to read from, with an empty index."""
        twin = KeyTable[K, V](self.timeout, type(self.index)())
        twin.stamps, twin.values = self.stamps.copy(), self.values.copy()
        twin.timeouts = self.timeouts.copy()
        return twin
