"""Events that are gathered for a while, so that a burst costs one call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._core.clock import Clock, SystemClock
from .._core.durations import NEVER
from .._core.events import Gap
from .._core.logger import log
from .bus import Callback, Inbox
from .delivery import Delivery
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


class Windows:
    """The windows of this process's own callbacks. A group has its window in its tenure.

    They fill under the lock, as streams do, since only there do different keys' events have an
    order. `on_change` is a step, for when one has opened or shut.
    """

    def __init__(
        self,
        lock: StateLock,
        delivery: Delivery[Any],
        clock: Clock | None,
        on_change: Callable[[], object],
    ) -> None:
        self._lock, self._delivery, self._on_change = lock, delivery, on_change
        self._read_clock = (clock or SystemClock()).read
        self._windows: dict[Callback, Window] = {}

    def inbox_for(self, callback: Callback, gathering: Gathering) -> Inbox[Any]:
        """Return the listener that fills a new window."""
        self._lock.run(self._windows.__setitem__, callback, Window(gathering))
        return Inbox(callback.topics, False, 0, forward=partial(self._put, callback))

    def issue(self, early: bool = False) -> int:
        """Issue the windows that have ended, or if `early` all. Return the time until the next."""
        if self.next_due() != NEVER:
            self._lock.run(self._issue, early)
            return max(self.next_due() - self._read_clock(), 0)
        return NEVER

    def before_exit(self, final: bool) -> None:
        self.issue(early=True)

    def after_fork(self) -> None:
        """The parent delivers what was gathered."""
        for window in self._windows.values():
            window.shut()

    # The `Follower` protocol. The source, which follows the clock too, runs the callbacks.

    def next_due(self) -> int:
        if not self._windows:  # a map asks whenever it fills or empties
            return NEVER
        return min(window.ends_ns for window in list(self._windows.values()))

    def keep_up(self) -> bool:
        due = self.next_due()
        self.issue()
        return self.next_due() != due

    def before_move(self, span_ns: int) -> None:
        pass

    # Steps.

    def _put(self, callback: Callback, events: list[Any]) -> None:
        window = self._windows[callback]
        if isinstance(events[0], Gap):  # it comes alone, and is no part of a burst
            self._delivery.publish(iter(events), 1, (callback,))
            return
        was_shut = not window.events
        window.add(events, self._read_clock())
        if was_shut:
            self._on_change()

    def _issue(self, early: bool) -> None:
        for callback, window in self._windows.items():
            if window.events and (early or window.ends_ns <= self._read_clock()):
                if self._delivery.sealed:
                    log.error("no callback can run, so a digest of %d is lost", len(window.events))
                self._delivery.publish(iter([window.combined()]), 1, (callback,))
                self._lock.release_later(window.events)
                window.shut()
                self._on_change()
