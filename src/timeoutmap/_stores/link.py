"""The one way to a store, so that no poller, loop or heartbeat has to wait for it."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.errors import IncompatibleStore, InvalidCall, StoreUnavailable, TimeoutMapError
from .._core.logger import log
from .._runtime import process
from .._runtime.lock import StateLock
from .._runtime.runtime import Runtime
from .._runtime.waiting import YIELD_SECONDS, Blocking, Mailbox, Signal, Waiter, run_to_end, weakly
from .protocols import PATIENCE_SECONDS, Store, StoreFull

if TYPE_CHECKING:
    from .together import SharedCall

R = TypeVar("R")

_RETRY_SECONDS = 0.05
_LINGER_SECONDS = 1
_JOIN_SECONDS = 2
_STUCK_SECONDS = PATIENCE_SECONDS + 0.6


@cache
def _exit_began() -> float:
    """Links end in turn, but each tries its store meanwhile, so they count from the same start."""
    return monotonic()


def _log_loss(error: Exception) -> None:
    log.warning("the last writes were not sent: %s", error)


class StoreLink:
    """Runs one call on the store at a time, in the order of their coming.

    The link's thread runs the calls that are submitted. From `start` on it also runs a `routine`,
    again and again, as soon as the routine's result says or `wake` asks. It holds the routine's
    object weakly. When that is dropped, on `stop` and at exit, it runs `on_stop`.

    Handing a call to a thread costs more than a round trip on loopback. So a caller who would
    block anyway runs its call itself, if the link is idle. Whoever runs something is its `_holder`.
    That is an entry in a dict rather than a lock, since gevent may replace locks after this was
    made, and since Ctrl-C then can't come between taking it and noting that.

    Under a manual clock there is no thread. Each caller makes its own call, and no routine runs.
    """

    def __init__(
        self,
        store: Store,
        lock: StateLock,
        probe: Callable[[], object] | None = None,
        has_thread: bool = True,
    ) -> None:
        self.store, self._lock, self._has_thread = store, lock, has_thread
        self.outage = Outage(store.label, probe if has_thread else None)
        self._stopped = False
        self.after_fork()

    def attach(
        self,
        routine: Callable[[], float],
        on_stop: Sequence[Callable[[], object]],
        give_up: Callable[[Exception], object] = _log_loss,
    ) -> None:
        """Say what the thread is to do, and whom to tell if `on_stop` can't be carried out.

        Only `routine` may hold the routine's object.
        """
        stop, self._on_stop, self._give_up = weakly(self.stop), on_stop, give_up
        self._routine = weakref.WeakMethod(routine, lambda _: stop())

    def after_fork(self) -> None:
        self.is_started = False
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wakes = Mailbox[float]()
        self._thread: dict[None, threading.Thread] = {}  # the first to claim it is the link's
        self._hired: list[threading.Thread] = []
        self._holder: dict[None, int] = {}
        self._thread_waits = False  # for the holder to finish
        self.outage.forget()
        self._shared: SharedCall | None = None

    # Opening. The first call refuses a store that doesn't fit, but not one that is down, since a
    # server should be able to start during an outage.

    def open_in_constructor(self, first_call: Callable[[], object], runtime: Runtime[Any]) -> None:
        if runtime.driver.on_loop():
            self.submit(first_call)
            return
        try:
            run_to_end(self._open(first_call, Blocking()))
        except IncompatibleStore:
            if runtime.driver_name != "asyncio":  # then `async with` raises it
                self.store.close()
                raise

    async def open_on_entry(
        self,
        first_call: Callable[[], object],
        runtime: Runtime[Any],
        waiter: Waiter,
        on_refusal: Callable[[], object] = lambda: None,
    ) -> None:
        """Under asyncio, do at the start of a `with` block what the constructor couldn't."""
        if runtime.driver_name == "asyncio":
            try:
                await self._open(first_call, waiter)
            except IncompatibleStore:  # no block is going to end, and so close the object
                on_refusal()
                await runtime.close(waiter)
                raise

    async def _open(self, first_call: Callable[[], object], waiter: Waiter) -> None:
        try:
            await self.ask(first_call, waiter)
        except StoreUnavailable as error:
            self.outage.log(error)

    # Calls.

    def submit(self, call: Callable[[], R]) -> Future[R]:
        """Have the link's thread make a call. This never waits for the store."""
        future = Future[R]()
        self._calls.append((call, future))
        self._hire()
        self._wakes.put(_LINGER_SECONDS)
        self._stand_in_for_thread()
        return future

    async def ask(self, call: Callable[[], R], waiter: Waiter) -> R:
        """Make a call, and wait for its result in the caller's own way."""
        if self.is_nested():
            raise InvalidCall("a finalizer or a signal handler can't wait for the store")
        self.outage.refuse_if_known()
        if self.is_idle and waiter.blocks and waiter.seconds_left() is None:
            me = threading.get_ident()
            try:
                if self._claim(me):
                    return self._make(call)
            finally:
                self._leave(me)
        return await self.wait_for(self.submit(call), waiter)

    def ask_together(self, call: Callable[[], None], waiter: Waiter) -> Awaitable[None]:
        """Like `ask`, but a loop's coroutines share one call, which must always be the same."""
        if waiter.blocks:
            return self.ask(call, waiter)
        while (joined := self._shared.join() if self._shared else None) is None:
            from .together import SharedCall  # asyncio is slow to import

            # It is submitted by a task, so the coroutines that are ready to run can still join it.
            self._shared = SharedCall(call, partial(self.ask, waiter=waiter))
        return joined

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self._holder or self._thread_waits or self.outage.probe_at)

    async def wait_for(self, future: Future[R], waiter: Waiter) -> R:
        began, done = monotonic(), Signal()
        future.add_done_callback(lambda _: done.set())
        try:
            while (left := self._patience_left(began)) > 0:
                if await waiter.wait(done, left):
                    return future.result()
                if waiter.seconds_left() == 0:
                    raise TimeoutError(f"{self.store.label} has yet to answer")
            raise StoreUnavailable(f"{self.store.label} is not answering")
        finally:
            future.cancel()

    def _patience_left(self, began: float) -> float:
        """Return the seconds left to one who waits. They run out only while the store is silent."""
        # Ahead of a call there may be one that fails slowly, and then a probe. And if the client
        # is a caller's own it may have no timeouts, and be stuck for good.
        silent_since = max(self.store.owed_since or inf, began)
        return _STUCK_SECONDS - max(monotonic() - silent_since, 0)

    def is_nested(self) -> bool:
        """Return whether the caller, a finalizer or a signal handler, has interrupted our work."""
        me, thread = threading.get_ident(), self._thread.get(None)
        is_ours = self._holder.get(None) == me or (thread is not None and thread.ident == me)
        return is_ours or self._lock.is_nested()

    def _claim(self, me: int) -> bool:
        return self._holder.setdefault(None, me) == me

    def _leave(self, me: int) -> None:
        # The id is the one that claimed, since gevent's patch changes a thread's id during a call.
        if self._holder.get(None) == me:
            try:
                if self._stopped and not self._calls:  # the last one out lets go of the connections
                    self.store.close()
            finally:
                del self._holder[None]
                if self._thread_waits:
                    self._wakes.put(_LINGER_SECONDS)

    def _make(self, call: Callable[[], R]) -> R:
        try:
            return call()
        except StoreUnavailable as error:
            if not isinstance(error, StoreFull) and self.outage.suspect():
                self._hire()
                self._wakes.put(_LINGER_SECONDS)
            raise

    # The thread.

    def start(self) -> None:
        """Run the routine from now on."""
        if not (self.is_started or self._stopped):
            process.finish_at_exit(self)
            self.is_started = True
            self.wake()
        if self.is_started:
            self._hire()

    def wake(self, after_seconds: float = 0) -> None:
        """Ask for a round of the routine. This never blocks."""
        self._wakes.put(after_seconds)

    def stop(self) -> None:
        """Have the thread run `on_stop`, and end. Later calls still work, but keep nothing open."""
        self._stopped = True
        self.outage.stop_probing()
        self.wake()
        self._stand_in_for_thread()

    async def close(self, waiter: Waiter) -> None:
        """Stop, and wait until the thread has ended and the connections are closed."""
        self.stop()
        try:
            await self.wait_for(self.submit(lambda: None), waiter)  # which comes last
        except StoreUnavailable:
            return
        for thread in self._hired:
            thread.join(_JOIN_SECONDS)

    def before_exit(self, final: bool) -> None:
        if not final:
            return
        self.stop()
        began = _exit_began()
        for thread in self._hired:
            while self.is_started and thread.is_alive():
                if (left := self._patience_left(began)) <= 0:
                    self._give_up(StoreUnavailable(f"{self.store.label} is not answering"))
                    return
                thread.join(left)

    def _stand_in_for_thread(self) -> None:
        if not (self._has_thread or self.is_nested()):
            self._wakes.take(0)
            while not self._claim(me := threading.get_ident()):
                time.sleep(YIELD_SECONDS)
            self._work(me)

    def _hire(self) -> None:
        if self._has_thread and not self._thread:
            thread = process.new_thread("store", self._run, self._thread)
            process.start_thread(thread)
            self._hired = [*filter(threading.Thread.is_alive, self._hired), thread]

    def _run(self, place: dict[None, threading.Thread]) -> None:
        me = threading.current_thread()
        # A call that comes while the thread is giving up its place starts none, so look again.
        while self._calls or self.is_started or self.outage.probe_at:
            if place is not self._thread or place.setdefault(None, me) is not me:
                return
            try:
                self._serve(place)
            finally:
                del place[None]

    def _serve(self, place: object) -> None:
        self._round_at = self._not_before = 0.0
        idle_until = monotonic() + _LINGER_SECONDS
        while place is self._thread:  # under gevent, this lives on in a forked child
            process.keep_clear_of_fork()
            if (work_at := self._work_at()) is None:
                if self._stopped or monotonic() >= idle_until:
                    return
                self._wait(idle_until - monotonic())
            elif work_at > monotonic():
                self._wait(work_at - monotonic())
            else:
                self._thread_waits = True  # set first, so that a holder who leaves now wakes us
                if self._claim(me := threading.get_ident()):
                    self._work(me)
                    idle_until = monotonic() + _LINGER_SECONDS
                self._wait(_RETRY_SECONDS if self._thread_waits else 0)

    def _work_at(self) -> float | None:
        if self._calls or (self.is_started and self._stopped):
            return 0
        return self.outage.probe_at or (self._round_at if self.is_started else None)

    def _wait(self, seconds: float) -> None:
        if wakes := self._wakes.take(seconds):
            self._round_at = max(min(self._round_at, monotonic() + min(wakes)), self._not_before)

    def _work(self, me: int) -> None:
        try:
            self._thread_waits = False
            if self.is_started and self._stopped:
                self._finish()
            self._make_calls()
            self.outage.probe_if_due()
            is_running = self.is_started and not (self._stopped or self.outage.probe_at)
            if is_running and self._has_thread and monotonic() >= self._round_at:
                self._round_at = self._round() + monotonic()
                # After a failed round, no `wake` brings the next one forward.
                self._not_before = self._round_at if self.outage.is_logged else 0
        finally:
            self._leave(me)

    def _make_calls(self) -> None:
        for _ in range(len(self._calls)):  # no more, or the routine might never get its turn
            if not self.outage.is_known:
                self.outage.probe_if_due()
            call, future = self._calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    self.outage.refuse_if_known()
                    future.set_result(self._make(call))
                except BaseException as error:
                    future.set_exception(error)

    def _round(self) -> float:
        if (routine := self._routine()) is None:
            return 0
        try:
            delay = self._make(routine)
        except Exception as error:
            self.outage.log(error)
            return _RETRY_SECONDS
        self.outage.log_recovery()
        return delay

    def _finish(self) -> None:
        try:
            for call in self._on_stop:
                self._make(call)
        except TimeoutMapError as error:
            self._give_up(error)
        finally:
            self.is_started = False


_PROBE_SECONDS = 0.25


class Outage:
    """One failed call proves little, since a connection may have been cut. So it is followed at
    once by a probe, and if that fails too, the outage is known. Calls then raise without waiting,
    and the link does nothing but probe until the store is back.
    """

    def __init__(self, label: str, probe: Callable[[], object] | None) -> None:
        self._label, self._probe = label, probe
        self.forget()

    def forget(self) -> None:
        self.is_logged = False
        self._probe_at: float | None = None
        self._message: str | None = None

    @property
    def probe_at(self) -> float | None:
        """When to probe next, if the store is in doubt."""
        return self._probe_at if self._probe else None

    @property
    def is_known(self) -> bool:
        return bool(self._message and self._probe)

    def refuse_if_known(self) -> None:
        if (message := self._message) and self._probe:
            raise StoreUnavailable(message)

    def suspect(self) -> bool:
        """Note a failed call, and return whether that is reason for a probe."""
        if is_news := bool(self._probe and not self._probe_at):
            self._probe_at = monotonic()
        return is_news

    def probe_if_due(self) -> None:
        probe, began = self._probe, monotonic()
        if probe is None or self._probe_at is None or self._probe_at > began:
            return
        try:
            probe()
        except StoreUnavailable as error:
            self.log(error)
            self._message, self._probe_at = str(error), began + _PROBE_SECONDS
            return
        except TimeoutMapError:
            pass  # it has answered, if only with a refusal
        self._message = self._probe_at = None

    def stop_probing(self) -> None:
        """Let each call find out for itself from now on, as the last ones before a close must."""
        self._probe = None

    def log(self, error: Exception) -> None:
        if not self.is_logged:  # once an outage
            log.warning("%s; trying again", error, exc_info=not isinstance(error, TimeoutMapError))
        self.is_logged = True

    def log_recovery(self) -> None:
        if self.is_logged:
            log.info("%s is back", self._label)
        self.is_logged = False
