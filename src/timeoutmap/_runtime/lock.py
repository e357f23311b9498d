"""One change of state at a time, even when user code cuts in."""

import threading
import time
from collections import deque
from collections.abc import Callable
from sys import is_finalizing
from typing import Any, TypeVar, cast

from .._core.errors import TimeoutMapError
from .._core.logger import log
from . import process, stdlib
from .waiting import YIELD_SECONDS

R = TypeVar("R")

_YIELDS_BEFORE_BLOCKING = 100


class StateLock:
    """A lock, and the rules for holding it. What runs under it is called a step.

    User code can run in the middle of a step: a key's `__hash__`, a signal handler, or a finalizer
    that the garbage collector calls. If that code calls us, waiting would deadlock, and going
    ahead would change a half-changed table. So its step is deferred until ours ends, and runs
    before any other. A step that Ctrl-C cuts short is followed by `repair` in the same way.

    A thread that blocks on a mutex gets the mutex first, and then waits for the GIL. The thread
    that released it then blocks on its next call, and the two hand both back and forth for good,
    many times slower. So only one thread blocks, and says so in `queued`. The others sleep for a
    moment, until it has had the lock.

    A caller that can't afford `run` may take `mutex` itself while `busy` and `queued` are false.
    It must keep `busy` true until it lets go, and afterwards see to `deferred`.
    """

    def __init__(self, repair: Callable[[], object] = lambda: None) -> None:
        self.mutex = threading.RLock()
        self.busy = False  # always true during a step, and only a step's end makes it false
        self.queued = False  # whether a thread or a deferred step should go first
        self.deferred: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._repair = repair
        self._garbage: list[object] = []

    def run(self, step: Callable[..., R], *args: Any) -> R | None:
        """Run a step and return its result, or defer it and return `None`."""
        if is_finalizing():  # a daemon thread may have been stopped for good, holding the lock
            return None
        if waits := self.busy or self.queued:
            if self.busy and self.is_held():
                self.defer(step, *args)
                return None
            self._queue_up()
        garbage = None
        try:
            with self.mutex:
                try:
                    self.busy = True
                    if waits:
                        self.queued = False
                    if self.deferred:
                        self._drain()
                    return step(*args)
                except (TimeoutMapError, TypeError):  # a refusal, which has changed nothing
                    raise
                except BaseException:
                    self.ask_for_repair()
                    raise
                finally:
                    if self._garbage:
                        garbage, self._garbage = self._garbage, []
                    self.busy = False
        finally:
            del garbage
            if self.deferred:
                self.run_deferred()

    def read(self, step: Callable[..., R], *args: Any) -> R:
        """Run a step that changes nothing, and so needn't ever be deferred."""
        return step(*args) if self.is_nested() else cast(R, self.run(step, *args))

    def defer(self, step: Callable[..., object], *args: Any) -> None:
        """Have a step run before the next."""
        self.deferred.append((step, args))
        self.queued = True

    def run_deferred(self) -> None:
        self.run(lambda: None)  # the deferred steps go before any other

    def ask_for_repair(self) -> None:
        """Note that a step was cut short."""
        self.deferred.appendleft((self._repair, ()))
        self.queued = True

    def release_later(self, *garbage: object) -> None:
        """Hold users' objects until this step has ended, since their finalizers may block."""
        self._garbage += garbage

    def is_held(self) -> bool:
        return stdlib.is_owned(self.mutex)

    def is_nested(self) -> bool:
        """Return whether a step would not run now."""
        return (self.busy and self.is_held()) or is_finalizing()

    def after_fork(self) -> None:
        if self.busy:  # the thread that was in a step didn't come along
            self.ask_for_repair()
        self.mutex, self.busy, self.queued = threading.RLock(), False, bool(self.deferred)

    def _queue_up(self) -> None:
        process.notice_fork()
        # The count ends the wait if Ctrl-C has hit the thread that set the flag.
        for _ in range(_YIELDS_BEFORE_BLOCKING):
            if not self.queued or self.deferred:
                break
            time.sleep(YIELD_SECONDS)
        self.queued = True

    def _drain(self) -> None:
        while self.deferred:
            step, args = self.deferred.popleft()
            try:
                self._garbage += args, step(*args)
            except Exception:
                log.exception("a call from a finalizer or a signal handler failed")
        self.queued = False
