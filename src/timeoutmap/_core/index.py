"""The two ways to find the keys whose deadline may have come.

An index is lazy. It promises only to hand each key back no later than the deadline that it was
filed with. The table then looks at the real deadline, and files the key anew if that has moved.
So a heartbeat, which only moves a deadline on, never touches the index, and neither does a removal.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import MutableSequence, Reversible
from typing import Any, ClassVar, Generic, Literal, TypeAlias

from sortedcontainers import SortedList

from .durations import NEVER
from .events import K

Bucket: TypeAlias = MutableSequence[K]
NOWHERE: deque[Any] = deque(maxlen=0)


class Index(ABC, Generic[K]):
    __slots__ = ("_ripe", "earliest")

    punctual: ClassVar[bool]
    """Whether a look is so cheap that the poller should take one at `earliest`."""

    def __init__(self) -> None:
        self.earliest = NEVER
        """No key is due before this."""
        self._ripe: list[K] = []  # a stack of the keys that wait to be handed back

    @abstractmethod
    def file(self, key: K, deadline: int, now: int) -> Bucket[K]:
        """File a key. Until the next `take`, keys due no sooner may be appended to the result."""

    @abstractmethod
    def _ripen(self, now: int, keys: Reversible[K]) -> int:
        """Move what may be due to `_ripe`, and return when more may be."""

    @abstractmethod
    def _filed(self, keys: Reversible[K]) -> dict[K, int]:
        """Return the time at which each key that isn't ripe will be."""

    def times(self, keys: Reversible[K]) -> dict[K, int]:
        """Return when each key first comes up. This is for checks, and is slow."""
        return self._filed(keys) | dict.fromkeys(self._ripe, -NEVER)

    def take(self, now: int, keys: Reversible[K], limit: int) -> list[K]:
        """Hand back up to `limit` entries to look at. `keys` are all that the table holds."""
        later = self._ripen(now, keys)
        taken = self._ripe[: -limit - 1 : -1]
        del self._ripe[-limit:]
        self.earliest = -NEVER if self._ripe else later
        return taken

    def restart(self, keys: Reversible[K]) -> None:
        """Treat all `keys` as due for a look. Call this on a new index."""
        self._ripe = list(reversed(keys))
        self.earliest = -NEVER


class SortedIndex(Index[K]):
    """Keys in buckets, sorted by the time at which each bucket opens.

    A bucket is about a hundredth as wide as its deadlines are far away. Far deadlines thus share a
    few lists, and a key costs one pointer. A key that stays silent comes back a little early, and
    is filed in a finer bucket each time, down to its exact nanosecond.
    """

    __slots__ = ("_buckets", "_starts")
    punctual = True

    def __init__(self) -> None:
        super().__init__()
        self._buckets: dict[int, list[K]] = {}
        self._starts: SortedList[int] = SortedList()

    def file(self, key: K, deadline: int, now: int) -> Bucket[K]:
        shift = ((deadline - now) >> 7).bit_length()
        start = deadline >> shift << shift
        if bucket := self._buckets.get(start):
            bucket.append(key)
        else:
            bucket = self._buckets[start] = [key]
            self._starts.add(start)
            self.earliest = min(self.earliest, start)
        return bucket

    def _ripen(self, now: int, keys: Reversible[K]) -> int:
        # What ripens now goes on top, so a real deadline never waits for a big bucket's refiling.
        opened = self._starts.bisect_right(now)
        for start in reversed(self._starts[:opened]):
            self._ripe += reversed(self._buckets.pop(start))
        del self._starts[:opened]
        return self._starts[0] if self._starts else NEVER

    def _filed(self, keys: Reversible[K]) -> dict[K, int]:
        return {key: start for start in reversed(self._starts) for key in self._buckets[start]}


class ScanIndex(Index[K]):
    """No index: once the least deadline seen has come, every key gets a look."""

    __slots__ = ("_least",)
    punctual = False

    def __init__(self) -> None:
        super().__init__()
        self._least = NEVER

    def file(self, key: K, deadline: int, now: int) -> Bucket[K]:
        if deadline < self._least:
            self._least = deadline
            self.earliest = min(self.earliest, deadline)
        return NOWHERE

    def _ripen(self, now: int, keys: Reversible[K]) -> int:
        if self._least <= now and not self._ripe:
            self._ripe = list(reversed(keys))
            self._least = NEVER
        return self._least

    def _filed(self, keys: Reversible[K]) -> dict[K, int]:
        return dict.fromkeys(keys, self._least)


IndexName: TypeAlias = Literal["sorted", "scan"]
INDEXES: dict[str, type[Index]] = {"sorted": SortedIndex, "scan": ScanIndex}
