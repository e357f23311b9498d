"""The lifecycle of a public class whose work is done by a service that it holds."""

from typing import Any, Self

from .._core.durations import Duration
from .service import Service


class Face:
    _core: Service[Any]

    def flush(self, timeout: Duration | None = None) -> None:
        """Wait for the callbacks or runs that are due so far. See `TimeoutMap.flush`."""
        self._core.flush(timeout)

    async def aflush(self) -> None:
        """Do what `flush` does, without blocking the event loop."""
        await self._core.aflush()

    def close(self, timeout: Duration | None = None) -> None:
        """Stop, wait for the callbacks, and end all threads. See `TimeoutMap.close`."""
        self._core.close(timeout)

    async def aclose(self) -> None:
        """Do what `close` does, without blocking the event loop."""
        await self._core.aclose()

    def __enter__(self) -> Self:
        self._core.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self._core.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
