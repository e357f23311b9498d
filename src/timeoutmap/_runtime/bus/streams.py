"""Events for `for` and `async for`."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, Self

from ..._core.events import Gap
from ..waiting import Signal
from .listeners import E, Inbox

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
