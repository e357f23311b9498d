"""What a driver is, and the manual one, which the others build on."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, Protocol

from .._core.errors import InvalidType
from .delivery import Delivery
from .signal import run_to_end


class Owner(Protocol):
    """What a driver needs of the object that it drives."""

    _closed: bool

    def _poll(self) -> float | None:
        """Do a bounded piece of work. Return the seconds until the next, or `None` if closed."""

    def _abandon(self) -> None:
        """Close at once, because no callback can run any more."""


class Driver:
    """Decides where polls and callbacks run. This one, the manual driver, leaves both to callers.

    A driver holds its owner weakly, so that a map that is dropped can stop by itself.
    """

    max_workers = sys.maxsize

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)
        self._in_shift: set[int] = set()

    def accept(self, name: str, callback: Callable[..., object]) -> Callable[..., object]:
        """Check the callback given for the parameter `name`, and return what to call for it."""
        if not callable(callback):
            raise InvalidType(f"{name} must be callable, not {callback!r}")
        return self._adapt(callback)

    def _adapt(self, callback: Callable[..., object]) -> Callable[..., object]:
        called = callback if inspect.isfunction(callback) else type(callback).__call__
        if inspect.iscoroutinefunction(called) or (
            called is not callback and inspect.iscoroutinefunction(callback)
        ):
            name = getattr(callback, "__qualname__", repr(callback))
            raise _needs_asyncio(f"{name} is a coroutine function")
        return callback

    async def settle(self, result: object) -> None:
        """Deal with what a callback returned."""
        if inspect.iscoroutine(result):
            result.close()
            raise _needs_asyncio(f"a callback returned the coroutine {result.__qualname__}")

    async def call(
        self, function: Callable[[], object], on_start: Callable[[Callable[[], object]], object]
    ) -> None:
        """Run a user's function. If it can be cancelled, give `on_start` the means to."""
        if (result := function()) is not None:
            await self.settle(result)

    def is_interruption(self, error: BaseException) -> bool:
        """Tell an exception that is meant for the worker from a callback's failure."""
        on_main = threading.current_thread() is threading.main_thread()
        return on_main and isinstance(error, KeyboardInterrupt)

    def can_start(self) -> bool:
        return True

    def start(self, delivery: Delivery[Any]) -> None:
        """Begin to poll."""

    # `wake` and `hire` are called under the owner's lock, perhaps by a finalizer: neither blocks.

    def wake(self) -> None:
        """Poll soon."""

    def hire(self, delivery: Delivery[Any]) -> None:
        """Have a worker run `delivery.shift()` soon."""

    def in_callback(self) -> bool:
        """Whether the caller is one of those whom a `flush` or a `close` would wait for."""
        return threading.get_ident() in self._in_shift

    def on_loop(self) -> bool:
        """Whether callbacks can't run for as long as the caller blocks."""
        return False

    def lend_thread(self, delivery: Delivery[Any], until: float | None = None) -> bool:
        """Run the waiting callbacks here, if this driver does so. Return whether any ran."""
        mark, ran = delivery.issued, False
        while delivery.has_work_before(mark) and not (ran and until and monotonic() > until):
            self._work(delivery)
            ran = True
        return ran

    def join(self, seconds: float | None) -> bool:
        """Stop, now that the owner is closed and its events delivered. Return whether in time."""
        return True

    def at_exit(self, delivery: Delivery[Any]) -> bool:
        """Return whether the events that are waiting will be delivered if the exit waits."""
        return False

    @contextmanager
    def working(self) -> Iterator[None]:
        """Count the calling thread as a worker."""
        worker = threading.get_ident()
        outermost = worker not in self._in_shift
        try:
            self._in_shift.add(worker)
            yield
        finally:
            if outermost:
                self._in_shift.discard(worker)

    def _work(self, delivery: Delivery[Any]) -> None:
        with self.working():
            run_to_end(delivery.shift())


def _needs_asyncio(problem: str) -> InvalidType:
    return InvalidType(f'{problem}, and this driver has no event loop; pass driver="asyncio"')
