"""A runner that also works through a store's jobs, and the lifecycle of both."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, Self

from .._core.clock import SystemClock
from .._core.durations import MICROSECOND, NEVER, SECOND, Duration
from .._core.errors import StoreUnavailable, TimeoutMapError
from .._runtime import process
from .._runtime.delivery import log
from .._runtime.listeners import calling
from .._runtime.service import deadline_for, time_left
from .._runtime.signal import off_loop
from .._stores import open_store
from .._stores.courier import Courier, if_alive
from ._leases import Leases
from ._run import LEASE_LOST, Run
from ._runner import Runner
from ._stored import SPACE, StoredJobs

_POLL_SECONDS = 0.25
_WAITING_RUNS = 100

# Unlike a map, a scheduler that has been started goes on without a reference to it.
_started: set["Worker"] = set()


def _microseconds(read: Callable[[], int]) -> int:
    return read() // MICROSECOND


class Worker(Runner):
    def __init__(self, store: object, name: str, lease: int, **options: Any) -> None:
        self.leases: Leases | None = None
        self.done = threading.Event()
        self._is_down = False
        super().__init__(**options)
        if store is not None:
            self._store = open_store(store)
            clock = self._given_clock
            jobs = StoredJobs(
                self._store.records(SPACE + name),
                partial(_microseconds, self._time.read) if clock else None,
            )
            self.leases = Leases(jobs, lease, (clock or SystemClock()).read)
            self._period = min(_POLL_SECONDS, lease * MICROSECOND / SECOND / 8)
            self._hire_courier()
            try:
                jobs.get("?")  # refuses a store that doesn't fit
            except StoreUnavailable as error:
                log.warning("%s; trying again later", error)

    def _hire_courier(self) -> None:
        self.courier = Courier(self._store, self._round, [if_alive(self._keep_leases)])

    @contextmanager
    def trip(self) -> Iterator[Leases]:
        """Wrap a caller's use of the store."""
        assert self.leases
        with self.courier.visit():
            yield self.leases

    # Stored jobs.

    def _round(self) -> float:
        assert self.leases
        if self._closed and self._delivery.sealed and not self._delivery.backlog:
            self._give_back([run for run in list(self._runs) if not run._begun])
        if self._closed and not self._runs:
            self.courier.stop()
            return 0
        claims = self.active and self._has_poller and not self._closed and not process.is_ending()
        if not claims or self._delivery.waiting >= _WAITING_RUNS:
            self._visit_store(claim=False)
            return self._period
        with self.courier.turn():  # `close` takes a turn, and so waits for these runs too
            try:
                self._claiming = True
                runs, wait = self._visit_store(claim=not self._closed)
                self._step(self.dispatch, (runs,))
            finally:
                self._claiming = False
        return min(wait, self._period)

    def _keep_leases(self) -> None:
        if self.leases:
            self.leases.keep()

    def _visit_store(self, claim: bool, cutoff: int | None = None) -> tuple[list[Run], float]:
        """Keep the leases, and perhaps claim. A failure is reported once, and the rest goes on."""
        if not self.leases:
            return [], NEVER
        try:
            with self.courier.turn():
                self.leases.keep()
                found = self.leases.claim(self, cutoff) if claim else ([], NEVER)
                self._runs.update(found[0])
        except TimeoutMapError as error:
            if not self._is_down:
                self.report(error)
            self._is_down = True
            return [], NEVER
        self._is_down = False
        return found

    def _end_stored(self, run: Run, error: str | None) -> None:
        assert self.leases
        self.leases.finished(run, error)
        self.courier.wake(0.001)

    # Running in the caller.

    def pending(self) -> Iterator[Run]:
        """Yield the runs that are due now, each to be carried out before the next is asked for."""
        self._step(self.check_clock)
        now = self._time.read()
        while (runs := self._step(self.claim_one, (now,))) is not None:
            yield from runs

    def pending_stored(self, cutoff: int | None) -> tuple[list[Run], int | None]:
        if self.leases and not (self._given_clock and self._given_clock.manual):
            self.courier.start()  # to renew the leases
        runs, wait = self._visit_store(claim=not self._closed, cutoff=cutoff)
        assert self.leases
        return runs, (cutoff or self.leases.latest // 1000) if wait == 0 else None

    async def run_pending(self, wait_for: Callable[[Callable[[], Any]], Awaitable[Any]]) -> int:
        """`wait_for` makes a blocking call in the way that suits the caller."""
        count, cutoff, more = 0, None, bool(self.leases)
        if self._driver_name == "asyncio":
            self._start_if_possible()  # to watch `max_duration`
        for run in self.pending():
            count += await self._run_here(run)
        while more:
            runs, cutoff = await wait_for(partial(self.pending_stored, cutoff))
            more = cutoff is not None
            try:
                for run in runs:
                    count += await self._run_here(run)
            finally:
                self._give_back(runs)
        self._lend_thread()
        return count

    def _give_back(self, runs: Iterable[Run]) -> None:
        """Release the runs that we claimed and will never carry out."""
        for run in self._runs.intersection(runs):
            run._cancel(LEASE_LOST)
            self._step(self._end, (run, None))

    def _abandon(self) -> None:
        super()._abandon()
        self._give_back(list(self._runs))

    async def _run_here(self, run: Run) -> int:
        with self._driver.working():
            try:
                await self.execute(run)
            except BaseException as error:
                await self._delivery.recover(calling(int), error, run)
        return run._begun

    # A manual clock.

    def _next_due(self) -> int:
        due = super()._next_due()
        if (
            self.leases
            and self.active
            and self._given_clock
            and not (self._closed or self._is_down)
        ):
            wake = (self.leases.next_wake or NEVER) * MICROSECOND - self._given_clock.origin()
            return min(due, wake, self.leases.next_renewal)
        return due

    def _keep_up(self) -> bool:
        wait: float = NEVER
        if self.leases and self.active and not self._closed:
            runs, wait = self._visit_store(claim=True)
            self._step(self.dispatch, (runs,))
        return super()._keep_up() or wait == 0

    async def aflush(self) -> None:
        await super().aflush()
        while (
            not self._has_poller
            and self._given_clock
            and (self._keep_up() or self._delivery.backlog)
        ):
            await super().aflush()
        if self.leases:
            await off_loop(partial(self._visit_store, claim=False))

    def flush(self, timeout: Duration | None = None) -> None:
        super().flush(timeout)
        self._visit_store(claim=False)

    # The lifecycle.

    def _enter(self) -> Self:
        super()._enter()
        if self._closed:
            return self
        self.active = True
        self._driver.wake()
        if self._has_poller:
            _started.add(self)
            if self.leases:
                self.courier.start()
        return self

    def _on_close(self) -> None:
        _started.discard(self)
        self.done.set()
        if self.leases:
            self.courier.wake()

    def close(self, timeout: Duration | None = None) -> None:
        until = deadline_for(timeout)
        self._step(self._shut)
        self._wait_for_claims()
        super().close(timeout)
        if not (self._is_inside() or self._driver.on_loop()):
            self._part(until)

    async def aclose(self) -> None:
        self._step(self._shut)
        if self.leases:
            await off_loop(self._wait_for_claims)
        await super().aclose()
        if (self.leases or self._runs) and not self._is_inside():
            await off_loop(partial(self._part, None))

    def _wait_for_claims(self) -> None:
        """The courier may be in the middle of one, and its runs must be among those we wait for."""
        if self.leases and self.courier.is_running and not self._is_inside():
            with suppress(StoreUnavailable), self.courier.turn():
                pass

    def _part(self, until: float | None) -> None:
        while self._runs:  # of a `run_pending` elsewhere
            if until is not None and monotonic() > until:
                raise TimeoutError(f"{len(self._runs)} run(s) have yet to end")
            sleep(0.005)
        if self.leases:
            if not self.courier.is_running:
                self._visit_store(claim=False)
            self.courier.part(time_left(until))

    def _after_fork(self) -> None:
        super()._after_fork()
        if self.leases:
            self.leases.forget()
            self._hire_courier()
