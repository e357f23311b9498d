"""This process's share of a store's jobs: it claims them, keeps their leases, and settles them."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from .._core.durations import MICROSECOND, MILLISECOND, NEVER
from .._core.errors import DataLost, InvalidValue
from .._stores.protocols import Record
from ._run import LEASE_LOST, Run
from ._spec import Spec
from ._state import STEP_BACK, State, declare
from ._stored import StoredJobs, decode
from ._walltime import SECOND

_CLAIMS = 100
_RECHECK = 500 * MILLISECOND
"""How often a run that waits for a worker is held against its job, which may have been paused."""


class Host(Protocol):
    def function_for(self, id: str, task: str) -> Callable[..., object] | None: ...

    def report(self, error: Exception) -> None: ...

    def count_missed(self, count: int) -> None: ...


class Leases:
    """One thread at a time calls the methods, but any may call `finished`."""

    def __init__(self, jobs: StoredJobs, lease: int, clock: Callable[[], int]) -> None:
        self.jobs, self._lease, self._clock = jobs, lease, clock
        self.declarations: dict[str, tuple[Spec, str]] = {}  # to make again if the store loses them
        self.foreign: set[str] = set()  # tasks that are unknown here
        self.ignored: set[str] = set()  # jobs that are not to run here
        self.next_wake: int | None = None
        self.forget()
        self._unreadable: set[str] = set()  # versions
        self._to_declare: list[str] = []
        self._next_check = self.latest = 0

    def forget(self) -> None:
        """Hold nothing, as in a forked child."""
        self.held: dict[str, Run] = {}
        self._outcomes: dict[str, str | None] = {}

    def finished(self, run: Run, error: str | None) -> None:
        if self.held.get(run.job_id) is run:
            self._outcomes[run._attempt.token] = error

    def drop(self, id: str) -> None:
        """Forget a job that is no longer ours to run."""
        self.declarations.pop(id, None)
        self.withdraw(id)

    def withdraw(self, id: str) -> None:
        """Give a job's slot back, if its run has yet to begin."""
        if (run := self.held.get(id)) and not run._begun:
            run._cancel(LEASE_LOST)

    @property
    def next_renewal(self) -> int:
        """A reading of the clock."""
        ends = min((run._lease_ends for run in list(self.held.values())), default=NEVER)
        return ends - self._lease * MICROSECOND // 2

    def keep(self) -> None:
        """Store the outcomes of the runs that have ended, and renew the leases of the others."""
        began, outcomes = self._clock(), self._outcomes.copy()
        stale = self._trusted_until(began - _RECHECK)
        renew, kept = began >= self.next_renewal, {}
        renew |= any(not run._begun and run._lease_ends < stale for run in self.held.values())
        if not (outcomes or renew):
            return
        runs = {id: run for id, run in self.held.items() if renew or run._attempt.token in outcomes}
        for run in runs.values():
            if run._attempt.token not in outcomes:
                run.cancelled  # noqa: B018 (this interrupts a coroutine whose lease has run out)

        def rule(id: str, state: State | None, now: int) -> State | None:
            token = runs[id]._attempt.token
            if state and token not in outcomes:
                kept[id] = state.renew(token, now + self._lease)
                if state.paused:
                    self.withdraw(id)
            elif state and runs[id]._reason == LEASE_LOST:  # it may have stopped short
                state.renew(token, now)
            elif state:
                state.finish(token, outcomes[token], now)
            return state

        # A record that someone keeps locked waits for the next round, and holds up no other.
        for id in self.jobs.revise_once(list(runs), rule):
            outcomes.pop(runs.pop(id)._attempt.token, None)
        for id, run in runs.items():
            if kept.get(id):
                run._lease_ends = self._trusted_until(began)
            else:
                if run._attempt.token not in outcomes:
                    run._cancel(LEASE_LOST)
                del self.held[id]
        for token in outcomes:
            del self._outcomes[token]

    def claim(self, host: Host, cutoff: int | None = None) -> tuple[list[Run], float]:
        """Claim a batch of due jobs. Return their runs, and the seconds until more may be due."""
        began, runs, missed = self._clock(), dict[str, Run](), dict[str, int]()
        skipped = self.ignored | self.held.keys()
        limit = _CLAIMS + len(self.ignored) + len(self._unreadable)
        now, records, self.next_wake = self.jobs.due(list(self.foreign), limit)
        self._check_store(host, now)
        jobs: dict[str, Record | None] = {}
        more, alone = len(records) == limit, list[str]()
        for record in records:
            if not host.function_for(record.id, record.task):
                self.foreign.add(record.task)
            elif record.id in skipped or record.version in self._unreadable:
                continue
            elif cutoff is None or (record.wake or 0) <= cutoff:
                jobs[record.id] = record

        def rule(id: str, state: State | None, now: int) -> State | None:
            assert state
            # A rerun may kill this process too, and mustn't take other slots' reruns with it.
            is_rerun = any(attempt.token for attempt in state.attempts)
            if alone or (is_rerun and runs):
                return state
            alone.extend([id] * is_rerun)
            function, before = host.function_for(id, state.spec.task), state.missed
            if function and (attempt := state.claim(now, secrets.token_hex(8), now + self._lease)):
                runs[id] = run = Run(id, state.spec, attempt, function, self._clock)
                run._lease_ends = self._trusted_until(began)
            missed[id] = state.missed - before
            return state

        try:
            lost = self.jobs.try_revise(jobs, rule, now)
        except DataLost:
            self._set_aside_unreadable(host, jobs)
            return [], 0
        won = {id: run for id, run in runs.items() if id not in lost}
        self.held |= won
        host.count_missed(sum(count for id, count in missed.items() if id not in lost))
        if lost and len(lost) == len(missed):
            return [], 0.02
        if jobs or (more and any(record.task in self.foreign for record in records)):
            return list(won.values()), 0
        return [], NEVER if self.next_wake is None else (self.next_wake - now) / SECOND

    def _trusted_until(self, began: int) -> int:
        # A little short, so that we have stopped by the time another process may begin.
        return began + self._lease * MICROSECOND * 9 // 10

    def _set_aside_unreadable(self, host: Host, jobs: dict[str, Record | None]) -> None:
        for record in filter(None, jobs.values()):
            try:
                decode(record)
            except DataLost as error:
                self._unreadable.add(record.version)
                host.report(error)

    def _check_store(self, host: Host, now: int) -> None:
        if self.latest - now > STEP_BACK:
            ids = [record.id for _, record in self.jobs.scan()]
            self.jobs.revise(ids, lambda _, state, now: state and (state.check_clock(now) or state))  # type: ignore[func-returns-value]
        self.latest = now
        if not self._next_check - SECOND <= now < self._next_check:
            self._next_check = now + SECOND
            if self.jobs.has_lost_data():
                self._to_declare = list(self.declarations)
                host.report(
                    DataLost("the store lost its jobs; this process declares its own again")
                )
        self.jobs.revise(self._to_declare, self._declare_again)
        self._to_declare = []

    def _declare_again(self, id: str, state: State | None, now: int) -> State | None:
        with suppress(InvalidValue, KeyError):  # its schedule has ended, or it was just removed
            return state or declare(None, *self.declarations[id], now)
        return None
