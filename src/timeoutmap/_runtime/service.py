"""What every public class shares: its driver, sweeping, flushing and the lifecycle."""

import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor
from time import monotonic, sleep
from typing import Any, Literal, NoReturn, Self, TypeAlias

from .._core.arguments import one_of
from .._core.durations import SECOND, Duration, nanoseconds
from .._core.errors import Closed, InvalidCall, InvalidType, InvalidValue
from . import process
from .delivery import Delivery, Flush
from .drivers import Driver
from .listeners import E
from .publisher import Publisher, refuse_on_loop
from .threads import ThreadDriver
from .turns import BREATH_SECONDS

DriverName: TypeAlias = Literal["thread", "asyncio", "manual"]
ErrorHandler: TypeAlias = Callable[[BaseException, Any], object]


class Service(Publisher[E]):
    """It starts with the first write or on `with`, and once closed it stays closed."""

    __slots__ = (
        "_closed",
        "_driver_name",
        "_has_poller",
        "_on_error",
        "_started",
    )

    _max_workers = 32
    _known_as = ""  # to users, if they hold it through another class

    def __init__(
        self,
        driver: DriverName,
        executor: Executor | None,
        on_error: ErrorHandler | None,
        has_poller: bool = True,
    ) -> None:
        super().__init__()
        self._driver_name = one_of("driver", driver, ("thread", "asyncio", "manual"))
        if executor is not None and not callable(getattr(executor, "submit", None)):
            raise InvalidType(f"executor must be a concurrent.futures.Executor, not {executor!r}")
        if executor is not None and self._driver_name != "thread":
            raise InvalidValue(f'only driver="thread" uses an executor, not driver={driver!r}')
        self._has_poller = has_poller and self._driver_name != "manual"
        self._on_error = on_error
        self._closed = False
        self._equip(executor)

    def _equip(self, executor: Executor | None) -> None:
        self._started = self._open = False
        if self._driver_name == "asyncio":
            from .loop import LoopDriver  # asyncio is slow to import

            self._driver = LoopDriver(self, self._has_poller)
        else:
            self._driver = (
                ThreadDriver(self, executor, self._max_workers)
                if self._has_poller
                else Driver(self)
            )
        on_error = self._on_error
        if on_error is not None:
            on_error = self._driver.accept("on_error", on_error)
        self._delivery = Delivery(self._lock, self._line, self._driver, self._lane_of, on_error)
        process.finish_at_exit(self._delivery)

    # What a subclass provides.

    @staticmethod
    @abstractmethod
    def _lane_of(event: Any) -> Hashable:
        """Return what `event` is about. Events about the same thing are delivered in order."""

    @abstractmethod
    def _poll(self) -> float | None: ...

    @abstractmethod
    def _settle(self) -> Iterator[int]:
        """Issue the events that are due, in short steps. Yield how many timeouts each found.

        Once closed, the last step calls `_end_streams`.
        """

    def _before_flush(self, until: float | None) -> None:
        """Issue the events that `flush` should wait for, if that takes any work."""

    async def _before_flush_async(self) -> None:
        pass

    def _on_start(self) -> None:
        """Called under the lock as polling begins."""

    def _on_close(self) -> None:
        """Called once, under the lock."""

    # Sweeping and flushing.

    def _catch_up(self) -> int:
        total = 0
        for steps, count in enumerate(self._settle()):
            total += count
            if steps % 2:
                sleep(BREATH_SECONDS)
        return total

    def sweep(self) -> int:
        """Time out what is due now, and return how many that was.

        Under the manual driver or a manual clock, this also runs the callbacks that are waiting.
        """
        count = self._catch_up()
        self._lend_thread()
        return count

    def _lend_thread(self) -> bool:
        return not self._is_inside() and self._driver.lend_thread(self._delivery)

    def flush(self, timeout: Duration | None = None) -> None:
        """Wait until the callbacks have handled every event issued so far.

        Raises `TimeoutError` if that takes longer than `timeout`.
        """
        until = deadline_for(timeout)
        self._refuse_in_callback("flush")
        refuse_on_loop(self._driver, "flush()", "await aflush()")
        self._before_flush(until)
        self._wait_for_callbacks(until)

    async def aflush(self) -> None:
        """Do what `flush` does, without blocking the event loop."""
        self._refuse_in_callback("aflush")
        if not self._closed:
            await self._before_flush_async()
        flush = self._begin_flush(None)
        try:
            await flush.done.wait_async()
        finally:
            self._end_flush(flush)

    def _wait_for_callbacks(self, until: float | None) -> None:
        flush = self._begin_flush(until)
        try:
            if not flush.done.wait(time_left(until)):
                raise TimeoutError(f"callbacks have yet to handle {flush.remaining} event(s)")
        finally:
            self._end_flush(flush)

    def _begin_flush(self, until: float | None) -> Flush:
        flush = self._step(self._delivery.begin_flush)
        assert flush, "callers who hold the lock were refused"
        self._driver.lend_thread(self._delivery, until)
        return flush

    def _end_flush(self, flush: Flush) -> None:
        with self._lock:
            if flush in self._delivery.flushes:
                self._delivery.flushes.remove(flush)

    def _is_inside(self) -> bool:
        return self._driver.in_callback() or self._holds_lock() or sys.is_finalizing()

    def _refuse_in_callback(self, name: str) -> None:
        if self._is_inside():
            raise InvalidCall(f"{name}() was called from a callback, and would wait for itself")

    # The lifecycle.

    def _prepare_write(self) -> None:
        with self._lock:
            if self._started or self._closed:
                return
            self._started = True
        try:
            self._driver.start(self._delivery)
        except BaseException:
            self._started = False
            raise
        self._step(self._begin)

    def _start_if_possible(self) -> None:
        if self._driver.can_start():
            self._prepare_write()

    def _begin(self) -> None:
        if not self._closed:
            self._open = True
            self._on_start()

    def _may_write(self) -> bool:
        if self._closed and not self._driver.in_callback():
            raise Closed(f"this {self._known_as or type(self).__name__} is closed")
        return not self._closed

    def _shut(self) -> None:
        if not self._closed:
            self._closed, self._open = True, False
            self._on_close()
            if not self._started:  # then nothing can run a callback
                self._delivery.abandon()
            self._driver.wake()

    def _abandon(self) -> None:
        self._step(self._shut)
        self._step(self._delivery.abandon)
        self._step(self._end_streams)

    def close(self, timeout: Duration | None = None) -> None:
        """Stop time, deliver what is already due, and end all threads and streams.

        This waits for the callbacks, unless it is called from one. If they outlast `timeout` it
        raises `TimeoutError`, and closing goes on in the background. It may be called again.
        """
        until = deadline_for(timeout)
        self._step(self._shut)
        self._catch_up()
        if not self._is_inside() and not self._driver.on_loop():
            self._wait_for_callbacks(until)
            if not self._driver.join(time_left(until)):
                raise TimeoutError("the polling thread has yet to end")

    async def aclose(self) -> None:
        """Do what `close` does, without blocking the event loop."""
        import asyncio

        self._step(self._shut)
        for _ in self._settle():
            await asyncio.sleep(0)
        if not self._is_inside():
            await self.aflush()
            self._driver.join(None)

    def _enter(self) -> Self:
        self._step(int, write=True)
        return self

    def __enter__(self) -> Self:
        refuse_on_loop(self._driver, "with", "async with")
        return self._enter()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self._enter()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _before_fork(self) -> None:
        pass

    def _after_fork(self) -> None:
        # The parent delivers what was waiting. No thread or loop came along, nor a caller's pool.
        self._delivery.abandon()
        self._lock = threading.RLock()
        self._busy = self._line.waiting = False
        self._equip(None)

    def __reduce__(self) -> NoReturn:
        raise InvalidType(f"a {type(self).__name__} is live, so it can't be copied or pickled")


def deadline_for(timeout: Duration | None) -> float | None:
    return None if timeout is None else monotonic() + nanoseconds("timeout", timeout) / SECOND


def time_left(until: float | None) -> float | None:
    return None if until is None else until - monotonic()
