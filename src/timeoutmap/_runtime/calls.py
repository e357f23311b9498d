"""How a user's function is called, and how that is done where there is no event loop."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from .._core.errors import InvalidType

OnStart = Callable[[Callable[[], object]], object]


class Calls(Protocol):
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


def is_ctrl_c(error: BaseException) -> bool:
    on_main = threading.current_thread() is threading.main_thread()
    return on_main and isinstance(error, KeyboardInterrupt)


def _needs_asyncio(problem: str) -> InvalidType:
    return InvalidType(f'{problem}, and this driver has no event loop; pass driver="asyncio"')
