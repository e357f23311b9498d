"""The asyncio driver: polls are timers on the loop, and workers are tasks."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from .._core.errors import InvalidCall
from .delivery import Delivery
from .drivers import Driver, Owner

_IDLE_SECONDS = 3600

# Holds a weak reference to the owner for as long as one of its callbacks runs. A context variable,
# since tasks that a callback starts and awaits (`wait_for`, `gather`) are part of it.
_running = contextvars.ContextVar[list[object]]("timeoutmap_callback")


class LoopDriver(Driver):
    """Invariant: from `start` until all is delivered, the loop holds a handle of ours.

    A loop tells no one that it closes, but it does drop its handles, and we watch for that.
    """

    max_workers = 1000

    def __init__(self, owner: Owner, polls: bool) -> None:
        super().__init__(owner)
        self._polls = polls
        self._loop = _running_loop()  # until `start`, only the likely one
        self._home = threading.get_ident()
        self._delivery: Callable[[], Delivery[Any] | None] | None = None
        self._timer: Callable[[], asyncio.Handle | None] = lambda: None
        self._tasks: set[asyncio.Task[None]] = set()
        # Callbacks see the creator's context, not that of whichever request caused an event.
        self._context = contextvars.copy_context()

    def _adapt(self, callback: Callable[..., object]) -> Callable[..., object]:
        self._find_loop()
        return partial(_call, self._owner, callback)

    async def settle(self, result: object) -> None:
        await cast(Awaitable[object], result)

    async def call(
        self, function: Callable[[], object], on_start: Callable[[Callable[[], object]], object]
    ) -> None:
        loop = asyncio.get_running_loop()

        async def in_full() -> None:
            if inspect.isawaitable(result := function()):  # a future too, such as `gather`'s
                await result

        def expire() -> None:
            with suppress(RuntimeError):  # it has ended meanwhile
                scope.reschedule(0)

        def interrupt() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(expire)

        try:
            async with asyncio.timeout(None) as scope:
                on_start(interrupt)
                await _call(self._owner, in_full)
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            on_start(int)

    def is_interruption(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            return bool(task and task.cancelling())
        return isinstance(error, GeneratorExit) or super().is_interruption(error)

    def can_start(self) -> bool:
        return self._find_loop() is not None

    def start(self, delivery: Delivery[Any]) -> None:
        loop = self._find_loop()
        if loop is None:
            raise InvalidCall('driver="asyncio" needs a running event loop at its first use')
        self._delivery = weakref.ref(delivery)
        self._watch(loop.call_soon_threadsafe(self._poll, context=self._context.copy()))
        if delivery.spare_hired:  # before there was a loop to ask
            delivery.replace_spare()

    def wake(self) -> None:
        if self._delivery:
            self._soon(self._poll)

    def hire(self, delivery: Delivery[Any]) -> None:
        self._soon(self._add_worker, delivery)

    def in_callback(self) -> bool:
        return any(owner is self._owner for owner in _running.get(()))

    def on_loop(self) -> bool:
        loop = self._find_loop()
        if loop is None or loop.is_closed():
            return False
        # Between two runs of a loop, the thread that would run it again mustn't wait either.
        return loop is _running_loop() if loop.is_running() else self._home == threading.get_ident()

    def lend_thread(self, delivery: Delivery[Any], until: float | None = None) -> bool:
        return False

    def join(self, seconds: float | None) -> bool:
        self.wake()
        return True

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        if not self._delivery and not (self._loop and self._loop.is_running()):
            self._loop, self._home = _running_loop(), threading.get_ident()
        return self._loop

    def _soon(self, function: Callable[..., None], *args: object) -> None:
        if self._loop:
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(function, *args, context=self._context.copy())

    def _poll(self) -> None:
        self._home = threading.get_ident()
        if timer := self._timer():
            timer.cancel()
        owner, delay = self._owner(), None
        if owner is not None and (self._polls or owner._closed):
            delay = owner._poll()
        elif owner is not None:
            delay = _IDLE_SECONDS
        delivery = self._delivery and self._delivery()
        if delay is None and delivery and delivery.backlog:
            delay = _IDLE_SECONDS
        if delay is not None:
            self._watch(asyncio.get_running_loop().call_later(delay, self._poll))

    def _watch(self, handle: asyncio.Handle) -> None:
        self._timer = weakref.ref(handle, self._on_handle_dropped)

    def _on_handle_dropped(self, _: object) -> None:
        if self._loop and self._loop.is_closed():
            if (owner := self._owner()) is not None:
                owner._abandon()
            while self._tasks:
                with suppress(RuntimeError):  # a callback that awaits in its `finally`
                    self._tasks.pop().get_coro().close()

    def _add_worker(self, delivery: Delivery[Any]) -> None:
        if not delivery.has_work:
            delivery.replace_spare()
            return
        shift = delivery.shift()
        task = asyncio.create_task(shift, name="timeoutmap-worker")
        # A loop that is shutting down may never run it. That is no mistake to warn the user of.
        task._log_destroy_pending = False  # type: ignore[attr-defined]
        task.add_done_callback(partial(self._on_worker_done, delivery))
        self._tasks.add(task)

    def _on_worker_done(self, delivery: Delivery[Any], task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or task.exception():  # perhaps before it began
            delivery.replace_spare()


async def _call(owner: object, callback: Callable[..., object], *args: object) -> None:
    _running.set(running := [owner])
    try:
        result = callback(*args)
        # A task that the callback started and happened to return is not ours to wait for.
        if result is not None and inspect.isawaitable(result) and not asyncio.isfuture(result):
            await result
    finally:
        running.clear()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
