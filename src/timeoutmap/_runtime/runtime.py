"""The lifecycle that every public class shares: starting, listening, flushing and closing."""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar, get_args

from .._core.clock import Clock, Follower
from .._core.durations import NEVER, SECOND_NS, Duration
from .._core.errors import (
    Closed,
    InvalidCall,
    InvalidType,
    InvalidValue,
    check_takes,
    one_of,
    whole_number,
)
from .._core.logger import log
from . import process
from .bus import EventBus
from .calls import Caller
from .delivery import Delivery
from .drivers import Driver, DriverName, Work, work_off
from .listeners import Callback, E, Inbox, Listener, Stream, Subscription
from .lock import StateLock
from .threads import ThreadDriver
from .waiting import Awaiting, Blocking, LoopWatch, Waiter, run_to_end, weakly

if TYPE_CHECKING:
    from .windows import Gatherer, Gathering

R = TypeVar("R")

ErrorHandler: TypeAlias = Callable[[BaseException, Any], object]

_ERROR_ARGUMENTS = "error", "event"
_IDLE_SECONDS = 1
_RETRY_SECONDS = 0.1


class Source(Protocol):
    """Where a runtime's events come from: a table in memory, a store's log, or due jobs."""

    def poll(self) -> float | None:
        """Do a bounded piece of work. Return the seconds until the next, or `None` at the end."""

    async def catch_up(self, waiter: Waiter) -> int:
        """Issue all that is due, and return how many timeouts that gave. Once closed, finish."""

    async def enter(self, waiter: Waiter) -> None:
        """Do whatever else a `with` block begins with."""

    async def before_flush(self, waiter: Waiter) -> None:
        """Issue the events that a flush should wait for."""

    async def after_callbacks(self, waiter: Waiter) -> None:
        """End a flush or a close, now that the callbacks have finished."""

    def listen(self, listener: Listener) -> None:
        """Add a listener to the bus, or give a stream the snapshot that follows a gap."""

    # The rest are steps.

    def on_start(self) -> None: ...

    def on_close(self) -> None: ...

    def repair(self) -> None:
        """Restore the invariants, since something such as Ctrl-C has cut a step short."""

    def after_fork(self) -> None: ...


class Runtime(Generic[E]):
    """Holds the lock, the bus and the driver, and runs one source of events with them.

    It starts with the first write, and once closed it stays closed. A forked child is as before
    the start.

    The public object holds the source, and the source holds this. Every reference the other way is
    weak, as are those of our threads, so an object that is dropped stops by itself. But while it
    has listeners and owes them an event, `process.kept_alive` holds it.
    """

    is_finalizing = staticmethod(sys.is_finalizing)
    """A finalizer can still reach this once the interpreter has cleared our modules' names."""

    def __init__(
        self,
        owner: object,
        lane_of: Callable[[E], Hashable],
        *,
        driver: str,
        executor: Executor | None,
        on_error: ErrorHandler | None,
        clock: Clock | None = None,
        workers: int = 32,
    ) -> None:
        if clock is not None and not isinstance(clock, Clock):
            raise InvalidType(f"clock must be a timeoutmap.testing.ManualClock, not {clock!r}")
        self.clock = clock
        self.by_clock = bool(clock and clock.manual)  # whether it stands in for the poller
        self.driver_name = one_of("driver", driver, get_args(DriverName))
        if executor is not None and not callable(getattr(executor, "submit", None)):
            raise InvalidType(f"executor must be a concurrent.futures.Executor, not {executor!r}")
        if executor is not None and self.driver_name != "thread":
            raise InvalidValue(f'only driver="thread" uses an executor, not driver={driver!r}')
        self.is_open = self.closed = False
        self.lock = StateLock(weakly(self._repair))
        work = Work(weakly(self._poll), weakly(self._abandon), self.by_clock, executor, workers)
        self.driver = _make_driver(self.driver_name, work)
        on_error = None if on_error is None else self.accept("on_error", on_error, _ERROR_ARGUMENTS)
        self.caller = Caller(self.lock, self.driver.calls, lane_of, on_error)
        self.delivery = Delivery(self.lock, self.caller, lane_of, self.driver.hire)
        self.bus = EventBus(self.lock, self.delivery)
        self._gatherers: list[Gatherer] = []
        self.loop_watch = LoopWatch()
        self.is_in_store_work: Callable[[], bool | None] = lambda: False  # for the calling thread
        self._owner, self._owner_name = weakref.ref(owner), type(owner).__name__
        self._source: Callable[[], Source | None] = lambda: None
        self._keeper: dict[int, object] | None = None
        self._owes = self._listened_elsewhere = False
        # All listeners share these, since each is a dozen objects for the collector to visit.
        self._weak_unlisten, self._weak_resume = weakly(self._unlisten), weakly(self._resume)
        self._may_block = partial(weakly(self.refuse_on_loop), "for", "async for")

    def attach(self, source: Source, follower: Follower | None = None) -> None:
        """Begin to serve a source. Without a `follower`, it goes by a store's time, not ours."""
        self._source = weakref.ref(source)
        clocks_keeper = self.clock.lead(follower) if self.clock and follower else None
        # The keeper holds the public object while that owes an event. Under the manual driver and
        # the real clock there is none, since no one could sweep an object that was dropped.
        if self.by_clock:
            self._keeper = clocks_keeper
        elif self.driver.polls or follower is None:
            self._keeper = process.kept_alive
        process.register(self)
        process.finish_at_exit(self)

    @property
    def source(self) -> Source:
        source = self._source()
        assert source is not None, "the public object holds it"
        return source

    # Writing.

    def write(self, step: Callable[..., R], args: tuple[Any, ...]) -> R | None:
        """Run a step that needs us open. Return `None` if it was deferred, or is ignored."""
        process.notice_fork()
        if not self.is_open and not self.lock.is_nested():
            self.start()
        return self.lock.run(self._write, step, args)

    def _write(self, step: Callable[..., R], args: tuple[Any, ...]) -> R | None:
        if not (self.is_open or self.closed):  # the first write was deferred
            self.driver.start(self.delivery)
            self._open()
        return step(*args) if self.is_open or self.may_write() else None

    def prepare_write(self) -> bool:
        """Start, for a write that isn't a step, and then answer as `may_write` does."""
        process.notice_fork()
        if not self.is_open:
            self.start()
        return self.may_write()

    def may_write(self) -> bool:
        """Once closed, raise; but the last callbacks can't know, so for them return `False`."""
        if self.closed and not self.driver.in_callback():
            raise Closed(f"this {self._owner_name} is closed")
        return not self.closed

    # Listening.

    def accept(
        self, name: str, callback: Callable[..., object], arguments: Sequence[str] = ("event",)
    ) -> Callable[..., object]:
        """Check the callback given for the parameter `name`, and return what to call for it."""
        if not callable(callback):
            raise InvalidType(f"{name} must be callable, not {callback!r}")
        if arguments:
            check_takes(name, callback, arguments)
        self.driver.find_loop()  # the loop that runs now is the likely one
        return self.driver.calls.adapt(callback)

    def subscribe(self, callback: Callback) -> Subscription:
        self._listen(callback)
        return Subscription(self.canceller(callback))

    def stream(self, topics: Iterable[Hashable], initial: bool, max_backlog: int) -> Stream[E]:
        inbox = Inbox[E](topics, bool(initial), whole_number("max_backlog", max_backlog))
        self._listen(inbox)
        resume = partial(self._weak_resume, inbox)
        return Stream(inbox, self.canceller(inbox), resume, self._may_block)

    def gather(self, callback: Callback, gathering: "Gathering") -> None:
        """Add a callback that gets each burst of its events as one."""
        from .windows import Gatherer  # only now, since a map has no use for it

        on_change = weakly(self._on_window)
        gatherer = Gatherer(callback, gathering, self.lock, self.delivery, self.clock, on_change)
        self._gatherers.append(gatherer)
        self._listen(Inbox(callback.topics, False, 0, forward=gatherer.put))
        if self.clock:
            self.clock.lead(gatherer)

    def _issue_windows(self, early: bool = False) -> int:
        """Issue the windows that have ended, or if `early` all. Return the time until the next."""
        return min((each.issue(early) for each in self._gatherers), default=NEVER)

    def _on_window(self) -> None:
        self.keep_alive()
        self.driver.wake()

    def canceller(self, listener: Listener) -> Callable[[], None]:
        return partial(_cancel, listener, self._weak_unlisten)

    def report(self, error: Exception, event: object) -> None:
        """Hand `on_error` a problem of our own, where callbacks run."""

        def fail(_: object) -> None:
            raise error

        self.start_if_possible()
        self.lock.run(self.delivery.publish, iter([event]), 1, (Callback(fail),))

    def keep_alive(self, owes: bool | None = None, listened: bool | None = None) -> None:
        """A step: note whether events are owed, or are `listened` for apart from the bus."""
        self._owes = self._owes if owes is None else owes
        self._listened_elsewhere = self._listened_elsewhere if listened is None else listened
        if (keeper := self._keeper) is None:
            return
        owes = self._owes or any(gatherer.window.events for gatherer in self._gatherers)
        if owes and (self.bus.audiences or self._listened_elsewhere) and not self.closed:
            keeper[id(self)] = self._owner()
        else:
            self.lock.release_later(keeper.pop(id(self), None))

    def _listen(self, listener: Listener) -> None:
        process.notice_fork()
        if self.may_write():
            self.source.listen(listener)
            self.lock.run(self.keep_alive)
        else:
            listener.end()

    def _resume(self, inbox: Inbox[E]) -> None:
        if not inbox.initial:
            self.lock.run(self.bus.add, inbox)
        elif (source := self._source()) is not None:
            source.listen(inbox)

    def _unlisten(self, listener: Listener) -> None:
        self.lock.run(self.bus.discard, listener)
        self.lock.run(self.keep_alive)

    # Starting and polling.

    def start(self) -> None:
        if not (self.is_open or self.closed or sys.is_finalizing()):
            self.driver.start(self.delivery)
            self.lock.run(self._open)

    async def enter(self, waiter: Waiter) -> None:
        if not waiter.blocks and self.driver.polls_on_thread:
            import asyncio

            self.loop_watch.tie(asyncio.get_running_loop())
        if self.prepare_write():
            await self.source.enter(waiter)

    def can_start(self) -> bool:
        return self.driver_name != "asyncio" or self.driver.find_loop() is not None

    def start_if_possible(self) -> None:
        if self.can_start():
            self.start()

    def _open(self) -> None:
        if not (self.is_open or self.closed):
            self.source.on_start()
            self.is_open = True
            self.driver.wake()

    def _poll(self, only_if_closed: bool) -> float | None:
        if (source := self._source()) is None:
            return None
        if only_if_closed and not self.closed:
            return _IDLE_SECONDS
        try:
            delay = source.poll()
            window_ns = self._issue_windows(early=delay is None)
            return delay and min(delay, window_ns / SECOND_NS)
        except Exception:
            log.exception("a poll failed, and will be tried again")
            return _RETRY_SECONDS

    def _repair(self) -> None:
        self.delivery.repair()
        if (source := self._source()) is not None:
            source.repair()

    # Sweeping, flushing and closing.

    def sweep(self) -> int:
        process.notice_fork()
        count = run_to_end(self.source.catch_up(Blocking()))
        self._issue_windows()
        self.lend_thread()
        return count

    def lend_thread(self) -> bool:
        """Under the manual driver, run the waiting callbacks. Return whether any ran."""
        if not (self.driver.works_in_caller and self.delivery.backlog) or self.is_inside():
            return False
        return work_off(self.driver.calls, self.delivery, Blocking())

    async def flush(self, waiter: Waiter) -> None:
        process.notice_fork()
        self.refuse_in_callback("flush" if waiter.blocks else "aflush")
        if waiter.blocks:
            self.refuse_on_loop("flush()", "await aflush()")
        await self.source.before_flush(waiter)
        self._issue_windows()
        await self.wait_for_callbacks(waiter)
        await self.source.after_callbacks(waiter)

    async def close(self, waiter: Waiter) -> None:
        process.notice_fork()
        self.lock.run(self._shut)
        await self.source.catch_up(waiter)
        self._issue_windows(early=True)
        if self.is_inside() or (waiter.blocks and self.driver.on_loop()):
            return
        await self.wait_for_callbacks(waiter)
        await self.source.after_callbacks(waiter)
        if not self.driver.join(waiter.seconds_left()):
            raise TimeoutError("the polling thread has yet to end")

    async def wait_for_callbacks(self, waiter: Waiter) -> None:
        flush = self.lock.run(self.delivery.begin_flush)
        assert flush, "callers who hold the lock were refused"
        try:
            if self.driver.works_in_caller:
                work_off(self.driver.calls, self.delivery, waiter)
            if not await waiter.wait(flush.done):
                raise TimeoutError(f"callbacks have yet to handle {flush.remaining} event(s)")
        finally:
            self.lock.run(self.delivery.end_flush, flush)

    def is_inside(self) -> bool:
        """Return whether the caller would wait for itself if it waited for the callbacks."""
        is_at_work = self.driver.in_callback() or self.lock.is_held() or self.is_in_store_work()
        return bool(is_at_work or sys.is_finalizing())

    def refuse_in_callback(self, name: str) -> None:
        if self.is_inside():
            raise InvalidCall(f"{name}() was called from a callback, and would wait for itself")

    def refuse_on_loop(self, blocking: str, instead: str) -> None:
        if self.driver.on_loop():
            raise InvalidCall(f"`{blocking}` would block the event loop; use `{instead}`")

    def _shut(self) -> None:
        if not self.closed:
            was_open, self.closed, self.is_open = self.is_open, True, False
            if not was_open:  # then nothing can run a callback
                self.delivery.abandon()
            if (source := self._source()) is not None:
                source.on_close()
        self.keep_alive()
        self.driver.wake()

    def _abandon(self) -> None:
        for step in self.delivery.abandon, self._shut, self.bus.end_streams:
            self.lock.run(step)
        self._issue_windows(early=True)  # which logs their loss

    # Exiting and forking.

    def before_exit(self, final: bool) -> None:
        self._issue_windows(early=True)  # the driver, which signs up after us, delivers them

    def before_fork(self) -> "threading.RLock":
        return self.lock.mutex

    def on_fork_locked(self) -> None:
        pass

    def after_fork(self) -> None:
        self.is_open = False
        self.lock.after_fork()
        self.driver.after_fork()
        self.delivery.after_fork()
        self.loop_watch.tie(None)
        for gatherer in self._gatherers:
            gatherer.window.shut()  # the parent delivers what was gathered
        process.finish_at_exit(self)
        if (source := self._source()) is not None:
            source.after_fork()


def _make_driver(name: str, work: Work) -> Driver:
    if name == "asyncio":
        from .loop import LoopDriver  # only now, since asyncio is slow to import

        return LoopDriver(work)
    if name == "manual" or work.by_clock:
        from .manual import ManualDriver

        return ManualDriver()
    return ThreadDriver(work)


def _cancel(listener: Listener, unlisten: Callable[[Listener], object]) -> None:
    if listener.active:
        listener.end()
        unlisten(listener)


class HasRuntime(Protocol):
    _runtime: Runtime[Any]


S = TypeVar("S", bound=HasRuntime)


class Service:
    """Each call is a line over the runtime. The maps, which have a base class, borrow them."""

    __slots__ = ()

    def flush(self: HasRuntime, timeout: Duration | None = None) -> None:
        """Wait until the callbacks have handled every event issued so far.

        With a store, this first sends the buffered writes and fetches their events. A scheduler
        waits for the runs that have begun.

        Raises:
            TimeoutError: It took longer than `timeout`.
            InvalidCall: It was called from a callback, or would block the callbacks' event loop.
            StoreUnavailable: The store is down.
        """
        run_to_end(self._runtime.flush(Blocking(timeout)))

    async def aflush(self: HasRuntime) -> None:
        """Wait until every event issued so far is handled, without blocking the event loop."""
        await self._runtime.flush(Awaiting())

    def close(self: HasRuntime, timeout: Duration | None = None) -> None:
        """Stop, deliver what is already due, and end all threads and streams.

        This waits for the callbacks, unless it is called from one or on their event loop. With a
        store it sends the buffered writes and gives up its leases; if the store is down, that is
        logged and closing goes on. It may be called again.

        Raises:
            TimeoutError: It took longer than `timeout`. Closing goes on in the background.
        """
        if not self._runtime.is_finalizing():
            run_to_end(self._runtime.close(Blocking(timeout)))

    async def aclose(self: HasRuntime) -> None:
        """Stop, deliver what is already due, and end all threads, without blocking the loop."""
        await self._runtime.close(Awaiting())

    def __enter__(self: S) -> S:
        self._runtime.refuse_on_loop("with", "async with")
        run_to_end(self._runtime.enter(Blocking()))
        return self

    def __exit__(self: Any, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self: S) -> S:
        await self._runtime.enter(Awaiting())
        return self

    async def __aexit__(self: Any, *exc_info: object) -> None:
        await self.aclose()

    def __reduce__(self: object) -> NoReturn:
        raise InvalidType(f"a {type(self).__name__} is live, so it can't be copied or pickled")
