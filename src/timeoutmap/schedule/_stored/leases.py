"""This process's share of a store's jobs: it claims them, keeps their leases, and settles them."""

import os
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from ..._core.durations import MICROSECOND_NS, MILLISECOND_NS, NEVER
from ..._core.errors import DataLost
from ..._core.logger import log
from ..._stores.protocols import Record
from .._calendar.walltime import SECOND_US
from .._jobs import LEASE_LOST, Claim
from .._jobs.runs import Runs
from .._jobs.spec import params_fit
from .._jobs.state import RERUNS, RunResult, State
from .records import JobCopy, JobRecords, decode

_RECHECK_NS = 500 * MILLISECOND_NS
"""How often we read the job of a run that waits for a worker, since it may have been paused."""

_CLAIMS = 100
_LONGEST_REST_NS = (
    750 * MILLISECOND_NS
)  # with a poll's period, we still notice a change within a second

_IsBarred: TypeAlias = Callable[[str, State], bool]


class Leases:
    """A claim is a compare-and-set that writes our token and the end of our lease into the job.

    We trust a lease for a little less than its length, counted from before we asked for it, and
    renew all leases when one is half gone. A run whose lease can't be renewed is cancelled, since
    another process may then run its slot. Results wait here until the store has taken them.

    When a process dies, all its slots count a death, and no one knows which was the cause. So the
    more deaths a slot has seen, the less company it gets; see `_may_join`. Its last attempt runs
    alone, so that it is given up only for a death of its own making.

    `keep` and `claim` run on the link. Any thread may call the other methods.
    """

    def __init__(
        self, records: JobRecords, runs: Runs, lease_us: int, local: Container[str]
    ) -> None:
        self._local = local  # a job in memory hides the stored one of its id
        self._records, self._runs, self._lease_us = records, runs, lease_us
        self._clock_ns = runs.clock_ns
        self.ignored: set[str] = set()  # jobs that are not to run here
        self.due = DueJobs(records, runs)
        self.forget()
        self.latest_us = 0  # the store's time at the last claim

    def forget(self) -> None:
        """Hold nothing, as in a forked child."""
        self.held: dict[str, Claim] = {}
        self._results: dict[str, RunResult | None] = {}

    def finished(self, claim: Claim, result: RunResult | None) -> None:
        if self.held.get(claim.job_id) is claim:
            self._results[claim.attempt.token] = result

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
        """Store the results of the runs that have ended, and renew the leases of the others."""
        began_ns, results = self._clock_ns(), self._results.copy()
        # A lease that ends before this was asked for more than `_RECHECK_NS` ago. On a slow link
        # that is so even for a new claim, whose run has had no time to begin, so ask its age too.
        stale_ns = self._trusted_until_ns(old_ns := began_ns - _RECHECK_NS)
        renew = began_ns >= self.next_renewal_ns or any(
            not claim.begun and claim.lease_ends_ns < stale_ns and claim.claimed_ns < old_ns
            for claim in self.held.values()
        )
        if not (results or renew):
            return
        claims = {
            id: claim for id, claim in self.held.items() if renew or claim.attempt.token in results
        }
        for claim in claims.values():
            if claim.attempt.token not in results:
                claim.check()  # this interrupts a coroutine whose lease has run out
        kept: dict[str, bool] = {}  # whether each lease that we renew was still ours

        def reviser(id: str, state: State | None, now_us: int) -> State | None:
            token = claims[id].attempt.token
            if state and token not in results:
                kept[id] = state.renew(token, now_us, now_us + self._lease_us)
                if state.paused:
                    self.withdraw(id)
            elif state:
                result = results[token]
                state.finish(token, result and result.masking(claims[id].spec.params), now_us)
            return state

        # A record that someone keeps locked waits for the next round, and holds up no other.
        for id in self._records.revise_once(list(claims), reviser):
            results.pop(claims.pop(id).attempt.token, None)
        for id, claim in claims.items():
            if kept.get(id):
                claim.extend(self._trusted_until_ns(began_ns))
            else:
                if claim.attempt.token not in results:
                    claim.cancel(LEASE_LOST)
                del self.held[id]
        for token in results:
            del self._results[token]

    def claim(self, by_us: int | None, is_poll: bool) -> tuple[list[Claim], float]:
        """Claim a batch of due jobs. Return the claims, and the seconds until more may be due.

        `DueJobs` finds the jobs that this process may run. `State.claim` then runs on each, and
        one write stores the results. A job that changed in between is another's.
        """
        due, lease_ends_ns = self.due, self._trusted_until_ns(self._clock_ns())
        limit, company = min(self._runs.room, _CLAIMS), self._company()
        if not limit or RERUNS in company:
            due.next_wake_us = None  # the end of a run brings the next look
            return [], NEVER
        now_us, jobs, has_more = due.find(partial(self._is_barred, company), limit, by_us, is_poll)
        claimed_ns, self.latest_us = self._clock_ns(), now_us
        batch = _first_that_may_join(company, jobs)
        claims, missed = dict[str, Claim](), dict[str, int]()
        for id, _, state in batch:
            # The marker of a spent job has no task, and `write` clears it away.
            if state and (function := self._runs.tasks.find(id, state.spec.task)):
                missed_before = state.missed
                if attempt := state.claim(now_us, os.urandom(8).hex(), now_us + self._lease_us):
                    claims[id] = Claim(
                        id, state.spec, attempt, function, self._clock_ns, claimed_ns, lease_ends_ns
                    )
                missed[id] = state.missed - missed_before
        lost = self._records.write(batch, now_us)
        due.put_back(job.id for job in jobs[len(batch) :])
        won = {id: claim for id, claim in claims.items() if id not in lost}
        self.held |= won
        self._runs.counts.missed += sum(count for id, count in missed.items() if id not in lost)
        if lost and len(lost) == len(batch):  # another process won them all, so let it get ahead
            return [], 0.02
        if jobs and not batch:  # a last attempt waits for the runs here to end
            return [], NEVER
        if has_more:
            return list(won.values()), 0
        return [], NEVER if due.next_wake_us is None else (due.next_wake_us - now_us) / SECOND_US

    def _company(self) -> set[int]:
        """Return the counts of deaths of our slots. A run that has lasted a lease isn't awaited."""
        since_ns = self._clock_ns() - self._lease_us * MICROSECOND_NS
        return {each.attempt.deaths for each in self.held.values() if each.claimed_ns > since_ns}

    def _is_barred(self, company: set[int], id: str, state: State) -> bool:
        # A last attempt isn't passed over but waited for, or a busy process would never make it.
        if state.attempts and state.deaths < RERUNS and not _may_join(company, state.deaths):
            return True
        is_taken = id in self.held or id in self._local
        return is_taken or id in self.ignored or self._runs.timed_calls.is_full(id)

    def _trusted_until_ns(self, began_ns: int) -> int:
        # A little short, so that we have stopped by the time another process may begin.
        return began_ns + self._lease_us * MICROSECOND_NS * 9 // 10


def _may_join(company: set[int], deaths: int) -> bool:
    """Return whether a slot may run beside others, given how many deaths each has seen.

    After one death, as in any crash, the slots run together again. After two they take turns,
    beside only slots that have seen none. After three they run alone.
    """
    return not company or max(company) + deaths < RERUNS


def _first_that_may_join(company: set[int], jobs: list[JobCopy]) -> list[JobCopy]:
    """Return the jobs up to the first that may not run beside the company and those before it."""
    company = set(company)
    for count, job in enumerate(jobs):
        deaths = job.state.deaths if job.state and job.state.attempts else 0
        if not _may_join(company, deaths):
            return jobs[:count]
        company.add(deaths)
    return jobs


class DueJobs:
    """Hands out the due jobs of our tasks, a batch at a time.

    Some aren't for us: their params don't fit, they are unreadable, or they are barred here. They
    stay due, and a store lists records only from the earliest on, so a *search* has to read past
    them. While they are few, each look is a search. From a batch of them on, that is spread out:

    - Each search reads over twice as many as the last one passed over, so the total is linear.
    - What it finds beyond a batch is queued, and isn't searched for again.
    - The tasks of the records that were passed over are *crowded*. Polls leave those out, which
      makes them cheap, and search only after a rest.

    This runs only on the link.
    """

    def __init__(self, records: JobRecords, runs: Runs) -> None:
        self._records, self._runs = records, runs
        self.next_wake_us: int | None = None
        self._unreadable: set[str] = set()  # the versions of records that we have reported
        # The versions of due records whose params don't fit, each with the function that was tried.
        self._unfit: dict[str, Callable[..., object]] = {}
        self._warned: set[str] = set()  # the tasks for which that has been logged
        self._passed = 0  # how many records the last search passed over
        self._crowded: set[str] = set()
        self._queue: list[str] = []  # ids, with the earliest last
        self._rests_until_ns = 0

    def find(
        self, is_barred: _IsBarred, size: int, by_us: int | None, is_poll: bool
    ) -> tuple[int, list[JobCopy], bool]:
        """Return the store's time, up to `size` jobs, and whether to look again at once."""
        if self._queue:
            ids = self._queue[-size:][::-1]
            now_us, records = self._records.still_due(ids)
            del self._queue[-size:]
            return now_us, self._sift(records, is_barred, by_us)[0], True
        if is_poll and self._crowded and self._runs.clock_ns() < self._rests_until_ns:
            tasks = replace(self._runs.tasks, left_out=self._crowded)
            now_us, records, self.next_wake_us = self._records.due(tasks, size)
            ours, passed = self._sift(records, is_barred, by_us)
            self._crowded.update(record.task for record in passed)
            return now_us, ours, bool(ours or passed)
        return self._search(is_barred, size, by_us)

    def put_back(self, ids: Iterable[str]) -> None:
        """Spare a search for records that the caller has left for its next batch."""
        if self._crowded:
            self._queue.extend(reversed(list(ids)))

    def _search(
        self, is_barred: _IsBarred, size: int, by_us: int | None
    ) -> tuple[int, list[JobCopy], bool]:
        began_ns, passed_before = self._runs.clock_ns(), self._passed
        limit = size + passed_before * (2 if self._crowded else 1)
        now_us, records, self.next_wake_us = self._records.due(self._runs.tasks, limit)
        ours, passed = self._sift(records, is_barred, by_us)
        self._passed = len(passed)
        self._unfit = {r.version: f for r in passed if (f := self._unfit.get(r.version))}
        self._crowded = {record.task for record in passed} if len(passed) >= _CLAIMS else set()
        self.put_back(job.id for job in ours[size:])
        # A search that its limit cut off goes on at once. Whole ones get a tenth of the time.
        is_cut_off, now_ns = len(records) == limit, self._runs.clock_ns()
        rest_ns = 0 if is_cut_off else min(9 * (now_ns - began_ns), _LONGEST_REST_NS)
        self._rests_until_ns = now_ns + rest_ns
        return now_us, ours[:size], bool(ours) or (is_cut_off and len(passed) > passed_before)

    def _sift(
        self, records: list[Record], is_barred: _IsBarred, by_us: int | None
    ) -> tuple[list[JobCopy], list[Record]]:
        """Return the jobs that we may claim now, and the records that we must pass over."""
        ours, passed = [], []
        for record in records:
            if not (state := self._decode_if_fit(record)) or is_barred(record.id, state):
                passed.append(record)
            elif by_us is None or (record.wake or 0) * 1000 <= by_us:
                ours.append(JobCopy(record.id, record, state))
        return ours, passed

    def _decode_if_fit(self, record: Record) -> State | None:
        """Return a job's state, unless it is unreadable or its params don't fit our function."""
        version, function = record.version, self._runs.tasks.find(record.id, record.task)
        if version in self._unreadable or (function and self._unfit.get(version) is function):
            return None
        try:
            state = decode(record)
        except DataLost as error:
            self._unreadable.add(version)
            self._runs.report(error)
            return None
        if not function or params_fit(function, state.spec.params):
            return state
        self._unfit[version] = function
        if record.task not in self._warned:
            self._warned.add(record.task)
            log.warning(
                "the params of the job %r don't fit its task here, so it is left for others",
                record.id,
            )
        return None
