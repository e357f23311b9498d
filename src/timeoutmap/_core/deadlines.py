"""Keys with deadlines, and the two indexes that find those whose deadline may have come.

An index is lazy. It promises only to hand each key back no later than the deadline that it was
filed with. The table then looks at the real deadline, and files the key anew if that has moved.
So a heartbeat, which only moves a deadline on, never touches the index, and neither does a removal.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import MutableSequence, Reversible
from itertools import islice
from typing import Any, ClassVar, Generic, Literal, TypeAlias

from sortedcontainers import SortedList

from .durations import NEVER
from .events import K, V

Bucket: TypeAlias = MutableSequence[K]
NOWHERE: deque[Any] = deque(maxlen=0)


class Index(ABC, Generic[K]):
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

    punctual = False
    _least = NEVER  # of the deadlines that were filed since the last scan began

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


class Deadlines(Generic[K, V]):
    """A table that finds the keys whose time has come. All times are nanoseconds.

    A key's deadline is its stamp plus its timeout. A map's stamps are the last heartbeats. Where
    the timeout is zero, the stamps are the deadlines themselves. There is no object per key, only
    entries in plain dicts, which keeps a key small and gives the garbage collector nothing to walk.

    The index is lazy: for each key it holds an entry that comes up no later than the deadline.
    Putting a deadline off can't break that, so the holder may do it by writing to `stamps`. For
    the same reason it may add a key with the usual timeout by appending it to `arrivals`, the
    bucket of an earlier such key, for as long as `vacancies` is above zero. Every other change
    takes a method. A key that leaves keeps its entry, which is dropped when it comes up, or when
    such stale entries outnumber the live ones.
    """

    spare_entries = 1024
    """Below this many, tidying up would cost more than it frees."""

    def __init__(self, index: Index[K], timeout_ns: int = 0) -> None:
        self.index = index
        self.timeout_ns = timeout_ns
        self.stamps: dict[K, int] = {}
        self.values: dict[K, V] = {}  # only of the keys that were given one
        self.timeouts: dict[K, int] = {}  # only those that differ from the usual one
        self.inherited: set[K] = set()  # the keys that a parent process will report
        self.arrivals: Bucket[K] = NOWHERE
        self.vacancies = 0
        self.departures = 0
        self._in_hand: dict[K, int] = {}  # the keys that `pop_due` took out of the index
        self._magnitudes = dict[int, int]()  # how many of `timeouts` have each bit length
        self._longest_ever_ns = 0
        self._peak = 0
        self._tidy_at = 0  # the count of departures at which to look for waste again
        self._stale = 0  # the index's entries beyond one for each key

    def timeout_of(self, key: K) -> int:
        return self.timeouts.get(key, self.timeout_ns) if self.timeouts else self.timeout_ns

    def timeout_range(self) -> tuple[int, int]:
        """Return bounds on the timeouts in use, which are off by a factor of two at most."""
        if not self._magnitudes:
            return self.timeout_ns, self.timeout_ns
        shortest_ns = 1 << min(self._magnitudes) - 1
        longest_ns = min(1 << max(self._magnitudes), self._longest_ever_ns)
        return min(shortest_ns, self.timeout_ns), max(longest_ns, self.timeout_ns)

    def set(self, key: K, stamp: int, now: int, timeout_ns: int = 0) -> Bucket[K] | None:
        """Add a key, or move its deadline either way. Return its bucket if it had to be filed."""
        old, usual, bucket = self.stamps.get(key), self.timeout_of(key), None
        if old is None or (self._in_hand and self._in_hand.pop(key, None) is not None):
            bucket = self.index.file(key, stamp + timeout_ns, now)
        elif stamp + timeout_ns < old + usual:
            bucket = self.index.file(key, stamp + timeout_ns, now)
            self._stale += 1
        if timeout_ns != usual:
            self._set_timeout(key, timeout_ns)
        self.stamps[key] = stamp
        if self._stale > len(self.stamps) + self.spare_entries:
            self._reindex()
            return None
        return bucket

    def stamp_many(self, keys: list[K], now: int) -> tuple[list[K], list[K]]:
        """Give keys the stamp `now`. Return those that were new, and those that can't be hashed."""
        stamps, before, refused = self.stamps, len(self.stamps), []
        for key in keys:
            try:
                stamps[key] = now
            except Exception:  # whatever one key raises, those that have joined must be reported
                refused.append(key)
        added = len(stamps) - before
        # The new keys are the dict's last, since it keeps the order of arrival.
        new = list(islice(reversed(stamps), added))[::-1]
        if new:
            self.vacancies = 0
            self.index.file(new[0], now + self.timeout_ns, now).extend(new[1:])
        return new, refused

    def discard(self, key: K) -> tuple[Any, int]:
        """Remove a key that is present, and return its value and its stamp."""
        stamp = self.stamps.pop(key)
        self.departures += 1
        if not self._in_hand or self._in_hand.pop(key, None) is None:
            self._stale += 1
        if self.timeouts:
            self._set_timeout(key, self.timeout_ns)
        value = self.values.pop(key, None) if self.values else None
        if self.departures > self._tidy_at:
            self._tidy()
        return value, stamp

    def pop_due(self, now: int, limit: int) -> list[K]:
        """Look at `limit` entries at most, and return the keys that are due, earliest first.

        They have left the index but not the table, so the caller must `set` or `discard` each.
        """
        stamp_of, own, usual = self.stamps.get, self.timeouts, self.timeout_ns
        file = self.index.file
        due = self._in_hand = {}
        self.arrivals, self.vacancies = NOWHERE, 0
        for key in self.index.take(now, self.stamps, limit):
            if (stamp := stamp_of(key)) is None:
                self._stale -= 1
            elif (deadline := stamp + (own.get(key, usual) if own else usual)) <= now:
                due[key] = deadline
            else:
                file(key, deadline, now)
        return sorted(due, key=due.__getitem__)

    def repair(self) -> None:
        """Restore the invariants after a change was cut short. The stamps say who is present."""
        stamps = self.stamps
        self.values = {key: value for key, value in self.values.items() if key in stamps}
        self.timeouts = {key: span for key, span in self.timeouts.items() if key in stamps}
        self.inherited = {key for key in self.inherited if key in stamps}
        self._magnitudes = dict(Counter(span.bit_length() for span in self.timeouts.values()))
        self._reindex()

    def check_invariants(self) -> None:
        """Raise `AssertionError` unless all that the class's account says is true."""
        assert not self._in_hand
        assert self.stamps.keys() >= {*self.values, *self.timeouts, *self.inherited}
        assert self.timeout_ns not in self.timeouts.values()
        assert self._magnitudes == Counter(span.bit_length() for span in self.timeouts.values())
        comes_up = self.index.times(self.stamps)
        for key, stamp in self.stamps.items():
            assert self.index.earliest <= comes_up[key] <= stamp + self.timeout_of(key), key

    def _set_timeout(self, key: K, timeout_ns: int) -> None:
        magnitudes = self._magnitudes
        if old := self.timeouts.get(key):
            magnitudes[bits := old.bit_length()] -= 1
            if not magnitudes[bits]:
                del magnitudes[bits]
        if timeout_ns != self.timeout_ns:
            self.timeouts[key] = timeout_ns
            self._longest_ever_ns = max(self._longest_ever_ns, timeout_ns)
            bits = timeout_ns.bit_length()
            magnitudes[bits] = magnitudes.get(bits, 0) + 1
        elif old:
            del self.timeouts[key]

    def _tidy(self) -> None:
        """Free what the keys that left have left behind, if that is worth the work."""
        count = len(self.stamps)
        self._peak = max(self._peak, count)
        self._tidy_at = self.departures + self.spare_entries // 16
        if self._stale > count + self.spare_entries:
            self._reindex()
        if self._peak > 8 * count + self.spare_entries:
            # A dict keeps its largest table for good, while a copy has one that fits.
            self.stamps, self.values = dict(self.stamps), dict(self.values)
            self.timeouts, self.inherited = dict(self.timeouts), {*self.inherited}
            self._peak = count

    def _reindex(self) -> None:
        """Start the index afresh. The work of filing is left to the next sweeps."""
        index = type(self.index)()
        index.restart(self.stamps)
        self.index, self._stale, self._in_hand = index, 0, {}
        self.arrivals, self.vacancies = NOWHERE, 0
