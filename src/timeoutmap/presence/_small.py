"""Collections that are tiny for the usual person, and stay quick for one with 10,000 devices."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TypeAlias

from .._core.durations import NEVER

FEW = 8

Few: TypeAlias = tuple[Hashable, ...] | set[Hashable]
"""Distinct items: a tuple while there are few, which takes a quarter of a set's memory."""

_tie_breakers = count()


def plus(items: Few, item: Hashable) -> Few:
    if isinstance(items, set):
        items.add(item)
        return items
    if item in items:
        return items
    return (*items, item) if len(items) < FEW else {*items, item}


def minus(items: Few, item: Hashable) -> Few:
    if isinstance(items, set):
        items.discard(item)
        return items
    return tuple(each for each in items if each != item) if item in items else items


class Timers(dict[Hashable, int]):
    """Names with deadlines. Putting one off, or deleting one, is a plain change of the dict.

    Beyond a few there is also a heap, which holds each name no later than its deadline.
    """

    __slots__ = ("_heap",)

    def __init__(self, deadlines: dict[Hashable, int] | tuple[()] = ()) -> None:
        super().__init__(deadlines)
        self._heap: list[tuple[int, int, Hashable]] | None = None

    def start(self, name: Hashable, deadline: int) -> None:
        if self._heap is not None and deadline < self.get(name, NEVER):
            heappush(self._heap, (deadline, next(_tie_breakers), name))
        self[name] = deadline

    def soonest(self) -> int:
        if len(self) > FEW:
            return self._top()[0]
        self._heap = None
        return min(self.values()) if self else NEVER

    def pop_due(self, now: int) -> list[Hashable]:
        """Remove the names that are due, and return them."""
        due = []
        while self.soonest() <= now:
            due.append(self._top()[2] if self._heap else min(self, key=self.__getitem__))
            del self[due[-1]]
        return due

    def _top(self) -> tuple[int, int, Hashable]:
        if self._heap is None or len(self._heap) > 2 * len(self):
            self._heap = [(deadline, next(_tie_breakers), name) for name, deadline in self.items()]
            heapify(self._heap)
        heap = self._heap
        while (deadline := self.get(name := heap[0][2])) != heap[0][0]:
            heappop(heap)
            if deadline is not None:
                heappush(heap, (deadline, next(_tie_breakers), name))
        return heap[0]
