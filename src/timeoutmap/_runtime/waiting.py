"""Waiting that suits threads and coroutines alike.

Logic that waits is written once, as a coroutine that is given a `Waiter`. With `Awaiting` it
suspends. With `Blocking` it never does, so `run_to_end` can run it on a plain thread.

Locks and `time.sleep` are looked up when they are used, since gevent may replace them at any time.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, TypeVar

from .._core.durations import SECOND_NS, Duration, nanoseconds

if TYPE_CHECKING:
    from asyncio import Future

R = TypeVar("R")

YIELD_SECONDS = 0.0001
"""A sleep that is just long enough for another thread to take the GIL."""


class Signal:
    """Set once, for one waiter. Unlike with `threading.Event`, setting it can never block."""

    __slots__ = ("_future", "_latch", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._future: Future[None] | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def set(self) -> None:
        self.is_set = True
        with suppress(RuntimeError):  # it was set already
            self._latch.release()
        if future := self._future:
            with suppress(RuntimeError):  # the waiter's loop has closed
                _Wakeup.add(future)

    def wait(self, seconds: float | None = None) -> bool:
        limit = -1 if seconds is None else min(max(seconds, 0), threading.TIMEOUT_MAX)
        return self.is_set or self._latch.acquire(timeout=limit)

    async def wait_async(self, seconds: float | None = None) -> bool:
        import asyncio

        loop = asyncio.get_running_loop()
        future = self._future = loop.create_future()
        # `set` writes the flag and then reads `_future`; this does the reverse, so neither misses.
        if not self.is_set:
            timer = None if seconds is None else loop.call_later(seconds, _resolve, future)
            try:
                await future
            finally:
                if timer:
                    timer.cancel()
        return self.is_set


def _resolve(future: "Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class _Wakeup:
    """The futures that one callback on their loop will resolve.

    One event may wake hundreds of readers. A callback for each would cost a write to the loop's
    pipe, and so a chance to lose the GIL, while the writer holds its lock.

    Ctrl-C can make a loop drop a callback, and the loop may be run again. Every later future would
    then join this and wait for ever, so the first that joins sends the callback a second time.
    """

    latest: ClassVar["_Wakeup | None"] = None

    def __init__(self, future: "Future[None]") -> None:
        self.loop: object = future.get_loop()  # until the callback begins
        self.futures = deque([future])
        self.is_sent_twice = False

    @classmethod
    def add(cls, future: "Future[None]") -> None:
        loop, wakeup = future.get_loop(), cls.latest
        if wakeup and wakeup.loop is loop:
            wakeup.futures.append(future)
            if not wakeup.is_sent_twice:
                loop.call_soon_threadsafe(wakeup.run)
                wakeup.is_sent_twice = True
            if wakeup.loop is loop:  # then the callback has yet to begin, and will find it
                return
        # Others may join it only once it is on its way, in case Ctrl-C comes in between.
        loop.call_soon_threadsafe((wakeup := cls(future)).run)
        cls.latest = wakeup

    def run(self) -> None:
        self.loop = None
        while self.futures:
            _resolve(self.futures.popleft())


class Mailbox(Generic[R]):
    """A queue with one reader, to which any thread, finalizer or signal handler may write.

    `queue.SimpleQueue` would do, but before Python 3.13 its timed `get` waits for ever if the time
    runs out just as the wait is interrupted. A lock's timed `acquire` has no such fault.
    """

    def __init__(self) -> None:
        self._items: deque[R] = deque()
        self._reader: deque[Signal] = deque(maxlen=1)

    def put(self, item: R) -> None:
        self._items.append(item)
        # The reader takes its own signal away, so a `put` that Ctrl-C cuts short can't lose it.
        with suppress(IndexError):
            self._reader[0].set()

    def take(self, seconds: float) -> list[R]:
        """Return all the items, after waiting up to `seconds` for the first."""
        # Sign up before looking, or an item that came in between would wake no one.
        self._reader.append(signal := Signal())
        if not self._items:
            signal.wait(seconds)
        self._reader.clear()
        return [self._items.popleft() for _ in range(len(self._items))]


class Blocking:
    """A caller who waits on its thread, for `timeout` at most in all."""

    blocks = True

    def __init__(self, timeout: Duration | None = None) -> None:
        self._until: float | None = None
        if timeout is not None:
            self._until = time.monotonic() + nanoseconds("timeout", timeout) / SECOND_NS

    def seconds_left(self) -> float | None:
        return None if self._until is None else max(self._until - time.monotonic(), 0)

    async def wait(self, signal: Signal, seconds: float | None = None) -> bool:
        """Wait for a signal, within `seconds` and the caller's own limit. Return if it came."""
        limits = [limit for limit in (seconds, self.seconds_left()) if limit is not None]
        return signal.wait(min(limits, default=None))

    async def let_others_run(self) -> None:
        time.sleep(YIELD_SECONDS)


class Awaiting:
    blocks = False

    def seconds_left(self) -> None:
        return None

    async def wait(self, signal: Signal, seconds: float | None = None) -> bool:
        return await signal.wait_async(seconds)

    async def let_others_run(self) -> None:
        import asyncio

        await asyncio.sleep(0)


Waiter: TypeAlias = Blocking | Awaiting


def run_to_end(coroutine: Coroutine[Any, Any, R]) -> R:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: R = done.value
        return result
    finally:
        coroutine.close()
    raise AssertionError("it suspended")


def weakly(method: Callable[..., R]) -> Callable[..., R | None]:
    """Return a function that calls `method`, unless its object has been dropped."""
    weak = weakref.WeakMethod(method)
    return lambda *args: None if (alive := weak()) is None else alive(*args)


class LoopWatch:
    """A loop that is blocked can't hear heartbeats, so the time of a map that it feeds must wait.

    The watch sends the loop one ping at a time. For as long as that has no answer, it is blocked.
    """

    def __init__(self) -> None:
        self._loop: Any = None
        self._even_stopped = False
        self._pinged_at: float | None = None

    def tie(self, loop: Any, even_stopped: bool = False) -> None:
        """Watch a loop, or none. Unless `even_stopped`, it counts only while it is running."""
        self._loop, self._even_stopped, self._pinged_at = loop, even_stopped, None

    @property
    def is_tied(self) -> bool:
        loop = self._loop
        return loop is not None and (
            not loop.is_closed() if self._even_stopped else loop.is_running()
        )

    def ping(self, on_answer: Callable[[], object] = lambda: None) -> float:
        """Have the loop call a function. Return the seconds for which an answer has been owed."""
        if not self.is_tied:
            return 0
        if (pinged_at := self._pinged_at) is not None:
            return monotonic() - pinged_at
        self._pinged_at = monotonic()
        with suppress(RuntimeError):  # it has closed just now
            self._loop.call_soon_threadsafe(self._answer, on_answer)
        return 0

    def _answer(self, on_answer: Callable[[], object]) -> None:
        self._pinged_at = None
        on_answer()
