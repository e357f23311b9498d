"""A set of stored jobs."""

from .._core.errors import DataLost
from .._stores.protocols import Record, Records
from ..schedule import Job, PastRun
from ..schedule._state import State
from ..schedule._stored import StoredJobs, decode
from ..schedule._walltime import in_zone
from ._records import JOB_STATES, OVERDUE_SECONDS, JobInfo, JobPage, JobSetInfo, RunInfo

Found = tuple[int, Record]
"""A job's record, after the store's time in microseconds."""


def find_jobs(records: Records, search: str = "") -> list[Found]:
    """Return the jobs whose id or task contains `search`, in the order of their ids."""
    wanted = search.strip().casefold()
    found = {  # by id, since a scan may give a record twice
        record.id: (now_us, record)
        for now_us, record in StoredJobs(records, None).scan()
        if wanted in f"{record.id}\0{record.task}".casefold()
    }
    return [found[id] for id in sorted(found)]


def as_job(now_us: int, id: str, state: State) -> Job:
    return Job(id, state, now_us, lambda _: False)


def masked_job(now_us: int, record: Record) -> Job:
    return as_job(now_us, record.id, decode(record).mask_errors())


def job_states(job: Job) -> tuple[str, ...]:
    holds = {
        "paused": job.paused,
        "running": job.running,
        "failing": job.last_error is not None,
        "retrying": job.retry_at is not None,
        "overdue": job.overdue > OVERDUE_SECONDS,
    }
    return tuple(filter(holds.get, holds)) or ("scheduled" if job.next_run else "ended",)


def states_of(now_us: int, record: Record) -> tuple[str, ...]:
    try:
        return job_states(as_job(now_us, record.id, decode(record)))
    except DataLost:
        return ("unreadable",)


def ids_by_state(found: list[Found]) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {state: [] for state in JOB_STATES}
    for now_us, record in found:
        for state in states_of(now_us, record):
            ids[state].append(record.id)
    return ids


def set_info(name: str, found: list[Found], ids: dict[str, list[str]]) -> JobSetInfo:
    return JobSetInfo(name, len(found), {state: len(ids[state]) for state in ids})


def job_page(found: list[Found], state: str, position: str, limit: int) -> JobPage:
    """A position is the id of the last job that was given."""
    matches = [each for each in found if not state or state in states_of(*each)]
    rest = [each for each in matches if each[1].id > position]
    jobs = [job_info(*each) for each in rest[:limit]]
    return JobPage(jobs, jobs[-1].id if len(rest) > limit else "", len(matches))


def job_info(now_us: int, record: Record) -> JobInfo:
    try:
        state = decode(record).mask_errors()
    except DataLost as error:
        return JobInfo(record.id, record.task, ("unreadable",), last_error=str(error))
    job, spec = as_job(now_us, record.id, state), state.spec
    zone = in_zone(now_us, spec.timetable.shown_in(spec.zone)).tzinfo
    return JobInfo(
        job.id,
        job.task,
        job_states(job),
        str(job.schedule),
        str(zone),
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


def _run_info(run: PastRun) -> RunInfo:
    # Two times of one zone would be subtracted by the clock on the wall, which may have changed.
    duration = round(run.finished.timestamp() - run.started.timestamp(), 6)
    outcome = "succeeded" if run.error is None else "failed"
    times = run.started, run.finished
    return RunInfo(run.slot, run.attempt, *times, run.error, run.manual, duration, outcome)
