"""One change of state at a time, even when user code cuts in."""

import threading
from collections import deque
from collections.abc import Callable
from sys import is_finalizing
from time import sleep
from typing import Any, TypeVar, cast

from .._core.errors import TimeoutMapError
from .delivery import Line, log

R = TypeVar("R")

BREATH_SECONDS = 0.0001
"""A sleep that is just long enough for another thread to take the GIL."""

_YIELDS_BEFORE_BLOCKING = 100


class Turns:
    """A lock, and the rules for holding it.

    User code can run while we hold the lock: a key's `__hash__`, a signal handler, or a finalizer
    that the garbage collector calls. If it calls us, waiting would deadlock, and going ahead would
    change a half-changed table. So its step is put off until ours ends, and runs before any other.
    """

    __slots__ = ("__weakref__", "_busy", "_later", "_line", "_litter", "_lock", "_open")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._busy = False
        self._line = Line()
        self._open = False  # whether a write needs no further check
        self._later: deque[tuple[Callable[..., object], tuple[Any, ...], bool]] = deque()
        self._litter: list[object] = []  # users' objects, to be released outside the lock

    def _step(
        self, action: Callable[..., R], args: tuple[Any, ...] = (), write: bool = False
    ) -> R | None:
        """Run `action` under the lock. Return `None` if it was put off, or is an ignored write."""
        if is_finalizing():  # a daemon thread may have been stopped for good, holding the lock
            return None
        if self._busy or self._line.waiting:
            if self._busy and self._holds_lock():
                self._later.append((action, args, write))
                self._on_deferral()
                return None
            self._give_way()
        if write and not self._open:
            self._prepare_write()
        litter = None
        try:
            with self._lock:
                self._busy = True
                try:
                    if self._later:
                        self._run_deferred()
                    if write and not self._open and not self._may_write():
                        return None
                    return action(*args)
                except (TimeoutMapError, TypeError):  # a refusal, which has changed nothing
                    raise
                except BaseException:
                    self._repair()
                    raise
                finally:
                    if self._litter:
                        litter = self._litter[:]
                        self._litter.clear()
                    self._busy = False
        finally:
            del litter
            if self._later:
                self._step(int)  # an empty step runs those that were put off

    def _look(self, read: Callable[..., R], *args: Any) -> R:
        """Run `read`, which changes nothing, as a step that is never put off."""
        if is_finalizing() or self._holds_lock():
            return read(*args)
        return cast(R, self._step(read, args))

    def _holds_lock(self) -> bool:
        held: bool = self._lock._is_owned()  # type: ignore[attr-defined]
        return held

    def _give_way(self) -> None:
        # A blocked thread gets the lock before it gets the GIL. If the next one then blocked too,
        # they would hand both back and forth for good, several times slower. So one thread
        # blocks, and the others pass the GIL on until it has had its turn.
        for _ in range(_YIELDS_BEFORE_BLOCKING):
            if not self._line.waiting:
                break
            sleep(BREATH_SECONDS)
        else:
            self._line.waiting = False  # an interrupt may have left it set
        if self._busy:
            try:
                self._line.waiting = True
                with self._lock:
                    pass
            finally:
                self._line.waiting = False

    def _run_deferred(self) -> None:
        while self._later:
            action, args, write = self._later.popleft()
            try:
                if write and not self._open:
                    self._prepare_write()
                if not write or self._may_write():
                    self._litter += args, action(*args)
            except Exception:
                log.exception("a call from a finalizer or a signal handler failed")
        self._on_deferral()

    def _on_deferral(self) -> None:
        """Called when a step has been put off, and again when all such steps have run."""

    def _repair(self) -> None:
        """Called under the lock when something such as Ctrl-C has cut a step short."""

    def _prepare_write(self) -> None:
        """Called before a write, unless `_open`. Only for one that was put off is the lock held."""

    def _may_write(self) -> bool:
        """Return whether a write should go ahead, or raise why it can't."""
        return True
