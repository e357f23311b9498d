"""Calling users' functions, and dealing with what they return or raise."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, Protocol

from .._core.errors import DataLost, InvalidType
from .._core.events import Gap
from .._core.logger import log
from .listeners import Callback, E
from .lock import StateLock

OnStart = Callable[[Callable[[], object]], object]


class Calls(Protocol):
    """How a driver calls a function: plainly on a thread, or on an event loop."""

    def adapt(self, callback: Callable[..., object]) -> Callable[..., object]:
        """Return what to call for a user's callback, or refuse it."""

    async def settle(self, result: object) -> None:
        """Deal with what an adapted callback returned."""

    async def call(self, function: Callable[[], object], on_start: OnStart) -> bool:
        """Run a user's function, and return whether it came to its own end.

        If it can be cancelled, give `on_start` the means to.
        """

    def is_interruption(self, error: BaseException) -> bool:
        """Tell an exception that is meant for the worker from a callback's failure."""

    def working(self) -> AbstractContextManager[None]:
        """Count the caller as a worker for the length of a block."""


class PlainCalls:
    def __init__(self) -> None:
        self._workers: set[int] = set()

    def adapt(self, callback: Callable[..., object]) -> Callable[..., object]:
        called = callback if inspect.isfunction(callback) else type(callback).__call__
        if inspect.iscoroutinefunction(called) or (
            called is not callback and inspect.iscoroutinefunction(callback)
        ):
            name = getattr(callback, "__qualname__", repr(callback))
            raise _needs_asyncio(f"{name} is a coroutine function")
        return callback

    async def settle(self, result: object) -> None:
        if inspect.iscoroutine(result):
            result.close()
            raise _needs_asyncio(f"a callback returned the coroutine {result.__qualname__}")

    async def call(self, function: Callable[[], object], on_start: OnStart) -> bool:
        await self.settle(function())
        return True

    def is_interruption(self, error: BaseException) -> bool:
        return is_ctrl_c(error)

    @contextmanager
    def working(self) -> Iterator[None]:
        worker = threading.get_ident()
        outermost = worker not in self._workers
        try:
            self._workers.add(worker)
            yield
        finally:
            if outermost:
                self._workers.discard(worker)

    def is_working(self) -> bool:
        return threading.get_ident() in self._workers

    def after_fork(self) -> None:
        self._workers.clear()


class Caller(Generic[E]):
    """Calls an event's callbacks. What one raises is reported, and stops no other."""

    def __init__(
        self,
        lock: StateLock,
        calls: Calls,
        lane_of: Callable[[E], Hashable],
        on_error: Callable[..., object] | None,
    ) -> None:
        self._lock, self._calls, self._lane_of, self._on_error = lock, calls, lane_of, on_error
        self.errors = 0

    async def call_all(self, event: E, callbacks: tuple[Callback, ...]) -> None:
        for callback in callbacks:
            if callback.active:
                try:
                    if (result := callback.function(event)) is not None:
                        await (result if callback.is_ours else self.settle(result))
                except BaseException as error:
                    await self.report(error, event)

    async def settle(self, result: object) -> None:
        """Deal with what a user's function returned."""
        if result is not None:
            await self._calls.settle(result)

    async def report(self, error: BaseException, event: E) -> None:
        """Hand a callback's failure to `on_error`, or raise it if it is meant for the worker."""
        if self._calls.is_interruption(error):
            raise error
        self._lock.run(self._count_error)
        # The log names the event's kind and lane. Not its value, which may be a session's secrets.
        about = type(event).__name__, self._lane_of(event)
        if self._on_error is None:
            if isinstance(event, Gap) and isinstance(error, DataLost) and not error.__cause__:
                log.error("%s", error)  # we raised it, so a traceback would say nothing
            elif event is None:  # a scheduler's store has failed, which concerns no one run
                log.error("%s", error, exc_info=error)
            else:
                log.error("error while handling %s for %r", *about, exc_info=error)
            return
        try:
            await self.settle(self._on_error(error, event))
        except BaseException as failure:
            if self._calls.is_interruption(failure):
                raise
            log.exception("on_error raised on %s for %r", *about)

    def _count_error(self) -> None:
        self.errors += 1


def is_ctrl_c(error: BaseException) -> bool:
    on_main = threading.current_thread() is threading.main_thread()
    return on_main and isinstance(error, KeyboardInterrupt)


def _needs_asyncio(problem: str) -> InvalidType:
    return InvalidType(f'{problem}, and this driver has no event loop; pass driver="asyncio"')
