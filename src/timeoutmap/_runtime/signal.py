"""Waiting that suits threads and coroutines alike."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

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


class Errand(Future[R]):
    """A call on a thread of its own. A pool would refuse it once the main thread has returned."""

    def __init__(self, blocking: Callable[[], R]) -> None:
        super().__init__()
        self.thread = threading.Thread(
            None, self._run, "timeoutmap-errand", [blocking], daemon=True
        )
        self.thread.start()

    def _run(self, blocking: Callable[[], R]) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(blocking())
            except BaseException as error:
                self.set_exception(error)


async def off_loop(blocking: Callable[[], R]) -> R:
    """Run a call on a thread that is gone afterwards, as that of `asyncio.to_thread` is not."""
    import asyncio

    future = Errand(blocking)
    try:
        return await asyncio.wrap_future(future)
    finally:
        if future.done():
            future.thread.join()


async def in_place(blocking: Callable[[], R]) -> R:
    """What stands for `off_loop` where there is no loop."""
    return blocking()


def run_to_end(coroutine: Coroutine[Any, Any, R]) -> R:
    """Run a coroutine that never suspends. That is how threads and asyncio share one logic."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: R = done.value
        return result
    raise AssertionError("it suspended")


class Mailbox(Generic[R]):
    """A queue with one reader, to which any thread, finalizer or signal handler may write.

    `queue.SimpleQueue` would do, but before Python 3.13 its timed `get` waits for ever if the time
    runs out just as the wait is interrupted. A lock's timed `acquire` has no such fault.
    """

    def __init__(self) -> None:
        self._items: deque[R] = deque()
        self._reader: deque[Signal] = deque(maxlen=1)

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: R) -> None:
        self._items.append(item)
        with suppress(IndexError):
            self._reader.pop().set()

    def take(self, seconds: float) -> list[R]:
        """Return all the items, after waiting up to `seconds` for the first."""
        # Sign up before looking, or an item that came in between would wake no one.
        self._reader.append(signal := Signal())
        if not self._items:
            signal.wait(seconds)
        return [self._items.popleft() for _ in range(len(self._items))]
