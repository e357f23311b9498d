"""The asyncio driver: polls are timers on the loop, and workers are tasks."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, cast

from .._core.errors import InvalidCall
from . import stdlib
from .calls import OnStart, is_ctrl_c
from .delivery import Delivery
from .drivers import MOST_WORKERS, Work

_IDLE_SECONDS = 3600

# Holds a `LoopCalls` for as long as one of its callbacks runs. It is a context variable, since the
# tasks that a callback starts and awaits (`wait_for`, `gather`) are part of that callback.
_running = contextvars.ContextVar[list[object]]("timeoutmap_callback")


class LoopCalls:
    def adapt(self, callback: Callable[..., object]) -> Callable[..., object]:
        return partial(self._call, callback)

    async def settle(self, result: object) -> None:
        await cast(Awaitable[object], result)

    async def call(self, function: Callable[[], object], on_start: OnStart) -> bool:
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
                await self._call(in_full)
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            on_start(lambda: None)  # nothing is left to cancel
        return not scope.expired()

    def is_interruption(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            return bool(task and task.cancelling())
        return isinstance(error, GeneratorExit) or is_ctrl_c(error)

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()  # each call marks its own context

    def is_working(self) -> bool:
        return self in _running.get(())

    async def _call(self, callback: Callable[..., object], *args: object) -> None:
        _running.set(running := list[object]([self]))
        try:
            result = callback(*args)
            # A task that the callback started and happened to return is not ours to wait for.
            if result is not None and inspect.isawaitable(result) and not asyncio.isfuture(result):
                await result
        finally:
            running.clear()


class LoopDriver:
    """Invariant: from `start` until all is delivered, the loop holds a handle of ours.

    A loop tells no one that it closes, but it does drop its handles, and we watch for that.
    """

    polls_on_thread = works_in_caller = False

    def __init__(self, work: Work) -> None:
        self._work, self.polls = work, not work.by_clock
        self.calls = LoopCalls()
        # Callbacks see the creator's context, not that of whichever request caused an event.
        self._context = contextvars.copy_context()
        self._reset(_running_loop())

    def _reset(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop  # until `start`, only the likely one
        self._home = threading.get_ident()
        self._delivery: Callable[[], Delivery[Any] | None] | None = None
        self._timer: Callable[[], asyncio.Handle | None] = lambda: None
        self._tasks: set[asyncio.Task[None]] = set()
        self._at_limit = False  # whether a worker was asked for while there were too many

    def find_loop(self) -> asyncio.AbstractEventLoop | None:
        if not self._delivery and not (self._loop and self._loop.is_running()):
            self._loop, self._home = _running_loop(), threading.get_ident()
        return self._loop

    def start(self, delivery: Delivery[Any]) -> None:
        loop = self.find_loop()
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
        return self.calls.is_working()

    def on_loop(self) -> bool:
        loop = self.find_loop()
        if loop is None or loop.is_closed():
            return False
        # Between two runs of a loop, the thread that would run it again mustn't wait either.
        return loop is _running_loop() if loop.is_running() else self._home == threading.get_ident()

    def join(self, seconds: float | None) -> bool:
        self.wake()
        return True

    def after_fork(self) -> None:
        self._reset(None)  # asyncio may not have heard of the fork yet, and name the parent's loop

    def _soon(self, function: Callable[..., None], *args: object) -> None:
        if self._loop:
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(function, *args, context=self._context.copy())

    def _poll(self) -> None:
        self._home = threading.get_ident()
        if timer := self._timer():
            timer.cancel()
        delay = self._work.poll(not self.polls)
        delivery = self._delivery and self._delivery()
        if delay is None and delivery and delivery.backlog:
            delay = _IDLE_SECONDS
        if delay is not None:
            self._watch(asyncio.get_running_loop().call_later(delay, self._poll))

    def _watch(self, handle: asyncio.Handle) -> None:
        self._timer = weakref.ref(handle, self._on_handle_dropped)

    def _on_handle_dropped(self, _: object) -> None:
        if self._loop and self._loop.is_closed():
            self._work.abandon()
            while self._tasks:
                with suppress(RuntimeError):  # a callback that awaits in its `finally`
                    self._tasks.pop().get_coro().close()

    def _add_worker(self, delivery: Delivery[Any]) -> None:
        self._at_limit = len(self._tasks) >= MOST_WORKERS
        if self._at_limit:
            return
        if not delivery.can_take():
            delivery.replace_spare()
            return
        task = asyncio.create_task(delivery.shift(), name="timeoutmap-worker")
        # A loop that is shutting down may never run it. That is no mistake to warn the user of.
        stdlib.allow_unfinished(task)
        task.add_done_callback(partial(self._on_worker_done, delivery))
        self._tasks.add(task)

    def _on_worker_done(self, delivery: Delivery[Any], task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or task.exception():  # perhaps before it began
            delivery.replace_spare()
        elif self._at_limit:
            self._add_worker(delivery)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
