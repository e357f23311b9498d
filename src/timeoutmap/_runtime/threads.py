"""The thread driver: one polling thread, and callbacks on an executor.

Only the poller submits to the executor. `submit` takes locks that are not reentrant, and a write
may come from a finalizer that interrupted another `submit`; putting to a `Mailbox` is safe.
"""

import threading
import weakref
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any

from . import process
from .delivery import Delivery, log
from .drivers import Driver, Owner
from .signal import Mailbox

_RETRY_SECONDS = 0.05


class ThreadDriver(Driver):
    def __init__(self, owner: Owner, executor: Executor | None, workers: int) -> None:
        super().__init__(owner)
        # `None` asks for a poll. A delivery asks for a worker, and stays alive by being here.
        self._requests: Mailbox[Delivery[Any] | None] = Mailbox()
        self._threads: set[threading.Thread] = set()
        self._own_workers = workers
        self._poller: threading.Thread | None = None
        self._pool: ThreadPoolExecutor | None = None
        if executor is None:
            self.max_workers = workers
            executor = self._pool = ThreadPoolExecutor(
                workers, "timeoutmap-worker", partial(_enlist, self._threads)
            )
        self._executor: Executor | None = executor
        self._submitted_at = 0.0

    def start(self, delivery: Delivery[Any]) -> None:
        requests = self._requests
        # The delivery outlives a dropped owner only until the issued events have been handled.
        watched = weakref.ref(delivery, lambda _: requests.put(None))
        poller = threading.Thread(None, self._run, "timeoutmap-poller", [watched], daemon=True)
        poller.start()
        self._poller = poller

    def wake(self) -> None:
        self._requests.put(None)

    def hire(self, delivery: Delivery[Any]) -> None:
        self._requests.put(delivery)

    def in_callback(self) -> bool:
        # A finalizer can run on any of our threads, at any time.
        return super().in_callback() or threading.current_thread() in self._threads

    def lend_thread(self, delivery: Delivery[Any], until: float | None = None) -> bool:
        return False

    def join(self, seconds: float | None) -> bool:
        if self._poller is None:
            return True
        self.wake()
        self._poller.join(seconds)
        return not self._poller.is_alive()

    def at_exit(self, delivery: Delivery[Any]) -> bool:
        # Some versions of Python start no thread by now.
        super().lend_thread(delivery)
        return True

    def _run(self, delivery: "weakref.ref[Delivery[Any]]") -> None:
        _enlist(self._threads)
        next_poll = 0.0
        while True:
            if monotonic() >= next_poll:
                delay = self._poll()
                if delay is None and not getattr(delivery(), "backlog", 0):
                    break
                next_poll = monotonic() + (_RETRY_SECONDS if delay is None else delay)
                self._nudge_pool(delivery())
            if self._serve(next_poll):
                next_poll = 0.0
        if self._pool:
            self._pool.shutdown()
        for thread in self._threads - {threading.current_thread()}:
            thread.join()

    def _poll(self) -> float | None:
        owner = self._owner()
        if owner is None:
            return None
        # Heartbeats have ended with the program. Their silence is no news.
        return _RETRY_SECONDS if process.is_ending() and not owner._closed else owner._poll()

    def _serve(self, until: float) -> bool:
        """Wait for requests, and return whether one was for a poll."""
        requests = self._requests.take(until - monotonic())
        for delivery in filter(None, requests):
            self._add_worker(delivery)
        return None in requests

    def _nudge_pool(self, delivery: Delivery[Any] | None) -> None:
        # From Python 3.12 on, a race can make the pool count a busy thread as idle. It then starts
        # none for our worker, who waits behind a stuck callback. Another task uses up the miscount.
        overdue = monotonic() > self._submitted_at + _RETRY_SECONDS
        if self._pool and delivery and delivery.spare_hired and not self._requests and overdue:
            self._submitted_at = monotonic()
            with suppress(RuntimeError):
                self._pool.submit(int)

    def _add_worker(self, delivery: Delivery[Any]) -> None:
        if self._executor:
            self._submitted_at = monotonic()
            try:
                shift = self._executor.submit(self._work, delivery)
            except Exception:  # it was shut down, or the main thread has returned
                self._give_up_executor()
            else:
                shift.add_done_callback(partial(self._check_shift, delivery))
                return
        self._threads -= {thread for thread in self._threads.copy() if not thread.is_alive()}
        worker = threading.Thread(None, self._work, "timeoutmap-worker", [delivery], daemon=True)
        try:
            worker.start()
        except RuntimeError:  # no thread is to be had just now
            sleep(_RETRY_SECONDS)
            delivery.replace_spare()
        else:
            self._threads.add(worker)

    def _check_shift(self, delivery: Delivery[Any], shift: Future[None]) -> None:
        if not shift.cancelled():
            if (error := shift.exception()) is None:
                return
            log.error("the executor failed, so daemon threads take over", exc_info=error)
            self._give_up_executor()
        delivery.replace_spare()

    def _give_up_executor(self) -> None:
        self._executor = None
        self.max_workers = self._own_workers


def _enlist(threads: set[threading.Thread]) -> None:
    threads.add(threading.current_thread())
