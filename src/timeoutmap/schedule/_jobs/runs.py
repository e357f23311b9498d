"""Carrying out the runs that this process has claimed."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from ..._core.clock import SystemClock
from ..._core.deadlines import Deadlines, SortedIndex
from ..._core.durations import MICROSECOND_NS, NEVER, SECOND_NS
from ..._core.logger import log, masked_urls
from ..._runtime import process
from ..._runtime.calls import Calls
from ..._runtime.listeners import Callback
from ..._runtime.runtime import Runtime
from ..._runtime.waiting import Signal, run_to_end
from . import LEASE_LOST, OVERRAN, Claim, JobSource, Tasks
from .views import Run, running

_LONGEST_ERROR = 1000
_CHUNK = 1000
_MOST_ABANDONED = 10
_ABANDONED = "it was abandoned, by Ctrl-C or because its event loop closed"


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """This process's counts. `running` is as of now; the others are since its start."""

    running: int
    runs: int
    """Attempts that have ended."""
    failures: int
    missed: int
    store_errors: int


@dataclass(slots=True)
class _Counts:
    runs: int = 0
    failures: int = 0
    missed: int = 0
    store_errors: int = 0


class Runs:
    """A claim is tracked from the moment that it is made until its source has been told the end."""

    def __init__(self, runtime: Runtime[Any], max_running: int) -> None:
        self._max_running = max_running
        self.tasks, self.counts = Tasks(), _Counts()
        self.clock_ns = (runtime.clock or SystemClock()).read
        self._runtime, self._lock = runtime, runtime.lock
        self.after_fork()

    def after_fork(self) -> None:
        self.timed_calls = TimedCalls(self._runtime.driver.calls)
        self._sources: dict[Claim, JobSource] = {}
        # The poller watches the leases too, since the thread that renews them may be stuck.
        self._limits = Deadlines[Claim, None](SortedIndex())

    def __len__(self) -> int:
        return len(self._sources)

    @property
    def room(self) -> int:
        """How many more runs could start now. A source claims no more than this."""
        return self._max_running - len(self._sources)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(len(self), *astuple(self.counts))

    def report(self, error: Exception) -> None:
        """Tell `on_error` of a failure of the store."""
        self.counts.store_errors += 1
        self._runtime.report(error, None)

    def track(self, source: JobSource, claims: list[Claim]) -> list[Claim]:
        """A step: take on the claims for which there is room, and return those.

        A store is asked outside the lock, so jobs in memory may have taken the room meanwhile.
        """
        room = self.room
        for claim in claims[room:]:
            source.settle(claim, None)
        self._sources.update(dict.fromkeys(claims[:room], source))
        return claims[:room]

    def dispatch(self, claims: list[Claim]) -> None:
        """A step: queue runs for the driver's workers."""
        callbacks = (Callback(self.execute, is_ours=True),)
        self._runtime.delivery.publish(iter(claims), len(claims), callbacks)

    async def execute(self, claim: Claim, on_worker: bool = True) -> None:
        """Carry out a run. Only under asyncio does this ever suspend."""
        run = Run(claim)
        try:
            await self._attempt(claim, run, on_worker and self._runtime.driver.polls_on_thread)
        except BaseException as error:
            await self._runtime.caller.report(error, run)

    def give_back(self, claims: Iterable[Claim]) -> None:
        """Release those of the claims that are still open, since no one will see them through."""
        for claim in claims:
            if claim in self._sources:
                claim.cut_short()
                self._lock.run(self._end, claim, _ABANDONED if claim.begun else None)

    def give_back_abandoned(self) -> None:
        if self._runtime.closed and self._runtime.delivery.sealed:
            # A run on a thread still comes to its end. One on a loop that has gone never does.
            on_loop = self._runtime.driver_name == "asyncio"
            self.give_back(claim for claim in list(self._sources) if on_loop or not claim.begun)

    def cancel_overdue(self) -> int:
        """A step: cancel the runs whose time or lease is over. Return when the next may be."""
        while self._limits.index.earliest <= (now_ns := self.clock_ns()):
            for claim in self._limits.pop_due(now_ns, _CHUNK):
                if claim.check():
                    self._limits.discard(claim)
                else:  # its lease has been renewed
                    self._limits.set(claim, claim.limit_ns, now_ns)
        return self.next_limit_ns

    @property
    def next_limit_ns(self) -> int:
        return self._limits.index.earliest

    def repair(self) -> None:
        self._limits.repair()

    async def _attempt(self, claim: Claim, run: Run, can_abandon: bool) -> None:
        calls, outer, error = self._runtime.driver.calls, running.set(run), None
        try:
            if claim.spec.max_duration_us:
                claim.deadline_ns = self.clock_ns() + claim.spec.max_duration_us * MICROSECOND_NS
            if has_limit := claim.limit_ns < NEVER:  # most jobs in memory have none
                self._lock.run(self._watch, claim)
            source = self._sources.get(claim)
            if source is not None and not claim.check() and source.is_wanted(claim):
                claim.started_ns = self.clock_ns()
                task = partial(claim.function, **claim.spec.params)
                if can_abandon and claim.spec.max_duration_us:
                    self.timed_calls.call(claim, task)
                elif not await calls.call(task, partial(setattr, claim, "interrupt")):
                    claim.has_heard = True
                    claim.cancel(LEASE_LOST)  # even if the lease has been renewed since
            if has_limit and (claim.reason == OVERRAN or self.clock_ns() > claim.deadline_ns):
                raise TimeoutError(f"{run.key}: {OVERRAN}")
        except BaseException as failure:
            error = masked_urls(f"{type(failure).__name__}: {failure}"[:_LONGEST_ERROR])
            if calls.is_interruption(failure):
                claim.cut_short()
                raise
            if not claim.is_cut_short:
                raise
        finally:
            try:  # noqa: SIM105 (`suppress` is slow, and every run comes here)
                running.reset(outer)
            except ValueError:  # a closed loop's coroutine is ended from another context
                pass
            self._lock.run(self._end, claim, error)

    def _watch(self, claim: Claim) -> None:
        earliest = self._limits.index.earliest
        self._limits.set(claim, claim.limit_ns, self.clock_ns())
        if claim.limit_ns < earliest:
            self._runtime.driver.wake()

    def _end(self, claim: Claim, error: str | None) -> None:
        if claim in self._limits.stamps:
            self._limits.discard(claim)
        if (source := self._sources.get(claim)) is not None:
            self.counts.runs += claim.begun or error is not None
            self.counts.failures += error is not None
            source.settle(claim, claim.result(error))
            if not self.room:  # then the poller has stopped looking for jobs
                self._runtime.driver.wake()
            del self._sources[claim]


class TimedCalls:
    """Runs a function on a daemon thread of its own, for which the worker waits until the deadline.

    No thread can be stopped from outside. But the worker is then free to report the failure, so
    `flush`, `close`, the exit and a caller's executor never know of the thread that is left behind.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._abandoned: dict[Signal, str] = {}  # each is set when its function returns

    def is_full(self, id: str) -> bool:
        """Return whether so many of a job's runs still hang that it should get no more threads."""
        return bool(self._abandoned) and list(self._abandoned.values()).count(id) >= _MOST_ABANDONED

    def call(self, claim: Claim, task: Callable[[], object]) -> None:
        done, failures = Signal(), list[BaseException]()

        def run() -> None:
            try:
                with self._calls.working():
                    run_to_end(self._calls.settle(task()))
            except BaseException as failure:
                failures.append(failure)
            done.set()
            self._abandoned.pop(done, None)

        try:
            process.new_thread("job", copy_context().run, run).start()
        except RuntimeError:  # the program is ending, or no thread is to be had
            run()
        while not done.is_set and (left_ns := claim.deadline_ns - claim.clock_ns()) > 0:
            done.wait(left_ns / SECOND_NS)
        # Each side writes before it reads, so a function that returns just now isn't left counted.
        self._abandoned[done] = claim.job_id
        if not done.is_set:
            raise self._give_up(claim)
        self._abandoned.pop(done, None)
        if failures:
            raise failures.pop()

    def _give_up(self, claim: Claim) -> TimeoutError:
        claim.cancel(OVERRAN)
        problem = f"{claim.key}: {OVERRAN}, and was abandoned"
        if self.is_full(claim.job_id):
            problem += (
                f"; {_MOST_ABANDONED} abandoned runs of this job still hang, "
                "so this process begins no more until one returns"
            )
            log.error("%s", problem)
        return TimeoutError(problem)
