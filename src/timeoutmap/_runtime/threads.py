"""The thread driver: one polling thread, and callbacks on a pool."""

import threading
import weakref
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any

from .._core.logger import log
from . import process
from .calls import Calls, PlainCalls
from .delivery import Delivery
from .drivers import Work
from .manual import work_off, work_shift
from .pool import Pool
from .waiting import Mailbox, Waiter

_WIND_DOWN_SECONDS = 0.05

_POLL, _TEND_POOL = "poll", "tend the pool"


class ThreadDriver:
    """Only the poller starts workers, or submits to a caller's executor.

    Both take locks that are not reentrant, and a write may come from a finalizer that has
    interrupted just that. So a writer only leaves a request in the poller's mailbox.
    """

    polls = polls_on_thread = True

    def __init__(self, work: Work) -> None:
        self._poll, self._executor, self._size = work.poll, work.executor, work.workers
        self._calls = PlainCalls()
        self.calls: Calls = self._calls
        self._reset()

    def _reset(self) -> None:
        # A delivery asks for a shift on the executor, and stays alive by being here.
        self._requests: Mailbox[Delivery[Any] | str] = Mailbox()
        self._pool = Pool(partial(work_shift, self.calls), self._size)
        self._poller: dict[None, threading.Thread] = {}  # the first thread to claim it polls

    def find_loop(self) -> None:
        return None

    def can_start(self) -> bool:
        return True

    def start(self, delivery: Delivery[Any]) -> None:
        if not self._poller:
            requests = self._requests
            # The delivery outlives a dropped map only until the issued events have been handled.
            watched = weakref.ref(delivery, lambda _: requests.put(_POLL))
            thread = process.new_thread("poller", self._run, watched)
            # If Ctrl-C hits `start`, no one knows whether the thread runs, so the next call starts
            # another. Whichever comes second finds the place taken, and ends.
            process.start_thread(thread)
            if self._poller.setdefault(None, thread) is not thread:
                thread.join()

    def wake(self) -> None:
        self._requests.put(_POLL)

    def hire(self, delivery: Delivery[Any]) -> None:
        if self._executor:
            self._requests.put(delivery)
        elif not self._pool.offer(delivery):
            self._requests.put(_TEND_POOL)

    def in_callback(self) -> bool:
        # A finalizer can run on any of our threads, at any time.
        on_poller = self._poller.get(None) is threading.current_thread()
        return self._calls.is_working() or on_poller or self._pool.is_worker()

    def on_loop(self) -> bool:
        return False

    def lend_thread(self, delivery: Delivery[Any], waiter: Waiter) -> bool:
        return False

    def help_at_exit(self, delivery: Delivery[Any], waiter: Waiter) -> bool:
        work_off(self.calls, delivery, waiter)  # some versions of Python start no thread by now
        return True

    def join(self, seconds: float | None) -> bool:
        if poller := self._poller.get(None):
            self.wake()
            poller.join(seconds)
        return not (poller and poller.is_alive())

    def after_fork(self) -> None:
        self._executor = None
        self._calls.after_fork()
        self._reset()

    def _run(self, delivery: "weakref.ref[Delivery[Any]]") -> None:
        me = threading.current_thread()
        self._poller.setdefault(None, me)
        next_poll = 0.0
        # A greenlet that has come along into a forked child has no place there.
        while self._poller.get(None) is me:
            process.keep_clear_of_fork()
            if monotonic() >= next_poll:
                # Heartbeats have ended with the program, so their silence is no news.
                delay = self._poll(process.is_ending())
                if delay is None and not getattr(delivery(), "backlog", 0):
                    self._pool.close()
                    return
                next_poll = monotonic() + (_WIND_DOWN_SECONDS if delay is None else delay)
            pause = next_poll - monotonic()
            if self._serve(min(pause, self._pool.tend() or pause)):
                next_poll = 0.0

    def _serve(self, seconds: float) -> bool:
        """Wait for requests, and return whether one was for a poll."""
        requests = self._requests.take(seconds)
        for request in requests:
            if isinstance(request, Delivery):
                self._submit(request)
        return _POLL in requests

    def _submit(self, delivery: Delivery[Any]) -> None:
        if self._executor:
            try:
                shift = self._executor.submit(work_shift, self.calls, delivery)
            except Exception:  # it was shut down, or the main thread has returned
                self._executor = None
            else:
                shift.add_done_callback(partial(self._check_shift, delivery))
                return
        self._pool.offer(delivery)

    def _check_shift(self, delivery: Delivery[Any], shift: Future[None]) -> None:
        if not shift.cancelled():
            if (error := shift.exception()) is None:
                return
            log.error("the executor failed, so daemon threads take over", exc_info=error)
            self._executor = None
        delivery.replace_spare()
