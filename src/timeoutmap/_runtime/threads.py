"""The thread driver: one polling thread, and callbacks on a `ThreadPoolExecutor`."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any

from .._core.errors import brief
from .._core.logger import log
from . import process, stdlib
from .calls import Calls, PlainCalls
from .delivery import Delivery
from .drivers import MOST_WORKERS, Work, work_off, work_shift
from .waiting import Blocking, Mailbox

_WIND_DOWN_SECONDS = 0.05
_RETRY_SECONDS = 0.05
_CHECK_SECONDS = 1
_LANES_NAMED = 10


class PlainThreads(Executor):
    """A thread for each call. It serves where a `ThreadPoolExecutor` refuses to."""

    def __init__(self, size: int, initializer: Callable[[], object]) -> None:
        self._room, self._initializer = threading.Semaphore(size), initializer

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        future = Future[Any]()

        def run() -> None:
            self._initializer()
            with self._room:
                if future.set_running_or_notify_cancel():
                    future.set_result(function(*args, **options))

        process.new_thread("worker", run).start()
        return future


class Workers:
    """Runs a delivery's shifts on the caller's executor, or else on one of our own.

    Ours is made when a shift first needs it. A `ThreadPoolExecutor` never ends an idle thread, so
    it is shut down after a second without work. Nor can it grow, and hung callbacks could use up
    all its threads. So after a second in which a shift waits and no callback returns, we leave it
    to those callbacks, and go on with a new one that doubles the number of threads.

    Only the poller calls the methods, apart from `is_worker`.
    """

    def __init__(self, calls: Calls, executor: Executor | None, size: int) -> None:
        self._calls, self._usual_size, self._size = calls, size, size
        self._theirs = executor
        self._ours: Executor | None = None
        self._threads = weakref.WeakValueDictionary[int, threading.Thread]()  # of all of ours
        self._latest_shift: Callable[[], Future[None] | None] = lambda: None
        self._next_check = 0.0
        self._finished = 0  # the delivery's count, a second before the next check

    def submit(self, delivery: Delivery[Any]) -> None:
        for executor in self._executors():
            try:
                shift = executor.submit(work_shift, self._calls, delivery)
            except Exception:  # it was shut down, the main thread has returned, or threads ran out
                continue
            shift.add_done_callback(partial(self._on_shift_done, delivery))
            self._latest_shift = weakref.ref(shift)  # weak, since it holds the delivery
            self._plan_check(delivery)
            return
        time.sleep(_RETRY_SECONDS)
        delivery.replace_spare()

    def tend(self, delivery: Delivery[Any] | None) -> float | None:
        """Shut our executor down if it is idle or stuck. Return the seconds until the next look."""
        if delivery is None or self._ours is None:
            return None
        if monotonic() >= self._next_check:
            if delivery.finished == self._finished:
                if not delivery.backlog:
                    self._retire(next_size=self._usual_size)
                else:
                    self._grow_if_full(delivery)
            self._plan_check(delivery)
        return self._next_check - monotonic()

    def is_worker(self) -> bool:
        return id(threading.current_thread()) in self._threads

    def close(self) -> None:
        """End our threads, and wait for them."""
        if self._ours:
            self._ours.shutdown()
        for thread in self._live_threads():
            thread.join()

    def _executors(self) -> Iterator[Executor]:
        """Yield the executor in use, and then each that takes over if the last has refused."""
        if theirs := self._theirs:
            yield theirs
            self._theirs = None
        if not self._ours:
            name = f"{process.THREAD_PREFIX}worker"
            self._ours = ThreadPoolExecutor(self._size, name, self._enlist)
        yield self._ours
        self._retire(next_size=self._size)
        self._ours = PlainThreads(self._size, self._enlist)
        yield self._ours

    def _on_shift_done(self, delivery: Delivery[Any], shift: Future[None]) -> None:
        if not shift.cancelled():
            if (error := shift.exception()) is None:
                return
            log.error("the executor failed, so one of our own takes over", exc_info=error)
            self._theirs = None
        delivery.replace_spare()

    def _plan_check(self, delivery: Delivery[Any]) -> None:
        self._finished, self._next_check = delivery.finished, monotonic() + _CHECK_SECONDS

    def _grow_if_full(self, delivery: Delivery[Any]) -> None:
        shift, count = self._latest_shift(), len(self._live_threads())
        # Only a shift that still waits can be cancelled. It is then submitted again.
        if count >= MOST_WORKERS or not (shift and shift.cancel()):
            return
        if count < 2 * self._usual_size:
            lanes = delivery.running_lanes()
            log.warning(
                "%d callbacks hold up the events of other keys, so more threads are started; "
                "they are handling %s%s",
                len(lanes),
                ", ".join(map(brief, lanes[:_LANES_NAMED])),
                " and others" * (len(lanes) > _LANES_NAMED),
            )
        self._retire(next_size=min(max(count, self._usual_size), MOST_WORKERS - count))

    def _retire(self, next_size: int) -> None:
        if self._ours:
            self._ours.shutdown(wait=False)
        self._ours, self._size = None, next_size

    def _enlist(self) -> None:
        stdlib.end_quietly()
        thread = threading.current_thread()
        self._threads[id(thread)] = thread

    def _live_threads(self) -> list[threading.Thread]:
        return [thread for thread in process.alive(self._threads) if thread.is_alive()]


class ThreadDriver:
    """Only the poller submits to an executor.

    That takes locks that are not reentrant, and a write may come from a finalizer that has
    interrupted just that. So a writer only leaves a request in the poller's mailbox.
    """

    polls = polls_on_thread = True
    works_in_caller = False

    def __init__(self, work: Work) -> None:
        self._poll, self._size = work.poll, work.workers
        self.calls = PlainCalls()
        self._reset(work.executor)

    def _reset(self, executor: Executor | None) -> None:
        # A delivery asks for a shift, and stays alive by being here. `None` asks for a poll.
        self._requests: Mailbox[Delivery[Any] | None] = Mailbox()
        self._workers = Workers(self.calls, executor, self._size)
        self._delivery: Callable[[], Delivery[Any] | None] = lambda: None  # until `start`
        self._poller: dict[None, threading.Thread] = {}  # the first thread to claim it polls

    def find_loop(self) -> None:
        return None

    def start(self, delivery: Delivery[Any]) -> None:
        if not self._poller:
            requests = self._requests
            # The delivery outlives a dropped map only until the issued events have been handled.
            self._delivery = weakref.ref(delivery, lambda _: requests.put(None))
            process.finish_at_exit(self)
            thread = process.new_thread("poller", self._run)
            # If Ctrl-C hits `start`, no one knows whether the thread runs, so the next call starts
            # another. Whichever comes second finds the place taken, and ends.
            process.start_thread(thread)
            if self._poller.setdefault(None, thread) is not thread:
                thread.join()

    def wake(self) -> None:
        self._requests.put(None)

    def hire(self, delivery: Delivery[Any]) -> None:
        self._requests.put(delivery)

    def in_callback(self) -> bool:
        # A finalizer can run on any of our threads, at any time.
        on_poller = self._poller.get(None) is threading.current_thread()
        return self.calls.is_working() or on_poller or self._workers.is_worker()

    def on_loop(self) -> bool:
        return False

    def before_exit(self, final: bool) -> None:
        """Deliver the events that are waiting, even if their map has been dropped."""
        if delivery := self._delivery():
            # This thread works too, since some versions of Python start no other by now.
            delivery.wait_at_exit(final, partial(work_off, self.calls, delivery, Blocking()))

    def join(self, seconds: float | None) -> bool:
        if poller := self._poller.get(None):
            self.wake()
            poller.join(seconds)
        return not (poller and poller.is_alive())

    def after_fork(self) -> None:
        self.calls.after_fork()
        self._reset(executor=None)  # none that was used before a fork runs anything after it

    def _run(self) -> None:
        me = threading.current_thread()
        self._poller.setdefault(None, me)
        next_poll = 0.0
        # A greenlet that has come along into a forked child has no place there.
        while self._poller.get(None) is me:
            process.keep_clear_of_fork()
            if monotonic() >= next_poll:
                # Heartbeats have ended with the program, so their silence is no news.
                delay = self._poll(process.is_ending())
                if delay is None and not getattr(self._delivery(), "backlog", 0):
                    self._workers.close()
                    return
                next_poll = monotonic() + (_WIND_DOWN_SECONDS if delay is None else delay)
            pause = next_poll - monotonic()
            if self._serve(min(pause, self._workers.tend(self._delivery()) or pause)):
                next_poll = 0.0

    def _serve(self, seconds: float) -> bool:
        """Wait for requests, and return whether one was for a poll."""
        requests = self._requests.take(seconds)
        for delivery in filter(None, requests):
            self._workers.submit(delivery)
        return None in requests
