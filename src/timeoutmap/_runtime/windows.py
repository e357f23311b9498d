"""Events that are gathered for a while, so that a burst costs one call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core.clock import Clock, SystemClock
from .._core.durations import NEVER
from .._core.events import Gap
from .._core.logger import log
from .delivery import Delivery
from .listeners import Callback
from .lock import StateLock


class Gathering(NamedTuple):
    """How a callback wants its events: `wait_ns` after the first, all combined into one."""

    wait_ns: int
    combine: Callable[[Sequence[Any]], Any]
    """The events that it makes must share a lane, so that the calls don't overlap."""


class Window:
    """The first event opens it. `ends_ns` is a reading of the clock, or `NEVER` while shut."""

    def __init__(self, gathering: Gathering) -> None:
        self._gathering = gathering
        self.events: list[Any] = []
        self.ends_ns = NEVER

    def add(self, events: Sequence[Any], now_ns: int) -> None:
        if events and not self.events:
            self.ends_ns = now_ns + self._gathering.wait_ns
        self.events += events

    def combined(self) -> Any:
        return self._gathering.combine(self.events)

    def shut(self) -> None:
        self.events, self.ends_ns = [], NEVER


class Gatherer:
    """The window of one of this process's own callbacks. A group has its window in its tenure.

    It fills under the lock, as a stream does, since only there do different keys' events have an
    order. `on_change` is a step, for when it has opened or shut.
    """

    def __init__(
        self,
        callback: Callback,
        gathering: Gathering,
        lock: StateLock,
        delivery: Delivery[Any],
        clock: Clock | None,
        on_change: Callable[[], object],
    ) -> None:
        self.window, self._callback = Window(gathering), callback
        self._lock, self._delivery, self._on_change = lock, delivery, on_change
        self._read_clock = (clock or SystemClock()).read

    def issue(self, early: bool = False) -> int:
        """Issue the window if it has ended, or if `early`. Return the time until its end."""
        if self.window.events:
            self._lock.run(self._issue, early)
        return max(self.window.ends_ns - self._read_clock(), 0)

    # The `Follower` protocol. The source, which follows the clock too, runs the callbacks.

    def next_due(self) -> int:
        return self.window.ends_ns

    def keep_up(self) -> bool:
        due = self.next_due()
        self.issue()
        return self.next_due() != due

    def before_move(self, span_ns: int) -> None:
        pass

    # Steps.

    def put(self, events: list[Any]) -> None:
        if isinstance(events[0], Gap):  # it comes alone, and is no part of a burst
            self._delivery.publish(iter(events), 1, (self._callback,))
            return
        was_shut = not self.window.events
        self.window.add(events, self._read_clock())
        if was_shut:
            self._on_change()

    def _issue(self, early: bool) -> None:
        window = self.window
        if window.events and (early or window.ends_ns <= self._read_clock()):
            if self._delivery.sealed:
                log.error("no callback can run, so a digest of %d is lost", len(window.events))
            self._delivery.publish(iter([window.combined()]), 1, (self._callback,))
            self._lock.release_later(window.events)
            window.shut()
            self._on_change()
