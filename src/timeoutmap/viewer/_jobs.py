"""A set of stored jobs."""

from typing import NamedTuple

from .._core.errors import DataLost
from .._core.logger import masked_urls
from .._core.masking import masked_json
from .._stores.protocols import Record, Records
from ..schedule import Job, PastRun
from ..schedule._jobs.state import State
from ..schedule._stored.records import JobRecords, decode
from ._records import JOB_STATES, LONG_CALL_SECONDS, OVERDUE_SECONDS, JobInfo, JobPage, RunInfo


class FoundJob(NamedTuple):
    """A job's record, and the store's time when it was read. It is decoded only on demand."""

    record: Record
    now_us: int

    def states(self) -> tuple[str, ...]:
        try:
            return self._states_of(decode(self.record))
        except DataLost:
            return ("unreadable",)

    def masked_job(self) -> Job:
        """Return the job with its errors masked, or raise `DataLost` if it is unreadable."""
        return self._as_job(decode(self.record).mask_errors())

    def masked_params(self) -> object:
        """Return the params without their secrets, or `None` if the job is unreadable."""
        try:
            return masked_json(dict(decode(self.record).spec.params))
        except DataLost:
            return None

    def info(self) -> JobInfo:
        try:
            state = decode(self.record).mask_errors()
        except DataLost as error:
            return JobInfo(self.record.id, self.record.task, ("unreadable",), last_error=str(error))
        job = self._as_job(state)
        return JobInfo(
            job.id,
            job.task,
            self._states_of(state),
            str(job.schedule),
            str(state.spec.local_time(self.now_us).tzinfo),
            job.next_run,
            job.retry_at,
            job.last_run,
            job.last_error,
            job.paused,
            job.running,
            job.overdue,
            job.runs,
            job.missed,
            tuple(map(_run_info, job.history)),
        )

    def _states_of(self, state: State) -> tuple[str, ...]:
        job = self._as_job(state)
        holds = {
            "paused": job.paused,
            "running": job.running,
            "stuck": _is_stuck(state, self.now_us),
            "failing": job.last_error is not None,
            "retrying": job.retry_at is not None,
            "overdue": job.overdue > OVERDUE_SECONDS,
        }
        return tuple(filter(holds.get, holds)) or ("scheduled" if job.next_run else "ended",)

    def _as_job(self, state: State) -> Job:
        # A view runs no jobs, so it has none to unschedule.
        return Job(self.record.id, state, self.now_us, unschedule=lambda _: False)


def find_jobs(records: Records, search: str = "") -> list[FoundJob]:
    """Return the jobs whose id or task contains `search`, in the order of their ids."""
    wanted = search.strip().casefold()
    found = {  # by id, since a scan may give a record twice
        record.id: FoundJob(record, now_us)
        for now_us, record in JobRecords(records, None).scan()
        if wanted in masked_urls(f"{record.id}\n{record.task}").casefold()  # as they are shown
    }
    return [found[id] for id in sorted(found)]


def ids_by_state(found: list[FoundJob]) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {state: [] for state in JOB_STATES}
    for job in found:
        for state in job.states():
            ids[state].append(job.record.id)
    return ids


def job_page(found: list[FoundJob], state: str, position: str, limit: int) -> JobPage:
    """A position is the id of the last job that was given."""
    matches = [job for job in found if not state or state in job.states()]
    rest = [job for job in matches if job.record.id > position]
    jobs = [job.info() for job in rest[:limit]]
    return JobPage(jobs, jobs[-1].id if len(rest) > limit else "", len(matches))


def _is_stuck(state: State, now_us: int) -> bool:
    """Return whether a live process has a run that has outlasted two slots, and is long."""
    live = (each for each in state.attempts if each.token and (each.until_us or 0) > now_us)
    began_us = min((each.claimed_us or each.slot_us for each in live), default=now_us)
    if now_us - began_us <= LONG_CALL_SECONDS * 1_000_000:
        return False
    first_us = state.slot_after(began_us)
    second_us = first_us and state.slot_after(first_us)
    return second_us is not None and second_us <= now_us


def _run_info(run: PastRun) -> RunInfo:
    # Two times of one zone would be subtracted by the clock on the wall, which may have changed.
    duration = round(run.finished.timestamp() - run.started.timestamp(), 6)
    outcome = "succeeded" if run.error is None else "failed"
    times = run.started, run.finished
    return RunInfo(run.slot, run.attempt, *times, run.error, run.manual, duration, outcome)
