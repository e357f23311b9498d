"""The lifecycle calls of every public class."""

from typing import Any, NoReturn, Protocol, TypeVar

from .._core.durations import Duration
from .._core.errors import InvalidType
from .runtime import Runtime
from .waiting import Awaiting, Blocking, run_to_end


class HasRuntime(Protocol):
    _runtime: Runtime[Any]


S = TypeVar("S", bound=HasRuntime)


class Service:
    """Each call is a line over the runtime. The maps, which have a base class, borrow them."""

    __slots__ = ()

    def flush(self: HasRuntime, timeout: Duration | None = None) -> None:
        """Wait until the callbacks have handled every event issued so far.

        With a store, this first sends the buffered writes and fetches their events. A scheduler
        waits for the runs that have begun.

        Raises:
            TimeoutError: It took longer than `timeout`.
            InvalidCall: It was called from a callback, or would block the callbacks' event loop.
            StoreUnavailable: The store is down.
        """
        run_to_end(self._runtime.flush(Blocking(timeout)))

    async def aflush(self: HasRuntime) -> None:
        """Wait until every event issued so far is handled, without blocking the event loop."""
        await self._runtime.flush(Awaiting())

    def close(self: HasRuntime, timeout: Duration | None = None) -> None:
        """Stop, deliver what is already due, and end all threads and streams.

        This waits for the callbacks, unless it is called from one or on their event loop. With a
        store it sends the buffered writes and gives up its leases; if the store is down, that is
        logged and closing goes on. It may be called again.

        Raises:
            TimeoutError: It took longer than `timeout`. Closing goes on in the background.
        """
        if not self._runtime.is_finalizing():
            run_to_end(self._runtime.close(Blocking(timeout)))

    async def aclose(self: HasRuntime) -> None:
        """Stop, deliver what is already due, and end all threads, without blocking the loop."""
        await self._runtime.close(Awaiting())

    def __enter__(self: S) -> S:
        self._runtime.refuse_on_loop("with", "async with")
        run_to_end(self._runtime.enter(Blocking()))
        return self

    def __exit__(self: Any, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self: S) -> S:
        await self._runtime.enter(Awaiting())
        return self

    async def __aexit__(self: Any, *exc_info: object) -> None:
        await self.aclose()

    def __reduce__(self: object) -> NoReturn:
        raise InvalidType(f"a {type(self).__name__} is live, so it can't be copied or pickled")
