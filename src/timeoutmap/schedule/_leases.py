"""This process's share of a store's jobs: it claims them, keeps their leases, and settles them."""

import secrets
from contextlib import suppress

from .._core.durations import MICROSECOND_NS, MILLISECOND_NS, NEVER
from .._core.errors import DataLost, InvalidValue
from .._stores.protocols import Record
from ._attempt import Outcome
from ._run import LEASE_LOST, Claim
from ._runs import Runs
from ._spec import Spec
from ._state import STEP_BACK_US, State, declare
from ._stored import StoredJobs, decode
from ._walltime import SECOND_US

_CLAIMS = 100
_RECHECK_NS = 500 * MILLISECOND_NS
"""How often a run that waits for a worker is held against its job, which may have been paused."""


class Leases:
    """A claim is a compare-and-set that writes our token and the end of our lease into the job.

    We trust a lease for a little less than its length, counted from before we asked for it, and
    renew all leases when one is half gone. A run whose lease can't be renewed is cancelled, since
    another process may then run its slot. Outcomes wait here until the store has taken them.

    The link's user calls `keep` and `claim`. Any thread may call the other methods.
    """

    def __init__(self, jobs: StoredJobs, runs: Runs, lease_us: int) -> None:
        self._jobs, self._runs, self._lease_us = jobs, runs, lease_us
        self._clock_ns = runs.clock_ns
        self.declarations: dict[str, tuple[Spec, str]] = {}  # to make again if the store loses them
        self.foreign: set[str] = set()  # tasks that are unknown here
        self.ignored: set[str] = set()  # jobs that are not to run here
        self.next_wake_us: int | None = None
        self.forget()
        self._unreadable: set[str] = set()  # versions
        self._to_declare: list[str] = []
        self._next_check_us = self.latest_us = self._read_ahead = 0

    def forget(self) -> None:
        """Hold nothing, as in a forked child."""
        self.held: dict[str, Claim] = {}
        self._outcomes: dict[str, Outcome | None] = {}

    def finished(self, claim: Claim, outcome: Outcome | None) -> None:
        if self.held.get(claim.job_id) is claim:
            self._outcomes[claim.attempt.token] = outcome

    def drop(self, id: str) -> None:
        """Forget a job that is no longer ours to run."""
        self.declarations.pop(id, None)
        self.withdraw(id, by_hand_too=True)

    def withdraw(self, id: str, by_hand_too: bool = False) -> None:
        """Give a job's slot back, if its run has yet to begin."""
        claim = self.held.get(id)
        if claim and not claim.begun and (by_hand_too or not claim.attempt.request):
            claim.cancel(LEASE_LOST)

    @property
    def next_renewal_ns(self) -> int:
        """A reading of the clock."""
        ends_ns = min((claim.lease_ends_ns for claim in list(self.held.values())), default=NEVER)
        return ends_ns - self._lease_us * MICROSECOND_NS // 2

    def keep(self) -> None:
        """Store the outcomes of the runs that have ended, and renew the leases of the others."""
        began_ns, outcomes = self._clock_ns(), self._outcomes.copy()
        stale_ns = self._trusted_until_ns(began_ns - _RECHECK_NS)
        renew, kept = began_ns >= self.next_renewal_ns, {}
        renew |= any(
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

        def revision(id: str, state: State | None, now_us: int) -> State | None:
            token = claims[id].attempt.token
            if state and token not in outcomes:
                kept[id] = state.renew(token, now_us + self._lease_us)
                if state.paused:
                    self.withdraw(id)
            elif state:
                state.finish(token, outcomes[token], now_us)
            return state

        # A record that someone keeps locked waits for the next round, and holds up no other.
        for id in self._jobs.revise_once(list(claims), revision):
            outcomes.pop(claims.pop(id).attempt.token, None)
        for id, claim in claims.items():
            if kept.get(id):
                claim.lease_ends_ns = self._trusted_until_ns(began_ns)
            else:
                if claim.attempt.token not in outcomes:
                    claim.cancel(LEASE_LOST)
                del self.held[id]
        for token in outcomes:
            del self._outcomes[token]

    def claim(self, by_us: int | None = None) -> tuple[list[Claim], float]:
        """Claim a batch of due jobs. Return the claims, and the seconds until more may be due.

        One read finds the due records. Those that this process can't or mustn't run are passed
        over, and an unknown task is left out of later reads. `State.claim` then runs on each of
        the rest, and one write stores the results. A job that changed in between is another's.
        """
        began_ns, claims, missed = self._clock_ns(), dict[str, Claim](), dict[str, int]()
        skipped = self.ignored | self.held.keys()
        limit = _CLAIMS + len(self.ignored) + len(self._unreadable) + self._read_ahead
        self._read_ahead = 0
        now_us, records, self.next_wake_us = self._jobs.due(list(self.foreign), limit)
        claimed_ns = self._clock_ns()
        self._check_store(now_us)
        jobs: dict[str, Record | None] = {}
        more, alone = len(records) == limit, list[str]()
        for record in records:
            if not self._runs.tasks.find(record.id, record.task):
                self.foreign.add(record.task)
                # Where there are many unknown tasks, a longer read finds the rest in fewer trips.
                self._read_ahead = min(30 * len(self.foreign), 20_000)
            elif record.id in skipped or record.version in self._unreadable:
                continue
            elif len(jobs) < _CLAIMS and (by_us is None or (record.wake or 0) * 1000 <= by_us):
                jobs[record.id] = record

        def revision(id: str, state: State | None, now_us: int) -> State | None:
            assert state
            # A rerun may kill this process too, and mustn't take other slots' reruns with it.
            is_rerun = any(attempt.token or attempt.deaths for attempt in state.attempts)
            if alone or (is_rerun and claims):
                return state
            alone.extend([id] * is_rerun)
            function, before = self._runs.tasks.find(id, state.spec.task), state.missed
            if function and (
                attempt := state.claim(now_us, secrets.token_hex(8), now_us + self._lease_us)
            ):
                lease_ends_ns = self._trusted_until_ns(began_ns)
                claims[id] = Claim(
                    id, state.spec, attempt, function, self._clock_ns, claimed_ns, lease_ends_ns
                )
            missed[id] = state.missed - before
            return state

        try:
            lost = self._jobs.try_revise(jobs, revision, now_us)
        except DataLost:
            self._set_aside_unreadable(jobs)
            return [], 0
        won = {id: claim for id, claim in claims.items() if id not in lost}
        self.held |= won
        self._runs.counts.missed += sum(count for id, count in missed.items() if id not in lost)
        if lost and len(lost) == len(missed):
            return [], 0.02
        if jobs or (more and any(record.task in self.foreign for record in records)):
            return list(won.values()), 0
        return [], NEVER if self.next_wake_us is None else (self.next_wake_us - now_us) / SECOND_US

    def _trusted_until_ns(self, began_ns: int) -> int:
        # A little short, so that we have stopped by the time another process may begin.
        return began_ns + self._lease_us * MICROSECOND_NS * 9 // 10

    def _set_aside_unreadable(self, jobs: dict[str, Record | None]) -> None:
        for record in filter(None, jobs.values()):
            try:
                decode(record)
            except DataLost as error:
                self._unreadable.add(record.version)
                self._runs.report(error)

    def _check_store(self, now_us: int) -> None:
        if self.latest_us - now_us > STEP_BACK_US:
            ids = [record.id for _, record in self._jobs.scan()]
            self._jobs.revise(ids, _check_clock)
        self.latest_us = now_us
        if not self._next_check_us - SECOND_US <= now_us < self._next_check_us:
            self._next_check_us = now_us + SECOND_US
            if self._jobs.has_lost_data():
                self._to_declare = list(self.declarations)
                self._runs.report(
                    DataLost("the store lost its jobs; this process declares its own again")
                )
        self._jobs.revise(self._to_declare, self._declare_again)
        self._to_declare = []

    def _declare_again(self, id: str, state: State | None, now_us: int) -> State | None:
        with suppress(InvalidValue, KeyError):  # its schedule has ended, or it was just removed
            return state or declare(None, *self.declarations[id], now_us)
        return None


def _check_clock(id: str, state: State | None, now_us: int) -> State | None:
    if state:
        state.check_clock(now_us)
    return state
