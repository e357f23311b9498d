"""Coroutines that wait for the same call to a store."""

import asyncio
from collections.abc import Callable, Coroutine
from copy import copy
from typing import Any


class SharedCall:
    """One call, which any coroutine of its loop may wait for until it has begun."""

    def __init__(
        self,
        call: Callable[[], None],
        ask: Callable[[Callable[[], None]], Coroutine[Any, Any, None]],
    ) -> None:
        self._call, self._loop = call, asyncio.get_running_loop()
        self._is_open = True
        self._waiters: list[asyncio.Future[None]] = []
        self._task = self._loop.create_task(ask(self._begin))
        self._task.add_done_callback(self._wake_all)

    def join(self) -> "asyncio.Future[None] | None":
        """Return what to await, unless it is too late. Cancelling that affects no one else."""
        if not self._is_open or self._loop is not asyncio.get_running_loop():
            return None
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _begin(self) -> None:
        self._is_open = False
        self._call()

    def _wake_all(self, task: "asyncio.Task[None]") -> None:
        self._is_open, error = False, None if task.cancelled() else task.exception()
        for waiter in self._waiters:
            if waiter.done():
                continue
            if task.cancelled():
                waiter.cancel()
            elif error:
                waiter.set_exception(copy(error))
            else:
                waiter.set_result(None)
        self._waiters.clear()
