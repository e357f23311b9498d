"""Who hears which events."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeAlias, TypeVar

from .._core.events import Gap
from .waiting import Signal

E = TypeVar("E")

Batch: TypeAlias = tuple[Iterator[E], int]
"""Events, and how many. They may be made as they are taken: a million objects that wait would
set the garbage collector off, which stops every thread."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Callback:
    """A function that hears the events of some topics, or those that are handed to it directly."""

    function: Callable[[Any], Any]
    topics: tuple[Hashable, ...] = ()
    initial: bool = False  # whether it wants a snapshot first, and after each gap
    is_ours: bool = False  # whether it is a coroutine function of ours, which suits every driver
    active: bool = True

    def end(self) -> None:
        self.active = False


class Inbox(Generic[E]):
    """The events that wait for a stream's reader. The bus writes here under the lock.

    An inbox that has no reader keeps nothing, and hands its events to `forward`.
    """

    def __init__(
        self,
        topics: Iterable[Hashable],
        initial: bool,
        limit: int,
        forward: Callable[[list[E]], object] | None = None,
    ) -> None:
        self.topics, self.initial, self.active = tuple(topics), initial, True
        self.snapshot: Iterator[E] = iter(())
        self.events: deque[E] = deque()
        self.overrun = False  # whether events are being dropped
        self.gap = False  # whether the reader has yet to be told so
        self.readers: list[Signal] = []
        self._limit, self._forward = limit, forward

    def put(self, events: list[E]) -> object:
        """Add events. Return what had to be dropped, for the caller to release."""
        if self._forward:
            return self._forward(events)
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

    def end(self) -> None:
        self.active = False
        self.wake()

    def wake(self) -> None:
        for signal in self.readers[:]:
            signal.set()
            with suppress(ValueError):  # its reader was cancelled just now
                self.readers.remove(signal)


Listener: TypeAlias = Callback | Inbox[Any]


class Audience:
    """A topic's listeners. Adding or removing one costs the same however many there are."""

    __slots__ = ("_callbacks", "_frozen", "inboxes")

    def __init__(self) -> None:
        self.inboxes: dict[Inbox[Any], None] = {}
        self._callbacks: dict[Callback, None] = {}
        self._frozen: tuple[Callback, ...] | None = ()  # `callbacks`, unless they have changed

    def __bool__(self) -> bool:
        return bool(self._callbacks or self.inboxes)

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """They are immutable, so that an event goes to those of the time of its issue."""
        if self._frozen is None:
            self._frozen = tuple(self._callbacks)
        return self._frozen

    def add(self, listener: Listener) -> None:
        if isinstance(listener, Callback):
            self._frozen, self._callbacks[listener] = None, None
        else:
            self.inboxes[listener] = None

    def discard(self, listener: Listener) -> None:
        if isinstance(listener, Callback):
            self._frozen = None
            self._callbacks.pop(listener, None)
        else:
            self.inboxes.pop(listener, None)


class Subscription:
    """A callback's registration. `cancel()`, or leaving its `with` block, ends it."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        self._cancel = cancel

    def cancel(self) -> None:
        """Hear no more events. A callback that is running is left to finish."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()


# A coroutine that always finds an event waiting would otherwise never let its loop run.
_EVENTS_BETWEEN_YIELDS = 256


class Stream(Generic[E]):
    """Events in the order of their issue, for `for` or `async for`.

        with online.events(initial=True) as events:
            for event in events:
                print(event)

    Leaving a `with` or `async with` block ends the stream, as closing the map does. The events
    that were waiting can still be read.
    """

    def __init__(
        self,
        inbox: Inbox[E],
        cancel: Callable[[], object],
        resume: Callable[[], object],
        may_block: Callable[[], object],
    ) -> None:
        self._inbox = inbox
        self._cancel = cancel
        self._resume = resume
        self._may_block = may_block
        self._reading = threading.RLock()  # among readers only: the map never waits for it
        self._taken = 0

    @property
    def backlog(self) -> int:
        """How many events wait to be read, not counting a snapshot."""
        return len(self._inbox.events)

    def close(self) -> None:
        """End the stream."""
        self._cancel()

    def _take(self) -> E | Gap | Signal | None:
        """Return the next event, or a signal to wait for, or `None` at the end."""
        inbox, signal = self._inbox, None
        with self._reading:
            while True:
                # Read this first: whatever came before the end is then found below.
                active = inbox.active
                if inbox.gap:
                    inbox.gap = False
                    self._resume()
                    return Gap()
                snapshot, events = inbox.snapshot, inbox.events
                if (event := next(snapshot, None)) is not None:
                    return event
                if events:
                    return events.popleft()
                if not active:  # it may have ended just before we signed up, and so woken no one
                    return None
                if signal:
                    return signal
                # Look once more after signing up, or an event in between would wake no one.
                inbox.readers.append(signal := Signal())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> E | Gap:
        while isinstance(taken := self._take(), Signal):
            self._may_block()
            taken.wait()
        if taken is None:
            raise StopIteration
        return taken

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E | Gap:
        self._taken += 1
        if self._taken % _EVENTS_BETWEEN_YIELDS == 0:
            import asyncio

            await asyncio.sleep(0)
        while isinstance(taken := self._take(), Signal):
            try:
                await taken.wait_async()
            finally:
                with suppress(ValueError):  # it is still there only after a cancellation
                    self._inbox.readers.remove(taken)
        if taken is None:
            raise StopAsyncIteration
        return taken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
