"""Collections that are tiny for the usual person, and stay quick for one with 10,000 devices.

A dict with one entry takes four times the memory of a pair. So each collection is flat while it
holds a few, and then changes its form. A change therefore returns the collection to go on with.
"""

from collections.abc import Hashable, Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, TypeAlias

from .._core.durations import NEVER

_FEW = 8

_tie_breakers = count()

Names: TypeAlias = tuple[Hashable, ...] | set[Hashable]


def plus(names: Names, name: Hashable) -> Names:
    if isinstance(names, set):
        names.add(name)
        return names
    if name in names:
        return names
    return (*names, name) if len(names) < _FEW else {*names, name}


def minus(names: Names, name: Hashable) -> Names:
    if isinstance(names, set):
        names.discard(name)
        return names
    return tuple(each for each in names if each != name) if name in names else names


class FewTimers(list[Any]):
    """Names with deadlines: a name, its deadline, the next name, and so on."""

    __slots__ = ()

    def names(self) -> list[Hashable]:
        return self[::2]

    def size(self) -> int:
        return len(self) // 2

    def get(self, name: Hashable) -> int | None:
        names = self[::2]
        return self[2 * names.index(name) + 1] if name in names else None

    def start(self, name: Hashable, deadline: int) -> "Timers":
        if name in (names := self[::2]):
            self[2 * names.index(name) + 1] = deadline
            return self
        if len(names) < _FEW:
            return FewTimers([*self, name, deadline])  # a list that has grown keeps spare room
        return ManyTimers(zip([*names, name], [*self[1::2], deadline], strict=True))

    def stop(self, name: Hashable) -> None:
        place = 2 * self[::2].index(name)
        del self[place : place + 2]

    def first(self) -> tuple[int, Hashable]:
        """Return the earliest deadline, and its name."""
        if len(self) <= 2:
            return (self[1], self[0]) if self else (NEVER, None)
        deadline = min(deadlines := self[1::2])
        return deadline, self[2 * deadlines.index(deadline)]


class ManyTimers(dict[Hashable, int]):
    """Beside the dict there is a heap, which holds each name no later than its deadline."""

    __slots__ = ("_heap",)

    def __init__(self, deadlines: Iterable[tuple[Hashable, int]]) -> None:
        super().__init__(deadlines)
        self._rebuild()

    def names(self) -> list[Hashable]:
        return list(self)

    def size(self) -> int:
        return len(self)

    def start(self, name: Hashable, deadline: int) -> "Timers":
        if deadline < self.get(name, NEVER + 1):
            heappush(self._heap, (deadline, next(_tie_breakers), name))
        self[name] = deadline
        if len(self._heap) > 2 * len(self) + _FEW:
            self._rebuild()
        return self

    def stop(self, name: Hashable) -> None:
        del self[name]

    def first(self) -> tuple[int, Hashable]:
        heap = self._heap
        while heap and (deadline := self.get(name := heap[0][2])) != heap[0][0]:
            heappop(heap)
            if deadline is not None:
                heappush(heap, (deadline, next(_tie_breakers), name))
        return (heap[0][0], heap[0][2]) if heap else (NEVER, None)

    def _rebuild(self) -> None:
        self._heap = [(deadline, next(_tie_breakers), name) for name, deadline in self.items()]
        heapify(self._heap)


Timers: TypeAlias = FewTimers | ManyTimers

NO_TIMERS = FewTimers()
"""Everyone may share it, since `start` leaves an empty one as it is."""


def rebuilt(timers: Timers) -> Timers:
    return ManyTimers(timers.items()) if isinstance(timers, ManyTimers) else timers


class FewHolds(tuple[Hashable, ...]):
    """Who holds a user's membership of which room: a room, a holder, a room, and so on."""

    __slots__ = ()

    def pairs(self) -> Iterator[tuple[Hashable, Hashable]]:
        return zip(self[::2], self[1::2], strict=True)

    def rooms(self) -> Iterable[Hashable]:
        return dict.fromkeys(self[::2])

    def has(self, room: Hashable, holder: Hashable) -> bool:
        return (room, holder) in self.pairs()

    def has_room(self, room: Hashable) -> bool:
        return room in self[::2]

    def holders_of(self, room: Hashable) -> list[Hashable]:
        return [holder for each, holder in self.pairs() if (each,) == (room,)]

    def rooms_of(self, holder: Hashable) -> list[Hashable]:
        return [room for room, each in self.pairs() if (each,) == (holder,)]

    def add(self, room: Hashable, holder: Hashable) -> "Holds":
        if self.has(room, holder):
            return self
        if len(self) < 2 * _FEW:
            return FewHolds((*self, room, holder))
        return ManyHolds([*self.pairs(), (room, holder)])

    def discard(self, room: Hashable, holder: Hashable) -> "Holds":
        return FewHolds(each for pair in self.pairs() if pair != (room, holder) for each in pair)


class ManyHolds:
    __slots__ = ("_by_holder", "_by_room")

    def __init__(self, pairs: Iterable[tuple[Hashable, Hashable]]) -> None:
        self._by_room: dict[Hashable, dict[Hashable, None]] = {}
        self._by_holder: dict[Hashable, dict[Hashable, None]] = {}
        for room, holder in pairs:
            self.add(room, holder)

    def pairs(self) -> Iterator[tuple[Hashable, Hashable]]:
        return ((room, holder) for room, holders in self._by_room.items() for holder in holders)

    def rooms(self) -> Iterable[Hashable]:
        return self._by_room

    def has(self, room: Hashable, holder: Hashable) -> bool:
        return holder in self._by_room.get(room, ())

    def has_room(self, room: Hashable) -> bool:
        return room in self._by_room

    def holders_of(self, room: Hashable) -> list[Hashable]:
        return list(self._by_room.get(room, ()))

    def rooms_of(self, holder: Hashable) -> list[Hashable]:
        return list(self._by_holder.get(holder, ()))

    def add(self, room: Hashable, holder: Hashable) -> "Holds":
        self._by_room.setdefault(room, {})[holder] = None
        self._by_holder.setdefault(holder, {})[room] = None
        return self

    def discard(self, room: Hashable, holder: Hashable) -> "Holds":
        for index, key, item in (self._by_room, room, holder), (self._by_holder, holder, room):
            if item in index.get(key, ()):
                del index[key][item]
                if not index[key]:
                    del index[key]
        return self


Holds: TypeAlias = FewHolds | ManyHolds

NO_HOLDS = FewHolds()
