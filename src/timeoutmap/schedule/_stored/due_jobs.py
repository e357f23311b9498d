"""Finding the due jobs that this process may run, among any number that it must pass over."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from time import monotonic
from typing import TypeAlias

from ..._core.errors import DataLost
from ..._core.logger import log
from ..._stores.protocols import Record
from .._jobs.runs import Runs
from .._jobs.spec import params_fit
from .._jobs.state import State
from .records import JobCopy, JobRecords, decode

_CLAIMS = 100
_LONGEST_REST_SECONDS = 0.75  # with a poll's period, we still notice a change within a second

_IsBarred: TypeAlias = Callable[[str], bool]


class DueJobs:
    """Hands out the due jobs of our tasks, a batch at a time.

    Some aren't for us: their params don't fit, they are unreadable, or they are barred here. They
    stay due, and a store lists records only from the earliest on, so a *search* has to read past
    them. While they are few, each look is a search. From a batch of them on, that is spread out:

    - Each search reads over twice as many as the last one passed over, so the total is linear.
    - What it finds beyond a batch is queued, and isn't searched for again.
    - The tasks of the records that were passed over are *crowded*. Polls leave those out, which
      makes them cheap, and search only after a rest.

    Only the link's user calls this.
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
        self._rests_until_seconds = 0.0

    def find(
        self, is_barred: _IsBarred, by_us: int | None, is_poll: bool
    ) -> tuple[int, list[JobCopy], bool]:
        """Return the store's time, a batch of jobs, and whether to look again at once."""
        if self._queue:
            ids = self._queue[-_CLAIMS:][::-1]
            now_us, records = self._records.still_due(ids)
            del self._queue[-_CLAIMS:]
            return now_us, self._sift(records, is_barred, by_us)[0], True
        if is_poll and self._crowded and monotonic() < self._rests_until_seconds:
            tasks = replace(self._runs.tasks, left_out=self._crowded)
            now_us, records, self.next_wake_us = self._records.due(tasks, _CLAIMS)
            ours, passed = self._sift(records, is_barred, by_us)
            self._crowded.update(record.task for record in passed)
            return now_us, ours, bool(ours or passed)
        return self._search(is_barred, by_us)

    def put_back(self, ids: Iterable[str]) -> None:
        """Spare a search for records that the caller has left for its next batch."""
        if self._crowded:
            self._queue.extend(reversed(list(ids)))

    def _search(self, is_barred: _IsBarred, by_us: int | None) -> tuple[int, list[JobCopy], bool]:
        began, passed_before = monotonic(), self._passed
        limit = _CLAIMS + passed_before * (2 if self._crowded else 1)
        now_us, records, self.next_wake_us = self._records.due(self._runs.tasks, limit)
        ours, passed = self._sift(records, is_barred, by_us)
        self._passed = len(passed)
        self._unfit = {r.version: f for r in passed if (f := self._unfit.get(r.version))}
        self._crowded = {record.task for record in passed} if len(passed) >= _CLAIMS else set()
        self.put_back(job.id for job in ours[_CLAIMS:])
        # A search that its limit cut off goes on at once. Whole ones get a tenth of the time.
        is_cut_off, now = len(records) == limit, monotonic()
        rest_seconds = 0 if is_cut_off else min(9 * (now - began), _LONGEST_REST_SECONDS)
        self._rests_until_seconds = now + rest_seconds
        return now_us, ours[:_CLAIMS], bool(ours) or (is_cut_off and len(passed) > passed_before)

    def _sift(
        self, records: list[Record], is_barred: _IsBarred, by_us: int | None
    ) -> tuple[list[JobCopy], list[Record]]:
        """Return the jobs that we may claim now, and the records that we must pass over."""
        ours, passed = [], []
        for record in records:
            if is_barred(record.id) or not (state := self._decode_if_fit(record)):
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
