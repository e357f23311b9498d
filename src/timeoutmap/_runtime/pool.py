"""The thread driver's own workers."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._core.errors import brief
from .._core.logger import log
from . import process
from .delivery import Delivery
from .waiting import YIELD_SECONDS, Signal

MOST_WORKERS = 1000
_STUCK_SECONDS = 1
_IDLE_SECONDS = 2
_RETRY_SECONDS = 0.05
_SECONDS_BETWEEN_BREAKS = 0.002
_SECONDS_AFTER_A_LONG_BREAK = 0.05
_LANES_NAMED = 10


class Pool:
    """Daemon threads that work a delivery's shifts. There are only as many as are needed.

    `offer` hands a shift to an idle worker, and never blocks. If there is none, the shift waits
    until the poller calls `tend`, which starts a thread unless there are `_limit` of them. Hung
    callbacks could use them all up. So for each second in which a shift waits and no callback
    returns, the limit doubles. A worker that has been idle for a while ends.

    After a shift, a worker is idle for a moment at least, and leaves the next shift to whoever was
    woken for it. If it went straight on, every worker would soon be busy, and the program's own
    threads would queue behind them all for the GIL. This way quick callbacks keep only one busy.

    During a big batch, such as a mass expiry, the worker for the next shift is always waiting for
    the GIL, which doesn't go to whoever has waited longest. The program's threads could lose it a
    dozen times in a row, so now and then a shift begins with a short break. Single events need
    none, since they pile up only if the program is getting the GIL already.
    """

    def __init__(self, work: Callable[[Delivery[Any]], None], size: int) -> None:
        self._work, self._size, self._limit = work, size, size
        self._shifts: deque[Delivery[Any]] = deque()
        self._idle: list[Signal] = []  # a stack, so that the workers who aren't needed stay idle
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._is_handed_over = False  # whether a worker was woken for the latest shift
        self._progress: tuple[int, float] | None = None  # events finished, and since when
        # Noted after a shift, and not before it, so that a lone timeout never waits for a break.
        self._left_a_batch = False
        self._next_break = 0.0  # the `monotonic` time before which no break is taken

    def offer(self, delivery: Delivery[Any]) -> bool:
        """Queue a shift, and return whether a worker will come for it without `tend`."""
        self._shifts.append(delivery)
        return self._wake_one()

    def tend(self) -> float | None:
        """Find a worker for a shift that waits. Return the seconds until this is needed again."""
        try:
            delivery = self._shifts[0]
        except IndexError:
            self._progress = None
            return None
        if self._wake_one():
            return _RETRY_SECONDS
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._size:
            self._limit = self._size
        if len(self._threads) >= self._limit and not self._grow(delivery):
            return _RETRY_SECONDS
        self._progress = None
        thread = process.new_thread("worker", self._serve)
        with suppress(RuntimeError):  # no thread is to be had just now
            self._threads = [*self._threads, thread]
            thread.start()
        return _RETRY_SECONDS

    def is_worker(self) -> bool:
        return threading.current_thread() in self._threads

    def close(self) -> None:
        """End the workers, and wait for them."""
        self._closed = True
        for signal in self._idle[:]:
            signal.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _wake_one(self) -> bool:
        try:
            self._idle.pop().set()
        except IndexError:
            self._is_handed_over = False
            return False
        self._is_handed_over = True
        return True

    def _grow(self, delivery: Delivery[Any]) -> bool:
        if self._progress is None or self._progress[0] != delivery.finished:
            self._progress = delivery.finished, time.monotonic()
        if time.monotonic() < self._progress[1] + _STUCK_SECONDS or self._limit >= MOST_WORKERS:
            return False
        if self._limit == self._size:
            lanes = delivery.running_lanes()
            log.warning(
                "%d callbacks hold up the events of other keys, so more threads are started; "
                "they are handling %s%s",
                len(lanes),
                ", ".join(map(brief, lanes[:_LANES_NAMED])),
                " and others" * (len(lanes) > _LANES_NAMED),
            )
        self._limit = min(2 * self._limit, MOST_WORKERS)
        return True

    def _serve(self) -> None:
        self._work_one()
        while self._wait():
            self._work_one()

    def _work_one(self) -> None:
        try:
            delivery = self._shifts.popleft()
        except IndexError:
            return
        if self._left_a_batch and time.monotonic() >= self._next_break:
            self._take_break()
        self._work(delivery)
        self._left_a_batch = delivery.is_batch_next()

    def _take_break(self) -> None:
        began = time.monotonic()
        time.sleep(YIELD_SECONDS)
        ended = time.monotonic()
        # A thread that keeps the GIL for as long as it may gets its share without our help. If it
        # had every break too, the callbacks would get little time.
        if ended - began >= sys.getswitchinterval():
            self._next_break = ended + _SECONDS_AFTER_A_LONG_BREAK
        else:
            self._next_break = ended + _SECONDS_BETWEEN_BREAKS

    def _is_needed(self) -> bool:
        """Return whether a shift waits for which no worker has been woken."""
        return bool(self._shifts) and not self._is_handed_over

    def _wait(self) -> bool:
        """Be idle, and return whether there is reason to stay."""
        # Sign up before looking, or a shift that came in between would wake no one.
        self._idle.append(signal := Signal())
        if self._is_needed():
            signal.wait(YIELD_SECONDS)
        if not (self._is_needed() or self._closed):
            signal.wait(_IDLE_SECONDS)
        try:
            self._idle.remove(signal)
        except ValueError:  # someone has taken it, and counts on this worker
            return True
        return bool(self._shifts)
