"""Waiting that suits threads and coroutines alike."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

R = TypeVar("R")


class Signal:
    """Set once, for one waiter. Unlike with `threading.Event`, setting it can never block."""

    __slots__ = ("_latch", "_wake", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._wake: Callable[[], object] | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def set(self) -> None:
        self.is_set = True
        self._latch.release()
        if self._wake:
            with suppress(RuntimeError):  # the waiter's loop has closed
                self._wake()

    def wait(self, seconds: float | None = None) -> bool:
        limit = -1 if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX)
        return self._latch.acquire(timeout=limit)

    async def wait_async(self) -> None:
        import asyncio

        loop, event = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(event.set)
        # `set` writes the flag and then reads `_wake`; this does the reverse, so neither misses.
        if not self.is_set:
            await event.wait()


async def off_loop(blocking: Callable[[], R]) -> R:
    """Run a call on a thread that is gone afterwards, as that of `asyncio.to_thread` is not."""
    import asyncio

    pool = ThreadPoolExecutor(1, "timeoutmap-helper")
    future = pool.submit(blocking)
    try:
        return await asyncio.wrap_future(future)
    finally:
        pool.shutdown(wait=future.done())
