"""Where time comes from."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

from .durations import MICROSECOND_NS


class Follower(Protocol):
    """What a manual clock needs of the objects whose time it moves."""

    def next_due(self) -> int:
        """Return a reading of the clock before which nothing falls due."""

    def keep_up(self) -> bool:
        """Handle what is due. Return whether callbacks ran, which may have made more to do."""


@runtime_checkable
class Clock(Protocol):
    manual: bool
    """Whether it prompts its followers as it moves, so that they need no poller."""

    @property
    def read(self) -> Callable[[], int]:
        """A function that gives a reading in nanoseconds, which is never less than the last."""

    def origin(self) -> int:
        """Return the wall time, counted from the Unix epoch, that reading zero stands for."""

    def lead(self, follower: Follower) -> dict[int, object]:
        """Take on a follower. Return where it can keep itself alive for as long as the clock."""


class SystemClock:
    """The monotonic clock, in a form that runs on while the machine is suspended."""

    manual = False

    def __init__(self) -> None:
        # On Windows, the plain monotonic clock does.
        name = "CLOCK_MONOTONIC" if sys.platform == "darwin" else "CLOCK_BOOTTIME"
        self.read: Callable[[], int] = time.monotonic_ns
        if hasattr(time, name):
            self.read = partial(time.clock_gettime_ns, getattr(time, name))

    def origin(self) -> int:
        # A thread switch between the two clocks would skew every `last_seen` that follows.
        for _ in range(5):
            before, wall, after = self.read(), time.time_ns(), self.read()
            if after - before < 5 * MICROSECOND_NS:
                break
        return wall - after

    def lead(self, follower: Follower) -> dict[int, object]:
        return {}


class WakingClock(SystemClock):
    """The plain monotonic clock: cheaper to read, and enough where a suspend is forgiven."""

    def __init__(self) -> None:
        self.read = time.monotonic_ns
