"""Who hears which events."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from .signal import Signal

E = TypeVar("E")

Batch: TypeAlias = tuple[Iterator[E], int]
"""Events, and how many. They may be made as they are taken: a million objects that wait would
set the garbage collector off, which stops every thread."""

Describe: TypeAlias = Callable[[Any], Batch[Any]]


class Listener:
    """Something that hears the events of some topics, until it is cancelled."""

    def __init__(self, topics: Iterable[Hashable], leave: Callable[[Any], object] | None) -> None:
        self._topics = tuple(topics)
        self._active = True
        self._describe: Describe | None = None  # makes a snapshot, if this listener wants them
        self._leave = leave and weakref.WeakMethod(leave)  # a listener doesn't keep its map alive

    def cancel(self) -> None:
        """Hear no more events. A callback that is running is left to finish."""
        if self._active:
            self._active = False
            if self._leave and (leave := self._leave()):
                leave(self)


class Subscription(Listener):
    """A callback's registration. `cancel()`, or leaving its `with` block, ends it."""

    _callback: Callable[[Any], object]
    _attempts = 1
    _awaited = False  # whether the callback is a coroutine of ours, which suits every driver

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()


def calling(
    callback: Callable[[Any], object], attempts: int = 1, awaited: bool = False
) -> Subscription:
    """Return a subscription to no topic, for events that are handed to it directly."""
    subscription = Subscription((), None)
    subscription._callback, subscription._attempts = callback, attempts
    subscription._awaited = awaited
    return subscription


class Inbox(Listener, Generic[E]):
    """The events that wait for a stream's reader. The map writes here under its lock."""

    def __init__(
        self, topics: Iterable[Hashable], leave: Callable[[Any], object], limit: int
    ) -> None:
        super().__init__(topics, leave)
        end = weakref.WeakMethod(self.end)
        self._leave = weakref.WeakMethod(leave, lambda _: (alive := end()) and alive())
        self.snapshot: Iterator[E] = iter(())
        self.events: deque[E] = deque()
        self.overrun = False  # whether events are being dropped
        self.gap = False  # whether the reader has yet to be told so
        self.readers: list[Signal] = []
        self._limit = limit

    def put(self, events: list[E]) -> object:
        """Add events. Return what had to be dropped, for the caller to release."""
        if len(self.events) + len(events) > self._limit and not self.overrun:
            return self.overflow()
        if not self.overrun:
            self.events += events
            self.wake()
        return None

    def overflow(self) -> object:
        dropped = self.snapshot, self.events
        self.overrun = self.gap = True
        self.snapshot, self.events = iter(()), deque()
        self.wake()
        return dropped

    def cancel(self) -> None:
        super().cancel()
        self.wake()

    def end(self) -> None:
        """Cancel on behalf of the map, which needs no telling."""
        self._active = False
        self.wake()

    def wake(self) -> None:
        while self.readers:
            with suppress(IndexError):  # another thread took the last one
                self.readers.pop().set()


class Audience(NamedTuple):
    """A topic's listeners. It is immutable, so an event goes to those of the time of its issue."""

    subscriptions: tuple[Subscription, ...] = ()
    inboxes: tuple[Inbox[Any], ...] = ()

    @staticmethod
    def union(audiences: "list[Audience]") -> "Audience":
        if len(audiences) == 1:
            return audiences[0]
        subscriptions, inboxes = zip(*audiences, strict=True)
        return Audience(tuple(chain(*subscriptions)), tuple(chain(*inboxes)))

    def including(self, listener: Listener) -> "Audience":
        if isinstance(listener, Subscription):
            return Audience((*self.subscriptions, listener), self.inboxes)
        assert isinstance(listener, Inbox)
        return Audience(self.subscriptions, (*self.inboxes, listener))

    def without(self, listener: Listener) -> "Audience":
        return Audience(
            tuple([each for each in self.subscriptions if each is not listener]),
            tuple([each for each in self.inboxes if each is not listener]),
        )
