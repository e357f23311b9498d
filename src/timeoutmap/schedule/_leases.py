"""This process's share of a store's jobs: it claims them, keeps their leases, and settles them."""

import os
from collections.abc import Callable, Container

from .._core.durations import MICROSECOND_NS, MILLISECOND_NS, NEVER
from .._core.errors import DataLost
from .._core.logger import log
from .._stores.protocols import Record
from ._attempt import Outcome
from ._run import LEASE_LOST, Claim
from ._runs import Runs
from ._spec import params_fit
from ._state import STEP_BACK_US, State
from ._stored import StoredJobs
from ._walltime import SECOND_US

_CLAIMS = 100
_RECHECK_NS = 500 * MILLISECOND_NS
"""How often we read the job of a run that waits for a worker, since it may have been paused."""


class Leases:
    """A claim is a compare-and-set that writes our token and the end of our lease into the job.

    We trust a lease for a little less than its length, counted from before we asked for it, and
    renew all leases when one is half gone. A run whose lease can't be renewed is cancelled, since
    another process may then run its slot. Outcomes wait here until the store has taken them.

    The link's user calls `keep` and `claim`. Any thread may call the other methods.
    """

    def __init__(self, jobs: StoredJobs, runs: Runs, lease_us: int, local: Container[str]) -> None:
        self._local = local  # a job in memory hides the stored one of its id
        self._jobs, self._runs, self._lease_us = jobs, runs, lease_us
        self._clock_ns = runs.clock_ns
        self.ignored: set[str] = set()  # jobs that are not to run here
        self.next_wake_us: int | None = None
        self.forget()
        self._unreadable: set[str] = set()  # the versions of records that we have reported
        # The versions of due records whose params don't fit, each with the function that was tried.
        self._unfit: dict[str, Callable[..., object]] = {}
        self._warned: set[str] = set()  # the tasks for which that has been logged
        self._passed = 0  # how many due records the last claim had to pass over
        self.latest_us = 0  # the store's time at the last claim

    def forget(self) -> None:
        """Hold nothing, as in a forked child."""
        self.held: dict[str, Claim] = {}
        self._outcomes: dict[str, Outcome | None] = {}

    def finished(self, claim: Claim, outcome: Outcome | None) -> None:
        if self.held.get(claim.job_id) is claim:
            self._outcomes[claim.attempt.token] = outcome

    def withdraw(self, id: str, by_hand_too: bool = False) -> None:
        """Give a job's slot back, if its run has yet to begin."""
        claim = self.held.get(id)
        if claim and not claim.begun and (by_hand_too or not claim.attempt.request):
            claim.cancel(LEASE_LOST)

    @property
    def next_renewal_ns(self) -> int:
        """The reading of the clock at which the oldest lease is about half gone."""
        ends_ns = min((claim.lease_ends_ns for claim in list(self.held.values())), default=NEVER)
        return ends_ns - self._lease_us * MICROSECOND_NS // 2

    def keep(self) -> None:
        """Store the outcomes of the runs that have ended, and renew the leases of the others."""
        began_ns, outcomes = self._clock_ns(), self._outcomes.copy()
        # A lease that ends before this was taken or renewed more than `_RECHECK_NS` ago.
        stale_ns = self._trusted_until_ns(began_ns - _RECHECK_NS)
        renew = began_ns >= self.next_renewal_ns or any(
            not claim.begun and claim.lease_ends_ns < stale_ns for claim in self.held.values()
        )
        if not (outcomes or renew):
            return
        claims = {
            id: claim for id, claim in self.held.items() if renew or claim.attempt.token in outcomes
        }
        for claim in claims.values():
            if claim.attempt.token not in outcomes:
                claim.check()  # this interrupts a coroutine whose lease has run out
        kept: dict[str, bool] = {}  # whether each lease that we renew was still ours

        def revision(id: str, state: State | None, now_us: int) -> State | None:
            token = claims[id].attempt.token
            if state and token not in outcomes:
                kept[id] = state.renew(token, now_us + self._lease_us)
                if state.paused:
                    self.withdraw(id)
            elif state:
                outcome = outcomes[token]
                state.finish(token, outcome and outcome.masking(claims[id].spec.params), now_us)
            return state

        # A record that someone keeps locked waits for the next round, and holds up no other.
        # A renewal must read the job, since a lease is counted by the store's own clock.
        revise = self._jobs.revise_once if renew else self._jobs.revise_claimed
        for id in revise(list(claims), revision):
            outcomes.pop(claims.pop(id).attempt.token, None)
        for id, claim in claims.items():
            if kept.get(id):
                claim.extend(self._trusted_until_ns(began_ns))
            else:
                if claim.attempt.token not in outcomes:
                    claim.cancel(LEASE_LOST)
                del self.held[id]
        for token in outcomes:
            del self._outcomes[token]

    def claim(self, by_us: int | None = None) -> tuple[list[Claim], float]:
        """Claim a batch of due jobs. Return the claims, and the seconds until more may be due.

        One read finds our due records. Those that this process mustn't run are passed over.
        `State.claim` then runs on each of the rest, and one write stores the results. A job that
        changed in between is another's.
        """
        began_ns, claims, missed = self._clock_ns(), dict[str, Claim](), dict[str, int]()
        passed_before = self._passed
        limit = _CLAIMS + passed_before
        now_us, records, self.next_wake_us = self._jobs.due(self._runs.tasks, limit)
        claimed_ns, has_rerun = self._clock_ns(), False
        self._check_clock(now_us)
        jobs = {
            record.id: record
            for record in self._ours_among(records)[:_CLAIMS]
            if by_us is None or (record.wake or 0) * 1000 <= by_us
        }

        def revision(id: str, state: State | None, now_us: int) -> State | None:
            nonlocal has_rerun
            assert state
            function, before = self._runs.tasks.find(id, state.spec.task), state.missed
            if function and not params_fit(function, state.spec.params):
                self._set_aside_unfit(jobs[id], function)
                return state
            # A slot whose process died may kill this one too, and other slots mustn't use up their
            # reruns by dying with it. So such a slot is claimed in a batch of its own.
            is_rerun = any(attempt.token or attempt.deaths for attempt in state.attempts)
            if has_rerun or (is_rerun and claims):
                return state
            has_rerun = is_rerun
            if function and (
                attempt := state.claim(now_us, os.urandom(8).hex(), now_us + self._lease_us)
            ):
                lease_ends_ns = self._trusted_until_ns(began_ns)
                claims[id] = Claim(
                    id, state.spec, attempt, function, self._clock_ns, claimed_ns, lease_ends_ns
                )
            missed[id] = state.missed - before
            return state

        lost = self._jobs.try_revise(jobs, revision, now_us, self._set_aside_unreadable, claims)
        won = {id: claim for id, claim in claims.items() if id not in lost}
        self.held |= won
        self._runs.counts.missed += sum(count for id, count in missed.items() if id not in lost)
        if lost and len(lost) == len(missed):  # another process won them all, so let it get ahead
            return [], 0.02
        # Look again at once if we found any, or if those that we passed over may hide some of ours.
        if jobs or (len(records) == limit and self._passed > passed_before):
            return list(won.values()), 0
        return [], NEVER if self.next_wake_us is None else (self.next_wake_us - now_us) / SECOND_US

    def _ours_among(self, records: list[Record]) -> list[Record]:
        """Return the records that we may claim, and count the rest so as to read past them."""
        ours, unfit, self._unfit, self._passed = [], self._unfit, {}, 0
        for record in records:
            id, function = record.id, self._runs.tasks.find(record.id, record.task)
            if function and unfit.get(record.version) is function:
                self._unfit[record.version] = function
                self._passed += 1
            elif self._is_barred(id) or record.version in self._unreadable:
                self._passed += 1
            else:
                ours.append(record)
        return ours

    def _is_barred(self, id: str) -> bool:
        is_taken = id in self.held or id in self._local
        return is_taken or id in self.ignored or self._runs.timed_calls.is_full(id)

    def _set_aside_unfit(self, record: Record, function: Callable[..., object]) -> None:
        self._unfit[record.version] = function
        if record.task not in self._warned:
            self._warned.add(record.task)
            log.warning(
                "the params of the job %r don't fit its task here, so it is left for others",
                record.id,
            )

    def _trusted_until_ns(self, began_ns: int) -> int:
        # A little short, so that we have stopped by the time another process may begin.
        return began_ns + self._lease_us * MICROSECOND_NS * 9 // 10

    def _set_aside_unreadable(self, record: Record, error: DataLost) -> None:
        self._unreadable.add(record.version)
        self._runs.report(error)

    def _check_clock(self, now_us: int) -> None:
        if self.latest_us - now_us > STEP_BACK_US:
            ids = [record.id for _, record in self._jobs.scan()]
            self._jobs.revise(ids, _check_clock)
        self.latest_us = now_us


def _check_clock(id: str, state: State | None, now_us: int) -> State | None:
    if state:
        state.check_clock(now_us)
    return state
