"""The jobs in a store, which this process shares with others.

`JobRecords` reads and writes them. `Leases` has the slots that this process is running, and
`Declarations` the jobs that it has added. The `Registry` tells which other processes are alive.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..._core.durations import MICROSECOND_NS, NEVER, SECOND_NS
from ..._core.errors import DataLost, StoreUnavailable, TimeoutMapError
from ..._runtime import process
from ..._runtime.runtime import Runtime
from ..._runtime.waiting import Blocking, Waiter, run_to_end, weakly
from ..._stores import open_store
from ..._stores.link import StoreLink
from ..._stores.protocols import PATIENCE_SECONDS, wall_us_of
from ..._stores.races import LostRace, persist
from .._calendar.walltime import SECOND_US
from .._jobs import Changed, Claim, Edit
from .._jobs.runs import Runs
from .._jobs.spec import Spec
from .._jobs.state import RunResult, State
from .declarations import Declarations
from .leases import Leases
from .records import SPACE, JobRecords, decode
from .registry import Registry

R = TypeVar("R")

_POLL_SECONDS = 0.25
_WAITING_RUNS = 100
"""With this many runs waiting for a worker, we leave what is due to other processes."""

_RACE_SECONDS = 60
"""How long a caller's write is tried while others keep changing the job."""

_HURRIED_SECONDS = 0.1
"""The same for the registry and our holds, when claims wait behind them."""

_LOST_ROUNDS = 20
"""When this many rounds in a row have failed to write those, it is reported."""


class StoredJobs:
    """A `JobSource`. The link's routine keeps the leases, and if `takes_jobs`, claims more."""

    def __init__(
        self,
        runtime: Runtime[Any],
        runs: Runs,
        store: object,
        name: str,
        lease_us: int,
        local: Container[str],
    ) -> None:
        self.link = StoreLink(open_store(store), runtime.lock, has_thread=not runtime.by_clock)
        runtime.is_in_store_work = weakly(self.link.is_nested)
        self.takes_jobs = False
        self.is_claiming = False  # whether runs may be on their way from the store
        self._runtime, self._runs, clock = runtime, runs, runtime.clock
        now_us = partial(wall_us_of, clock) if clock else None
        self.records = JobRecords(self.link.store.records(SPACE + name), now_us)
        self.leases = Leases(self.records, runs, lease_us, local)
        # The registry needn't be synced to disk. A power cut also ends every process that the
        # registry of a SQLite file lists.
        entries = self.link.store.records(SPACE + name, durable=False)
        self._registry = Registry(entries, self.records.to_us, runs.clock_ns, lease_us)
        self.declarations = Declarations(self.records, self._registry, runs, runtime.by_clock)
        self._period_seconds = min(_POLL_SECONDS, lease_us / SECOND_US / 8)
        self._is_down, self._lost_rounds = False, 0
        self._race_again_ns = 0  # the reading of the clock until which polls only claim
        self.link.attach(self._round, [weakly(self.leases.keep), self._registry.leave])
        self._any_read = partial(self.records.get, "?")
        self.link.open_in_constructor(self._any_read, runtime)

    # The `JobSource` protocol.

    def get(self, id: str) -> tuple[State | None, int]:
        return self._ask(partial(self.records.get, id))

    def all(self) -> Iterator[tuple[str, State, int]]:
        for now_us, record in self._ask(lambda: list(self.records.scan())):
            try:
                yield record.id, decode(record), now_us
            except DataLost as error:
                self._runs.report(error)

    def change(self, id: str, edit: Edit) -> Changed:
        result = self._ask(partial(self.records.change, id, edit))
        self._look_soon()
        return result

    def remove(self, id: str) -> bool:
        def call() -> bool:
            self.leases.withdraw(id, by_hand_too=True)  # we may have claimed it between two tries
            self.declarations.forget(id)
            return self.records.remove(id)

        self.leases.withdraw(id, by_hand_too=True)
        return self._ask(call)

    def unschedule(self, id: str) -> None:
        self.leases.ignored.add(id)
        self.leases.withdraw(id, by_hand_too=True)
        self.declarations.release(id)

    async def claim_due(self, waiter: Waiter, by_us: int | None) -> tuple[list[Claim], int | None]:
        if not self._runtime.by_clock:
            self.link.start()  # to renew the leases
        claims, wait_seconds = await self.ask_for_round(waiter, not self._runtime.closed, by_us)
        return claims, (by_us or self.leases.latest_us) if wait_seconds == 0 else None

    def is_wanted(self, claim: Claim) -> bool:
        return True  # or `Leases` would have cancelled it

    def settle(self, claim: Claim, result: RunResult | None) -> None:
        self.leases.finished(claim, result)
        if self.link.is_started:
            self.link.wake(0.001)

    def next_due_ns(self) -> int:
        clock = self._runtime.clock
        if not (self.takes_jobs and clock) or self._is_down:
            return NEVER
        wake_us = min(self.leases.due.next_wake_us or NEVER, self._registry.next_renewal_us)
        return min(wake_us * MICROSECOND_NS - clock.origin(), self.leases.next_renewal_ns)

    def after_fork(self) -> None:
        self.takes_jobs = self.is_claiming = False
        self.leases.forget()
        self.declarations.after_fork()
        self.link.after_fork()

    # For the scheduler.

    def add(
        self, id: str, spec: Spec, function: Callable[..., object] | None, with_zone: bool
    ) -> Changed:
        result = self._ask(partial(self.declarations.add, id, spec, function, with_zone))
        self.leases.ignored.discard(id)
        self._look_soon()
        return result

    # For the dispatcher.

    async def open(self, waiter: Waiter) -> None:
        await self.link.open_on_entry(self._any_read, self._runtime, waiter)

    def take_jobs(self) -> None:
        """Claim jobs from now on, and hold those that this process has declared."""
        if not self.takes_jobs:
            self.declarations.start()
            self.takes_jobs = True
        if self._runtime.driver.polls:
            self.link.start()
            self.link.wake()

    async def hold_now(self, waiter: Waiter) -> None:
        """Hold what was added before the start, without waiting for the link's first round.

        Until then such an `add` is only an edit, which would stay in force if this process ended.
        """
        if self.declarations.needs_review and not self.link.is_nested():
            await self.ask_for_round(waiter)

    def keep_up(self) -> bool:
        """Do a round for a manual clock, and return whether more may be due."""
        claims, wait_seconds = run_to_end(self.ask_for_round(Blocking(), claim=True))
        self._runtime.lock.run(self._runs.dispatch, claims)
        return wait_seconds == 0

    async def wait_for_claims(self, waiter: Waiter) -> None:
        """Wait for the link to end its round, since `close` must wait for what that claims too."""
        if waiter.blocks and self._runtime.driver.on_loop():
            return  # such a `close` waits for no run, and the link winds down by itself
        if self.link.is_started and not self.link.is_nested():
            with suppress(StoreUnavailable):
                await self.link.ask(lambda: None, waiter)

    async def ask_for_round(
        self, waiter: Waiter, claim: bool = False, by_us: int | None = None
    ) -> tuple[list[Claim], float]:
        """Have the link store the results, keep our leases and holds, and perhaps claim jobs.

        Return the claims, and the seconds until more may be due.
        """
        made, has_left = list[Claim](), False

        def call() -> tuple[list[Claim], float]:
            claims, wait_seconds = self._keep_and_claim(claim, by_us)
            made.extend(claims)
            if has_left:
                self._runs.give_back(claims)
            return claims, wait_seconds

        try:
            return await self.link.ask(call, waiter)
        except BaseException as error:
            # The caller was cancelled or gave up, but the link may go on to claim, and would renew
            # those leases for ever. Each side writes before it reads, so one gives them back.
            has_left = True
            self._runs.give_back(made)
            if isinstance(error, StoreUnavailable):
                return self._fail(error)
            raise

    def _look_soon(self) -> None:
        if self.link.is_started:
            self.link.wake(0.005)

    def _ask(self, call: Callable[[], R]) -> R:
        process.notice_fork()
        try:
            # Each try is a call of its own, so that the link renews leases and claims in between.
            return persist(lambda: run_to_end(self.link.ask(call, Blocking())), _RACE_SECONDS)
        except LostRace as error:
            raise StoreUnavailable(str(error)) from None

    # What the link runs.

    def _round(self) -> float:
        runtime = self._runtime
        self._runs.give_back_abandoned()
        if runtime.closed and not self._runs:
            self.link.stop()
            return 0
        wants = self.takes_jobs and runtime.driver.polls and not process.is_ending()
        try:
            self.is_claiming = True  # set before `closed` is read, and the poller does the reverse
            claim = wants and not runtime.closed and runtime.delivery.waiting < _WAITING_RUNS
            claims, wait_seconds = self._keep_and_claim(claim, None, is_poll=True)
            runtime.lock.run(self._runs.dispatch, claims)
        finally:
            self.is_claiming = False
        return min(wait_seconds, self._period_seconds)

    def _keep_and_claim(
        self, claim: bool, by_us: int | None, is_poll: bool = False
    ) -> tuple[list[Claim], float]:
        """Keep the leases, and perhaps claim. A failure is reported once, and the rest goes on."""
        began_ns, has_lost = self._runs.clock_ns(), False
        takes_part = claim or self.takes_jobs or self.leases.held
        try:
            self.leases.keep()
            if self._runtime.closed:
                self._registry.leave()
            elif takes_part and not (is_poll and began_ns < self._race_again_ns):
                seconds = _HURRIED_SECONDS if claim else PATIENCE_SECONDS
                has_lost = not self._keep_declarations(seconds)
            claims, wait_seconds = self.leases.claim(by_us, is_poll) if claim else ([], NEVER)
        except TimeoutMapError as error:
            return self._fail(error)
        if claims and has_lost:
            # On a slow link, trying again in every round would leave no time for the jobs.
            now_ns = self._runs.clock_ns()
            self._race_again_ns = now_ns + min(now_ns - began_ns, int(PATIENCE_SECONDS * SECOND_NS))
        for each in claims:
            self.declarations.reminders.note(each.job_id, None)
        claims = self._runtime.lock.run(self._runs.track, self, claims) or []
        self._is_down = False
        return claims, wait_seconds

    def _keep_declarations(self, seconds: float) -> bool:
        """Return whether that worked. A lost race isn't raised, as claims can do without."""
        try:
            self.declarations.keep(seconds)
            self._lost_rounds = 0
        except LostRace as error:
            self._lost_rounds += 1
            if self._lost_rounds == _LOST_ROUNDS:
                self._runs.report(StoreUnavailable(str(error)))
        return not self._lost_rounds

    def _fail(self, error: Exception) -> tuple[list[Claim], float]:
        if not self._is_down:
            self._runs.report(error)
        self._is_down = True
        return [], NEVER
