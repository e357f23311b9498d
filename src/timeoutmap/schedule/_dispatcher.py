"""The scheduler's source of work: it finds the runs that are due, and sees them carried out."""

from functools import partial
from typing import Any

from .._core.durations import MILLISECOND_NS, NEVER, SECOND_NS
from .._runtime.listeners import Listener
from .._runtime.runtime import Runtime
from .._runtime.waiting import YIELD_SECONDS, Blocking, Signal, Waiter, run_to_end
from ._jobs import JobSource
from ._jobs.in_memory import MemoryJobs
from ._jobs.runs import Runs
from ._stored import StoredJobs

_CHUNK = 200
_LONGEST_PAUSE_NS = SECOND_NS  # so that a step of the wall clock is noticed
_CLOSING_SECONDS = 0.02


class Dispatcher:
    """The poller claims the jobs in memory, and the link's thread the stored ones.

    Both queue their runs as events, for the driver's workers. `run_pending` claims from either
    through the same protocol, and carries the runs out itself.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        runs: Runs,
        memory: MemoryJobs,
        stored: StoredJobs | None,
    ) -> None:
        self._waiters: list[Signal] = []  # for `close`
        self._runtime, self._runs, self._memory, self._stored = runtime, runs, memory, stored
        self._sources: list[JobSource] = [memory, stored] if stored else [memory]
        self._is_active = False  # whether runs begin by themselves
        self._parent_is_active = False
        runtime.attach(self, follower=self)

    def start(self) -> None:
        # Under asyncio this may not wait for the store, and the link's first round does the rest.
        if self._runtime.driver_name == "asyncio":
            self._start()
        else:
            run_to_end(self.enter(Blocking()))

    def _start(self) -> bool:
        if is_open := self._runtime.prepare_write():
            self._runtime.lock.run(self._memory.adopt)
            self._activate(is_stored=True)
        return is_open

    def wait_until_closed(self) -> None:
        self._waiters.append(signal := Signal())
        while not self._runtime.closed:
            signal.wait(0.5)  # Windows delivers Ctrl-C only between waits

    def note_added(self, is_stored: bool) -> None:
        """Start in a started parent's forked child, as the parent can't know of the new job."""
        if self._parent_is_active and self._runtime.prepare_write():
            self._activate(is_stored)

    async def run_pending(self, waiter: Waiter) -> int:
        runtime, count = self._runtime, 0
        if runtime.driver_name == "asyncio":
            runtime.start_if_possible()  # to watch leases and `max_duration`
        for source in self._sources:
            by_us = None
            while True:
                claims, by_us = await source.claim_due(waiter, by_us)
                try:
                    for claim in claims:
                        with runtime.driver.calls.working():
                            await self._runs.execute(claim, on_worker=False)
                        count += claim.begun
                finally:
                    self._runs.give_back(claims)
                if by_us is None:
                    break
        runtime.lend_thread()
        return count

    def _activate(self, is_stored: bool) -> None:
        runtime, self._is_active = self._runtime, True
        # It runs until `close`, even if the program keeps no reference to it.
        runtime.lock.run(partial(runtime.keep_alive, owes=True, listened=True))
        runtime.driver.wake()
        if self._stored and is_stored:
            self._stored.take_jobs()

    # The `Source` protocol.

    def poll(self) -> float | None:
        return self._runtime.lock.run(self._poll)

    async def catch_up(self, waiter: Waiter) -> int:
        if self._stored and self._runtime.closed and not self._runtime.is_inside():
            await self._stored.wait_for_claims(waiter)
        return 0

    async def enter(self, waiter: Waiter) -> None:
        if self._stored:
            await self._stored.open(waiter)
        if self._start() and self._stored:
            await self._stored.hold_now(waiter)

    async def before_flush(self, waiter: Waiter) -> None:
        pass

    async def after_callbacks(self, waiter: Waiter) -> None:
        runtime, stored = self._runtime, self._stored
        # A manual clock can't run coroutines, so its `advance` has left them the rest to do.
        while (
            runtime.by_clock and not waiter.blocks and (self.keep_up() or runtime.delivery.backlog)
        ):
            await runtime.wait_for_callbacks(waiter)
        self._runs.give_back_abandoned()
        while runtime.closed and self._runs:  # of a `run_pending` elsewhere
            if waiter.seconds_left() == 0:
                raise TimeoutError(f"{len(self._runs)} run(s) have yet to end")
            await waiter.wait(Signal(), 0.005)
        if stored:
            await stored.ask_for_round(waiter)  # this stores the last results
            if runtime.closed:
                await stored.link.close(waiter)

    def listen(self, listener: Listener) -> None:
        raise AssertionError("a scheduler has no events to listen to")

    def on_start(self) -> None:
        pass

    def on_close(self) -> None:
        for signal in self._waiters:
            signal.set()
        self._runs.give_back_abandoned()
        if self._stored:
            self._stored.link.wake()

    def repair(self) -> None:
        self._runs.repair()
        self._memory.repair()

    def after_fork(self) -> None:
        self._parent_is_active |= self._is_active
        self._is_active = False
        self._runs.after_fork()
        for source in self._sources:
            source.after_fork()

    # The `Follower` protocol.

    def next_due(self) -> int:
        if self._runtime.closed or not self._is_active:
            return NEVER
        return min(self._runs.next_limit_ns, *(source.next_due_ns() for source in self._sources))

    def before_move(self, span_ns: int) -> None:
        pass

    def keep_up(self) -> bool:
        more = False
        if self._is_active and not self._runtime.closed:
            more = bool(self._stored and self._stored.takes_jobs and self._stored.keep_up())
            while self.poll() == YIELD_SECONDS:
                pass
        return self._runtime.lend_thread() or more

    def _poll(self) -> float | None:
        runs, memory = self._runs, self._memory
        wait_ns = min(runs.cancel_overdue() - runs.clock_ns(), _LONGEST_PAUSE_NS)
        if self._runtime.closed:
            # Go on polling while `close` waits for runs, to enforce their leases and deadlines.
            # Read `is_claiming` first, since the link clears it only once `runs` has its claims.
            claiming = self._stored and self._stored.is_claiming
            return _CLOSING_SECONDS if claiming or runs else None
        memory.check_clock()
        if self._is_active:
            now_ns = memory.now_ns()
            runs.dispatch(memory.claim(now_ns, _CHUNK) or [])
            if runs.room:  # otherwise the end of a run wakes us
                if memory.earliest_ns <= now_ns:
                    return YIELD_SECONDS
                wait_ns = min(wait_ns, memory.earliest_ns - now_ns)
        return max(wait_ns, MILLISECOND_NS) / SECOND_NS
